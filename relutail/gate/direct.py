"""The direct engine, and the readable definition: draw a batch, and let Optax apply the update."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from relutail.gate import draws, scaling
from relutail.gate.cell import Cell
from relutail.gate.draws import Stream
from relutail.gate.inputs import input_law
from relutail.gate.origins import Origins
from relutail.gate.program import Program, program_of
from relutail.gate.tasks import Parameters, Seen, residual

_dot = partial(jnp.dot, precision="highest")  # a GPU would otherwise round to TF32


class State(NamedTuple):
    """Shapes are one replica's; the runner puts replicas first."""

    error: Any  # (d,), times 2^exponent
    exponent: Any
    total: Any  # (d,), the sum of the window's errors, times 2^total_exponent
    total_exponent: Any
    axis: Any  # (d,)
    optimizer: Any


def initial(cell: Cell, origins: Origins) -> State:
    error, exponent = scaling.split(origins.start - origins.teacher, cell.noise)
    program = program_of(cell)
    weights = origins.start.astype(np.float32 if cell.optimizer is None else np.float64)
    return State(
        error,
        exponent,
        np.zeros_like(error),
        np.full_like(exponent, scaling.NOTHING_YET),
        origins.axis.astype(np.float32),
        jax.vmap(_optimizer(program, cell.lr).init)(weights),
    )


def values_per_step(program: Program) -> int:
    return (program.b + 4) * program.d


def prepare(program: Program, p: Parameters, steps: Array) -> None:
    """Nothing is drawn ahead of a step."""


def step(
    program: Program, p: Parameters, state: State, number: Array, _: None, averaging: Array
) -> State:
    def one_replica(p: Parameters, state: State) -> State:
        slope = gradient(program, p, state, *_batch(program, p, state.axis, number))
        return _descend(program, p, state, slope, averaging)

    return jax.vmap(one_replica)(p, state)


def gradient(
    program: Program, p: Parameters, state: State, x: Array, label_noise: Array, heads: Array
) -> Array:
    """(1/b) Σ r x over the batch x of shape (b, d), in the error's units."""
    seen = Seen(_dot(x, state.axis), _dot(x, state.error), label_noise, heads)
    r = residual(program.task, program.algorithm, seen, p, scaling.unit(state.exponent))
    return _dot(r, x) / len(x)


def observe(state: State) -> tuple[Array, Array]:
    """The squared norm of each scaled error, and its part along the axis."""
    return (state.error**2).sum(axis=1), (state.error * state.axis).sum(axis=1)


def vectors(state: State, origins: Origins, with_last: bool) -> tuple[np.ndarray, np.ndarray]:
    """The scaled sum and the scaled last error in d dimensions."""
    return state.total, state.error


def _batch(program: Program, p: Parameters, axis: Array, number: Array) -> tuple[Array, ...]:
    b, d = program.b, program.d
    if program.inputs == "normal":
        index = jnp.arange(-(-b * d // 2), dtype=jnp.uint32)
        pairs = draws.normal_pairs(p.key, number, Stream.INPUTS, index)
        both = jnp.where(np.array([[True], [False]]), pairs.real, pairs.imag)  # a stack that fuses
        z = both.ravel()[: b * d].reshape(b, d)
    else:
        words = jnp.stack(draws.bits(p.key, number, Stream.INPUTS))
        key = jax.random.wrap_key_data(words, impl="threefry2x32")
        z = input_law(program.inputs).sample(key, (b, d)).astype(jnp.float32)

    examples = jnp.arange(b, dtype=jnp.int32)
    label_noise, heads = jnp.zeros(b, jnp.float32), jnp.zeros(b, bool)
    if program.task.noisy:
        label_noise = draws.normal_pairs(p.key, number, Stream.LABEL_NOISE, examples).real
    if not program.task.has_teacher:
        heads = draws.bits(p.key, number, Stream.COINS, examples)[0] & 1 == 1
        shift, spread = program.task.shift_and_spread(heads[:, None], p)
        z = shift * axis + spread * z
    return z, label_noise, heads


def _descend(
    program: Program, p: Parameters, state: State, slope: Array, averaging: Array
) -> State:
    optimizer = _optimizer(program, p.lr)
    if program.optimizer is None:
        # SGD and momentum are linear, so they can work in the error's units.
        change, memory = optimizer.update(slope, state.optimizer)
    else:
        # Other optimisers must see the true gradient and weights, which need float64's range.
        scale = jnp.exp2(state.exponent.astype(jnp.float64))
        weights = (p.teacher_norm * state.axis) + scale * state.error
        change, memory = optimizer.update(scale * slope, state.optimizer, weights)
        change = (change / scale).astype(jnp.float32)

    error = optax.apply_updates(state.error, change)
    if program.d == 1:
        old, new = state.axis * state.error, state.axis * error
        error = state.axis * scaling.unstuck(program.task, p, old, new, state.exponent)

    rise = scaling.rescaling(program.task, p, jnp.sqrt(_dot(error, error)), state.exponent)
    shrink = scaling.power_of_two(-rise)
    error, exponent = error * shrink, state.exponent + rise
    if program.optimizer is None:
        memory = jax.tree.map(lambda velocity: velocity * shrink, memory)
    total = scaling.accumulate(state.total, state.total_exponent, error, exponent, averaging)
    return State(error, exponent, *total, state.axis, memory)


def _optimizer(program: Program, lr: Array | float) -> optax.GradientTransformation:
    if program.optimizer is None:
        return optax.sgd(lr, momentum=program.momentum or None)
    return program.optimizer(lr) if callable(program.optimizer) else program.optimizer
