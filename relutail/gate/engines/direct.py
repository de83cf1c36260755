"""The direct engine, and the readable definition: draw a batch, and let Optax apply the update."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from relutail.gate import optimizers
from relutail.gate.engines import draws, line, scaling
from relutail.gate.engines.clock import Clock
from relutail.gate.engines.draws import Stream
from relutail.gate.engines.program import Program, program_of
from relutail.gate.inputs import input_law
from relutail.gate.options import Cell
from relutail.gate.origins import Origins
from relutail.gate.tasks import Parameters, Seen, residual


class State(NamedTuple):
    """Shapes are one replica's; the runner puts cells and replicas first."""

    error: Any  # (d,), times 2^exponent
    exponent: Any
    total: Any  # (d,), the sum of the window's errors, times 2^total_exponent
    total_exponent: Any
    axis: Any  # (d,)
    optimizer: Any
    low: Any = None  # (1,), of the error: see `line`


def initial(cell: Cell, origins: Origins) -> State:
    error, exponent = scaling.split(origins.start - origins.teacher, cell.noise)
    program = program_of(cell)
    weights = origins.start.astype(np.float64 if cell.uses_optax else np.float32)
    optimizer = _optimizer(program, cell.lr, cell.momentum)
    return State(
        error,
        exponent,
        np.zeros_like(error),
        np.full_like(exponent, scaling.NOTHING_YET),
        origins.axis.astype(np.float32),
        optimizers.first_memory(optimizer, weights, cell.seed, origins.rows),
        np.zeros_like(error) if program.keeps_low_part else None,
    )


def take_stride(
    program: Program, p: Parameters, state: State, numbers: Array, clock: Clock
) -> tuple[State, None]:
    """Take the steps `numbers`, in cells that share d and b."""
    block = state.exponent.shape
    p = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, block).ravel(), p)
    state = jax.tree.map(lambda leaf: leaf.reshape(len(p.b), *leaf.shape[2:]), state)

    def take_step(place: Array, state: State) -> State:
        number = numbers[place]

        def one_replica(p: Parameters, state: State) -> State:
            slope = gradient(program, p, state, *_batch(program, p, state.axis, number))
            return _descend(program, p, state, slope, number >= clock.window_opens)

        moved = jax.vmap(one_replica)(p, state)
        return clock.if_live(number, moved, state) if program.accelerator else moved

    begin, end = (0, len(numbers)) if program.accelerator else clock.live(numbers)
    state = lax.fori_loop(begin, end, take_step, state)
    return jax.tree.map(lambda leaf: leaf.reshape(*block, *leaf.shape[1:]), state), None


def gradient(
    program: Program, p: Parameters, state: State, x: Array, label_noise: Array, heads: Array
) -> Array:
    """(1/b) Σ r x over the batch x of shape (b, d), in the error's units."""
    error = state.error
    if state.low is not None:
        along, low = state.axis * error, state.axis * state.low
        p, along = line.without_cancellation(p, along, low, scaling.unit(state.exponent))
        error = state.axis * along
    seen = Seen(jnp.dot(x, state.axis), jnp.dot(x, error), label_noise, heads)
    r = residual(program.task, program.rule, seen, p, scaling.unit(state.exponent))
    return jnp.dot(r, x) / len(x)


def observe(state: State) -> tuple[Array, Array]:
    """The squared norm of each scaled error, and its part along the axis."""
    return (state.error**2).sum(axis=-1), (state.error * state.axis).sum(axis=-1)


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
    optimizer = _optimizer(program, p.lr, p.momentum)
    if program.optimizer is None:
        # SGD and momentum are linear, so they can work in the error's units.
        if program.clips:
            slope = _clipped(slope, scaling.in_units(p.clip, state.exponent))
        if program.decays:
            weights = scaling.in_units(p.teacher_norm, state.exponent) * state.axis + state.error
            slope += p.weight_decay * (weights if state.low is None else weights + state.low)
        change, memory = optimizer.update(slope, state.optimizer)
    else:
        # Other optimisers must see the true gradient and weights, which need float64's range.
        scale = jnp.exp2(state.exponent.astype(jnp.float64))
        if state.low is not None:  # exp2 is not exact, and here the sum below cancels
            scale = jnp.ldexp(jnp.float64(1), state.exponent)
        weights = (p.teacher_norm * state.axis) + scale * state.error
        weights = weights if state.low is None else weights + scale * state.low
        slope = _clipped(scale * slope, p.clip) if program.clips else scale * slope
        slope = slope + p.weight_decay * weights if program.decays else slope
        change, memory = optimizers.update(optimizer, slope, state.optimizer, weights)
        change = (change / scale).astype(jnp.float32)

    error, low = state.error + change, state.low
    if low is not None:
        error, low = line.add(state.error, low, change)
    if program.d == 1:
        old, new = state.axis * state.error, state.axis * error
        error = state.axis * scaling.unstuck(program.task, p, old, new, state.exponent)

    rise = scaling.rescaling(program.task, p, jnp.sqrt(jnp.dot(error, error)), state.exponent)
    shrink = scaling.power_of_two(-rise)
    error, exponent = error * shrink, state.exponent + rise
    if program.optimizer is None:
        memory = jax.tree.map(lambda velocity: velocity * shrink, memory)
    total = scaling.accumulate(state.total, state.total_exponent, error, exponent, averaging)
    return State(error, exponent, *total, state.axis, memory, None if low is None else low * shrink)


def _clipped(slope: Array, bound: Array) -> Array:
    return slope * scaling.clipping(jnp.sqrt(jnp.dot(slope, slope)), bound)


def _optimizer(program: Program, lr: Array | float, momentum: Array | float) -> Any:
    if program.optimizer is not None:
        return optimizers.build(program.optimizer, program.fixed_lr or lr)
    import optax  # slow to import, and the reduced engine needs none of it

    return optax.sgd(lr, momentum=momentum if program.has_momentum else None)
