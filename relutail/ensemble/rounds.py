"""The compiled loop. A round is a few steps of the chain, and then a resampling."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from relutail.devices import on_accelerator
from relutail.ensemble.resampling import resample
from relutail.ensemble.windows import BINS, CELLS, Window

_LARGEST_COUNTED_RISE = 4.0  # in bins


@dataclass(frozen=True)
class Chain:
    """A Markov chain on a pytree whose leaves have the slots as their first axis.

    `step(data, state, number)` moves every slot, with draws that differ between slots and between
    step numbers. `level(state)` is each slot's log norm. Equal chains share one compiled program.
    """

    step: Callable[[Any, Any, Array], Any]
    level: Callable[[Any], Array]
    compiler_options: tuple[tuple[str, Any], ...] = ()


class Population(NamedTuple):
    state: Any  # leaves are (ensembles × slots, ...)
    log_weight: Any  # (ensembles, slots)


class Tally(NamedTuple):
    """What a stretch of rounds saw."""

    log_mass: Any  # (ensembles, CELLS), summed over the rounds
    square_rise: Any  # the mean square of a round's upward moves, in bins
    overflowed: Any  # whether a level was NaN or infinitely high
    level: Any  # (ensembles, slots), at the end


def advance(
    chain: Chain,
    data: Any,
    population: Population,
    entrants: Any,
    window: Window,
    first_step: int,
    uniforms: np.ndarray,
) -> tuple[Population, Tally]:
    """Take a round for each row of `uniforms`, which is (rounds, ensembles, BINS).

    A slot that ends a round below the window's floor takes its state in `entrants`, and one that
    ends above its ceiling goes back to where it began the round.
    """
    bounds = np.array([window.low, window.width, window.floor, window.ceiling], np.float32)
    numbers = np.array([first_step, window.period], np.int32)
    # A loop whose length is data stops an accelerator at every turn; a CPU saves a compilation.
    program = _compiled(chain, window.period if on_accelerator() else None)
    population, tally = program(data, population, entrants, bounds, numbers, uniforms)
    return population, jax.device_get(tally)


@lru_cache(maxsize=64)
def _compiled(chain: Chain, fixed_period: int | None) -> Callable:
    options = dict(chain.compiler_options)
    return jax.jit(partial(_rounds, chain, fixed_period), compiler_options=options)


def _rounds(
    chain: Chain,
    fixed_period: int | None,
    data: Any,
    population: Population,
    entrants: Any,
    bounds: Array,
    numbers: Array,
    uniforms: Array,
) -> tuple[Population, Tally]:
    (low, width, floor, ceiling), period = bounds, fixed_period or numbers[1]
    ensembles, slots = shape = population.log_weight.shape
    first_slots = slots * jnp.arange(ensembles, dtype=jnp.int32)[:, None]

    def level_of(state: Any) -> Array:
        return chain.level(state).astype(jnp.float32).reshape(shape)

    def take_round(carry: tuple, uniforms: Array) -> tuple[tuple, tuple[Array, Array]]:
        (state, log_weight), level, log_mass, number = carry
        moved = lax.fori_loop(
            0, period, lambda i, state: chain.step(data, state, number + jnp.int32(i)), state
        )
        reached = level_of(moved)
        counted = (reached > level) & (level > low + width)
        rise = jnp.where(counted, jnp.minimum((reached - level) / width, _LARGEST_COUNTED_RISE), 0)
        square_rise = (rise**2).sum() / jnp.maximum(counted.sum(dtype=jnp.float32), 1)

        fell, escaped = reached < floor, ~(reached < ceiling)
        state = _where(fell, entrants, _where(escaped, state, moved))
        level = jnp.where(fell, entry_level, jnp.where(escaped, level, reached))
        drawn = jax.vmap(resample)((level - low) / width, log_weight, uniforms)
        parent = (drawn.parent + first_slots).ravel()
        state, level = jax.tree.map(lambda leaf: leaf[parent], (state, level.ravel()))
        carry = (
            Population(state, drawn.log_weight),
            level.reshape(shape),
            jnp.logaddexp(log_mass, drawn.log_mass),
            number + period,
        )
        return carry, (square_rise, ~(reached < jnp.inf).all())

    assert uniforms.shape[1:] == (ensembles, BINS)
    entry_level, no_mass = level_of(entrants), jnp.full((ensembles, CELLS), -jnp.inf, jnp.float32)
    start = population, level_of(population.state), no_mass, numbers[0]
    (population, level, log_mass, _), (rises, overflows) = lax.scan(take_round, start, uniforms)
    return population, Tally(log_mass, rises.mean(), overflows.any(), level)


def _where(chosen: Array, these: Any, others: Any) -> Any:
    def choose(this: Array, other: Array) -> Array:
        return jnp.where(chosen.reshape(-1, *[1] * (this.ndim - 1)), this, other)

    return jax.tree.map(choose, these, others)
