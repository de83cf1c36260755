"""The reduced engine: the direct engine's law for Gaussian inputs, at a cost free of d.

Coordinate 1 is the axis, and coordinate 2 the rest of the start. Outside that fixed plane the law
is rotation-invariant and only two vectors matter, so a frame that turns with them holds both: the
error lies along coordinate 3, and the window's sum within coordinates 3 and 4.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from relutail.gate.engines import line, plane, scaling
from relutail.gate.engines.program import Program, program_of
from relutail.gate.options import Cell
from relutail.gate.origins import Origins
from relutail.gate.tasks import Parameters


class State(NamedTuple):
    """Scalars for one replica; the runner makes each an array over cells and replicas."""

    error: tuple[Any, ...]  # three coordinates, times 2^exponent
    exponent: Any
    total: tuple[Any, ...]  # four coordinates of the window's sum, times 2^total_exponent
    total_exponent: Any
    low: Any = None  # of the error's first coordinate: see `line`


class Outside(NamedTuple):
    """A standard normal vector orthogonal to the axis and the error."""

    kept: Array  # two coordinates: within the span of 2 and 3, and along 4
    others: Array  # the squared length of the other d − 4


def initial(cell: Cell, origins: Origins) -> State:
    along, rest = _split_start(origins)
    error = np.stack([along - origins.teacher_norm, _norms(rest), np.zeros_like(along)], axis=1)
    error, exponent = scaling.split(error, cell.noise)
    empty = np.zeros((4, len(error)), np.float32)
    low = np.zeros(len(error), np.float32) if program_of(cell).keeps_low_part else None
    return State(
        tuple(error.T), exponent, tuple(empty), np.full_like(exponent, scaling.NOTHING_YET), low
    )


def in_plane(state: State) -> plane.Error:
    e1, e2, e3 = state.error
    return plane.Error(e1, jnp.sqrt(e2**2 + e3**2), scaling.unit(state.exponent), state.low)


def observe(state: State) -> tuple[Array, Array]:
    """The squared norm of each scaled error, and its part along the axis."""
    e1, e2, e3 = state.error
    return e1**2 + e2**2 + e3**2, e1


def vectors(
    state: State, origins: Origins, with_last: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    """The scaled sum and the scaled last error in d dimensions, in a uniformly random frame."""
    e1, e2, e3, s1, s2, s3, s4 = np.array([*state.error, *state.total], float)[:, :, None]
    basis = [origins.axis, _unit(_split_start(origins)[1])]

    def new_direction() -> np.ndarray:
        direction = origins.frames.standard_normal(origins.axis.shape)
        for vector in basis:
            direction -= _dots(direction, vector)[:, None] * vector
        basis.append(_unit(direction) if len(basis) < direction.shape[1] else 0 * direction)
        return basis[-1]

    # Laying the sum along the first new direction saves drawing the second for it.
    outside, first = np.hypot(s3, s4), new_direction()
    total = s1 * basis[0] + s2 * basis[1] + outside * first
    if not with_last:
        return total, None
    angle = np.arctan2(s4, s3)
    turned = np.cos(angle) * first + np.sin(angle) * new_direction()
    return total, e1 * basis[0] + e2 * basis[1] + e3 * turned


def move(
    program: Program,
    p: Parameters,
    state: State,
    sums: plane.Sums,
    outside: Outside,
    averaging: Array,
) -> State:
    """A step, given its batch's sums."""
    (old1, old2, old3), across = state.error, in_plane(state).across
    rate = p.lr / p.b
    if program.clips:
        bound = scaling.in_units(p.clip, state.exponent)
        rate = rate * scaling.clipping(_norm_of_sum(p, sums, outside) / p.b, bound)
    kick = rate * jnp.sqrt(sums.variance)
    inward = jnp.where(p.d >= 2, rate * sums.in_plane.imag, 0)
    sideways = jnp.where(p.d >= 3, kick * outside.kept.real, 0)
    inverse = jnp.where(across > 0, 1 / across, 0)
    cosine, sine = jnp.where(across > 0, old2 * inverse, 1), old3 * inverse
    forward, low = rate * sums.in_plane.real, state.low
    if program.decays:
        weight = scaling.in_units(p.teacher_norm, state.exponent) + old1
        forward += p.lr * p.weight_decay * (weight if low is None else weight + low)
        inward += p.lr * p.weight_decay * across  # the teacher has no part across the axis
    e1, low = (old1 - forward, None) if low is None else line.add(old1, low, -forward)
    e1 = scaling.unstuck(program.task, p, old1, e1, state.exponent)
    e2 = old2 - (inward * cosine - sideways * sine)
    e3 = old3 - (inward * sine + sideways * cosine)
    e4 = jnp.where(p.d >= 4, kick * outside.kept.imag, 0)
    beyond = kick**2 * outside.others
    length = jnp.sqrt(e3**2 + (e4**2 + beyond))

    largest = jnp.maximum(jnp.maximum(abs(e1), abs(e2)), length)
    rise = scaling.rescaling(program.task, p, largest, state.exponent)
    error = tuple(e * scaling.power_of_two(-rise) for e in (e1, e2, length))
    exponent = state.exponent + rise
    low = None if low is None else low * scaling.power_of_two(-rise)

    def add_to_total() -> tuple[tuple[Array, ...], Array]:
        # The frame has turned, so that the error lies along coordinate 3 again.
        s1, s2, s3, s4 = state.total
        inverse = jnp.where(length > 0, 1 / length, 0)
        s3, s4 = (
            jnp.where(length > 0, (s3 * e3 + s4 * e4) * inverse, s3),
            jnp.sqrt((s3 * e4 - s4 * e3) ** 2 + (s3**2 + s4**2) * beyond) * inverse,
        )
        added_up = [
            scaling.accumulate(s, state.total_exponent, e, exponent, averaging)
            for s, e in zip((s1, s2, s3, s4), (*error, jnp.zeros_like(e1)), strict=True)
        ]
        return tuple(s for s, _ in added_up), added_up[0][1]

    if program.accelerator:  # where a branch would stop the host
        total, total_exponent = add_to_total()
    else:
        total, total_exponent = lax.cond(averaging, add_to_total, lambda: state[2:4])
    return State(error, exponent, total, total_exponent, low)


def _norm_of_sum(p: Parameters, sums: plane.Sums, outside: Outside) -> Array:
    """‖Σ r x‖, over as many of the coordinates as there are."""
    kept = jnp.where(p.d >= 3, outside.kept.real, 0), jnp.where(p.d >= 4, outside.kept.imag, 0)
    square = sums.in_plane.real**2 + jnp.where(p.d >= 2, sums.in_plane.imag, 0) ** 2
    return jnp.sqrt(square + sums.variance * (kept[0] ** 2 + kept[1] ** 2 + outside.others))


def _split_start(origins: Origins) -> tuple[np.ndarray, np.ndarray]:
    along = _dots(origins.start, origins.axis)
    return along, origins.start - along[:, None] * origins.axis


def _dots(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", u, v)


def _norms(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(_dots(rows, rows))


def _unit(rows: np.ndarray) -> np.ndarray:
    norms = _norms(rows)
    return rows / np.where(norms > 0, norms, 1)[:, None]
