"""A Gaussian batch, seen only in the plane of the axis and the error. Replicas are the last axis.

The residuals depend on nothing outside that plane, so there Σ r x is just √(Σ r²) times a standard
normal vector. Three sums are therefore all that a step needs.
"""

from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from relutail.gate import draws
from relutail.gate.draws import Stream
from relutail.gate.program import CPU_TILE, Program
from relutail.gate.tasks import Parameters, Seen, residual


class Sums(NamedTuple):
    along: Array  # Σ r x, along the axis
    across: Array  # Σ r x, along the rest of the error
    variance: Array  # of Σ r x in each direction outside the plane


class Batch(NamedTuple):
    """What can be drawn of a batch before the error is known."""

    heads: Array | None = None  # how many examples are of class 1
    energy: Array | None = None  # Σ (r / its standard deviation)², for the Wishart form
    normals: Array | None = None  # two more for the Wishart form


def prepare(program: Program, p: Parameters, steps: Array) -> Batch:
    if not program.wishart:
        coins = not program.task.has_teacher
        return Batch(heads=draws.fair_coins(p.key, steps, p.b) if coins else None)
    # x xᵀ is even in x, so which half of space opens the gate does not matter: only how many do.
    open_gates = draws.fair_coins(p.key, steps, p.b) if program.task.gated else p.b
    energy = draws.chi_squared(p.key, steps, Stream.BATCH_ENERGY, open_gates)
    return Batch(energy=energy, normals=draws.normal_pairs(p.key, steps, Stream.INPUTS))


def wishart_sums(batch: Batch, along: Array, across: Array, noise: Array) -> Sums:
    """The sums where r = e · x − σ ε on every example that counts, and so is itself Gaussian."""
    assert batch.energy is not None and batch.normals is not None
    norm = jnp.sqrt(along**2 + across**2)
    variance = batch.energy * (norm**2 + noise**2)
    radial = batch.energy * norm + jnp.sqrt(batch.energy) * noise * batch.normals.real
    tangential = jnp.sqrt(variance) * batch.normals.imag
    inverse = jnp.where(norm > 0, 1 / norm, 0)
    cosine, sine = jnp.where(norm > 0, along * inverse, 1), across * inverse
    return Sums(radial * cosine - tangential * sine, radial * sine + tangential * cosine, variance)


def example_sums(
    program: Program,
    p: Parameters,
    number: Array,
    batch: Batch,
    error: tuple[Array, Array],
    unit: Array,
) -> Sums:
    """The sums, from two normals an example. `error` is its parts along and across the axis."""
    task, tile = program.task, CPU_TILE if program.tiled else program.b

    def add_tile(which: Array | int, sums: Sums) -> Sums:
        index = (which * tile + jnp.arange(tile, dtype=jnp.int32))[:, None]
        z = draws.normal_pairs(p.key, number, Stream.INPUTS, index)
        noise = (
            draws.normal_pairs(p.key, number, Stream.LABEL_NOISE, index).real if task.noisy else 0.0
        )
        heads = False if batch.heads is None else index < batch.heads
        shift, spread = task.shift_and_spread(heads, p)
        x_along, x_across = shift + spread * z.real, spread * z.imag
        seen = Seen(x_along, error[0] * x_along + error[1] * x_across, noise, heads)
        misfits = partial(residual, task, program.algorithm, seen, p, unit)
        if program.tiled:  # fused into the three sums, the mask would stop them vectorising
            r = draws.stored(lambda: jnp.where(index < p.b, misfits(), 0), number)
        else:
            r = misfits()
        terms = (r * x_along, r * x_across, (r * spread) ** 2)
        if jax.default_backend() == "cpu":
            return Sums(*(reduce(jnp.add, t, s) for t, s in zip(terms, sums, strict=True)))
        return Sums(*(term.sum(axis=0) for term in terms))

    zeros = Sums(*[jnp.zeros_like(unit)] * 3)
    if not program.tiled:
        return add_tile(0, zeros)
    return lax.fori_loop(0, -(-p.b.max() // tile), add_tile, zeros)
