"""Huber and Kim's resampling of one ensemble, with fixed shapes and weights as logarithms."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from relutail.ensemble.windows import BINS, CELLS, CELLS_A_BIN

_SLOT_BITS = 16
_PLACES_A_CELL = 64  # slots are sorted this finely, so that resampling hardly moves any weight


class Resampled(NamedTuple):
    parent: Array  # (slots,): the slot whose state each one takes
    log_weight: Array  # (slots,)
    log_mass: Array  # (CELLS,): the weight that each cell held


def resample(height: Array, log_weight: Array, uniforms: Array) -> Resampled:
    """Give every occupied bin equally many slots, which share its weight.

    `height` is each slot's level in bins, and the first and last bin take whatever lies beyond.
    `uniforms` has one draw a bin. A slot's offspring have its weight in expectation.
    """
    slots = jnp.arange(len(height), dtype=jnp.int32)
    places = CELLS * _PLACES_A_CELL
    place = jnp.clip(height * (places / BINS), 0, places - 1).astype(jnp.int32)
    place = jnp.where(log_weight > -jnp.inf, place, places)
    # One array of integers sorts several times faster than keys with values.
    keys = lax.sort(place << _SLOT_BITS | slots, is_stable=False)
    order, cell = keys & (2**_SLOT_BITS - 1), (keys >> _SLOT_BITS) // _PLACES_A_CELL
    log_weight, own_bin = log_weight[order], cell // CELLS_A_BIN

    in_bin = own_bin == jnp.arange(BINS, dtype=jnp.int32)[:, None]
    heaviest = jnp.where(in_bin, log_weight, -jnp.inf).max(axis=1)
    share = jnp.exp(log_weight - jnp.append(heaviest, 0)[own_bin])
    before = jnp.append(jnp.float32(0), jnp.cumsum(share))
    cell_starts = _count_below(cell, jnp.arange(CELLS + 1, dtype=jnp.int32))
    in_cell = jnp.maximum(jnp.diff(before[cell_starts]), 0)
    log_mass = jnp.log(in_cell) + jnp.repeat(heaviest, CELLS_A_BIN)

    starts = cell_starts[::CELLS_A_BIN]
    total = jnp.diff(before[starts])
    occupied = jnp.cumsum(jnp.diff(starts) > 0, dtype=jnp.int32)
    given = jnp.append(jnp.int32(0), occupied * len(slots) // occupied[-1])
    offspring = jnp.diff(given).astype(jnp.float32)
    new_bin = _count_below(given[1:], slots + 1)
    # Systematic resampling: a bin's offspring are evenly spaced along its weight.
    spacing = total / offspring
    first = before[starts[:-1]] + uniforms * spacing
    point = first[new_bin] + (slots - given[new_bin]).astype(jnp.float32) * spacing[new_bin]
    parent = jnp.clip(_count_below(before[1:], point), starts[new_bin], starts[new_bin + 1] - 1)
    return Resampled(order[parent], (heaviest + jnp.log(spacing))[new_bin], log_mass)


def _count_below(ascending: Array, values: Array) -> Array:
    """How many of `ascending` lie below each value, by a bisection that has no loop to launch."""
    count = jnp.zeros(values.shape, jnp.int32)
    for power in reversed(range(len(ascending).bit_length())):
        more = jnp.minimum(count + 2**power, len(ascending))
        below = ascending.at[more - 1].get(mode="promise_in_bounds") < values
        count = jnp.where(below, more, count)
    return count
