"""A Gaussian batch, seen only in the plane of the axis and the error. Replicas are the last axis.

The residuals depend on nothing outside that plane, so there Σ r x is just √(Σ r²) times a standard
normal vector. Three sums are therefore all that a step needs.
"""

from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from relutail.gate.engines import draws, line
from relutail.gate.engines.draws import Stream
from relutail.gate.engines.program import SHARED_SMALL_BATCH, Form, Program
from relutail.gate.tasks import Parameters, Seen, residual

_LONGEST_WRITTEN_SUM = 16


class Sums(NamedTuple):
    in_plane: Array  # Σ r x along the axis and across it, as a complex number to share one loop
    variance: Array  # of Σ r x in each direction outside the plane


class Error(NamedTuple):
    """The scaled error in the plane."""

    along: Array
    across: Array
    unit: Array  # what 1 comes to in its units
    low: Array | None = None  # of `along`: see `line`


class Batch(NamedTuple):
    """What can be drawn of a batch before the error is known."""

    heads: Array | None = None  # how many examples are of class 1, or have an open gate
    energy: Array | None = None  # Σ (r / its standard deviation)², for the Wishart form
    normals: Array | None = None  # two more for the Wishart form


class Examples(NamedTuple):
    """Standard draws for some examples of a batch, which are the first axis."""

    inputs: Array  # pairs: along the axis, and across it
    label_noise: Array | None


def draw_batch(program: Program, p: Parameters, steps: Array) -> Batch:
    if program.form is not Form.WISHART:
        tossed = program.skips_shut_gates or not program.task.has_teacher
        return Batch(heads=draws.fair_coins(p.key, steps, p.b, program.b) if tossed else None)
    # x xᵀ is even in x, so which half of space opens the gate does not matter: only how many do.
    open_gates = draws.fair_coins(p.key, steps, p.b, program.b) if program.task.gated else p.b
    energy = draws.chi_squared(p.key, steps, Stream.BATCH_ENERGY, open_gates, program.attempts)
    return Batch(energy=energy, normals=draws.normal_pairs(p.key, steps, Stream.INPUTS))


def draw_examples(program: Program, p: Parameters, number: Array, index: Array) -> Examples:
    def pairs(stream: Stream) -> Array:  # not `stored`, since a CPU writes them to its own room
        return draws.box_muller(*draws.bits(p.key, number, stream, index))

    if not program.task.noisy:
        return Examples(pairs(Stream.INPUTS), None)
    if program.engine == "reduced":  # it leaves half of each pair unused, and seeds depend on that
        return Examples(pairs(Stream.INPUTS), pairs(Stream.LABEL_NOISE).real)
    return Examples(pairs(Stream.INPUTS), draws.normals(p.key, number, Stream.LABEL_NOISE, index))


def examples_needed(program: Program, p: Parameters, batch: Batch) -> Array:
    """How many examples each replica draws: all b, or only those whose gate is open."""
    if not program.skips_shut_gates:
        return p.b
    assert batch.heads is not None
    return jnp.where(p.is_large, batch.heads, p.b) if program.accelerator else batch.heads


def wishart_sums(p: Parameters, batch: Batch, error: Error) -> Sums:
    """The sums where r = e · x − σ ε on every example that counts, and so is itself Gaussian."""
    assert batch.energy is not None and batch.normals is not None
    norm, noise = jnp.sqrt(error.along**2 + error.across**2), p.noise * error.unit
    variance = batch.energy * (norm**2 + noise**2)
    radial = batch.energy * norm + jnp.sqrt(batch.energy) * noise * batch.normals.real
    tangential = jnp.sqrt(variance) * batch.normals.imag
    inverse = jnp.where(norm > 0, 1 / norm, 0)
    cosine, sine = jnp.where(norm > 0, error.along * inverse, 1), error.across * inverse
    along, across = radial * cosine - tangential * sine, radial * sine + tangential * cosine
    return Sums(lax.complex(along, across), variance)


def residuals(
    program: Program, p: Parameters, batch: Batch, error: Error, index: Array, examples: Examples
) -> Array:
    """r of each example, numbered `index`; 0 for those past the end of a replica's batch."""
    task, (heads, x_along, x_across, _) = program.task, _inputs(program, p, batch, index, examples)
    noise = 0.0 if examples.label_noise is None else examples.label_noise
    if error.low is not None:
        p, along = line.without_cancellation(p, error.along, error.low, error.unit)
        error = error._replace(along=along)
    seen = Seen(x_along, error.along * x_along + error.across * x_across, noise, heads)
    if program.skips_shut_gates:
        # Mirroring the examples whose gate is shut gives the law of x, given an open gate. The
        # sign is then moved from x to r.
        shut = task.example(seen, p, error.unit).prediction < 0
        sign = jnp.where(shut & p.is_large if program.accelerator else shut, -1.0, 1.0)
        mirrored = Seen(sign * seen.along_axis, sign * seen.along_error, noise, heads)
        r = sign * residual(task, program.rule, mirrored, p, error.unit)
    else:
        r = residual(task, program.rule, seen, p, error.unit)
    if program.form is Form.WHOLE and program.b > SHARED_SMALL_BATCH:
        return r
    return jnp.where(index < examples_needed(program, p, batch), r, 0)


def example_sums(
    program: Program, p: Parameters, batch: Batch, index: Array, examples: Examples, r: Array
) -> Sums:
    _, x_along, x_across, spread = _inputs(program, p, batch, index, examples)
    in_plane = lax.complex(_add_in_order(r * x_along), _add_in_order(r * x_across))
    return Sums(in_plane, _add_in_order((r * spread) ** 2))


def _inputs(
    program: Program, p: Parameters, batch: Batch, index: Array, examples: Examples
) -> tuple[Any, ...]:
    """Each example's class, its input along and across the axis, and its class's spread."""
    heads = False if batch.heads is None or program.task.has_teacher else index < batch.heads
    shift, spread = program.task.shift_and_spread(heads, p)
    return heads, shift + spread * examples.inputs.real, spread * examples.inputs.imag, spread


def _add_in_order(terms: Array) -> Array:
    """`terms.sum(axis=0)`. Written out, it fuses, and trailing zeros cannot change its rounding."""
    if len(terms) > _LONGEST_WRITTEN_SUM:
        return terms.sum(axis=0)
    return reduce(jnp.add, terms)
