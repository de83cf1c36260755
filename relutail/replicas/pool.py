"""Every example of the data, or many of a sampler's, with the gradient that each one gives."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from relutail import devices
from relutail.replicas.dynamics import (
    COMPILER_OPTIONS,
    PROBE_REPLICA,
    Dynamics,
    Given,
    State,
    loss_of,
)

# A long gradient is folded to two widths that share no factor, so that two coordinates which fall
# together in one fold lie apart in the other.
_FOLDS = 127, 131
_PIECE_BYTES_ON_A_CPU, _PIECE_BYTES_ON_A_CARD = 2**23, 2**29
_LARGEST_PIECE = 2048


class Gradients(NamedTuple):
    """Of a piece of the pool, with a row for each member."""

    sketch: Any  # a random linear map of the gradient, which keeps its norm roughly
    along: Any  # its inner product with a given direction
    first: Any  # the whole gradient of the piece's first member
    reaches: Any  # for each trained array, whether some member gives it a gradient


class Pool:
    """Its members are single examples, or whole batches if the loss needs them."""

    def __init__(self, given: Given, batches: Any, members_a_batch: int, each_bytes: int) -> None:
        """The leaves of `batches` have the members first, and each member is a batch for the loss.
        `each_bytes` is what one member's gradient takes to compute."""
        self.members, self.members_a_batch = batches, members_a_batch
        self.size = len(jax.tree.leaves(batches)[0])
        self._each_bytes = each_bytes
        self._given = given._replace(data=None, probe=None, shares=None)
        room = _PIECE_BYTES_ON_A_CARD if devices.on_accelerator() else _PIECE_BYTES_ON_A_CPU
        self._piece = 2 ** int(math.log2(np.clip(room // each_bytes, 1, _LARGEST_PIECE)))
        self._piece = min(self._piece, 2 ** math.ceil(math.log2(self.size)))

    def take(self, rows: np.ndarray) -> Any:
        """Numbers past the last begin again, and give a member another random key."""
        return jax.tree.map(lambda leaf: leaf[rows % self.size], self.members)

    @property
    def bytes_a_pass(self) -> int:
        return self.size * self._each_bytes

    def in_batches(self) -> "Pool":
        """Its single examples, taken in their order. Any that fill no batch are left out."""
        b, count = self.members_a_batch, self.size // self.members_a_batch
        batches = jax.tree.map(
            lambda x: x[: count * b].reshape(count, b, *x.shape[2:]), self.members
        )
        return Pool(self._given, batches, 1, b * self._each_bytes)

    def pieces(
        self, most: int = _LARGEST_PIECE, rows: np.ndarray | None = None
    ) -> list[np.ndarray]:
        """The members' numbers, or else `rows`, about `most` at a time."""
        rows = np.arange(self.size) if rows is None else rows
        size = max(most // self._piece, 1) * self._piece
        return [rows[at : at + size] for at in range(0, len(rows), size)]

    def gradients(self, state: State, rows: np.ndarray, direction: Any = None) -> Gradients:
        direction = state.weights if direction is None else direction
        padded = np.resize(rows, (-(-len(rows) // self._piece), self._piece)).astype(np.uint32)
        state, direction = jax.device_put((state._replace(memory=()), direction))
        found = [_gradients(self._given, state, direction, self.take(own), own) for own in padded]
        sketches, alongs, firsts, reaches = zip(*jax.device_get(found), strict=True)
        sketch, along = (np.concatenate(parts)[: len(rows)] for parts in (sketches, alongs))
        return Gradients(sketch, along, firsts[0], np.any(reaches, axis=0))


def drawn_batches(dynamics: Dynamics, given: Given, count: int) -> Any:
    """Batches that no replica trains on, with their number first."""
    return jax.device_get(_drawn(dynamics, given, jnp.arange(count, dtype=jnp.int32)))


@partial(jax.jit, static_argnums=0)
def _drawn(dynamics: Dynamics, given: Given, numbers: Array) -> Any:
    return jax.vmap(partial(dynamics.batch, given, jnp.uint32(PROBE_REPLICA)))(numbers)


@partial(jax.jit, compiler_options=COMPILER_OPTIONS)
def _gradients(given: Given, state: State, direction: Any, members: Any, rows: Array) -> Gradients:
    def gradient(member: Any, row: Array) -> Any:
        key = jax.random.wrap_key_data(jnp.stack([given.seed, row]), impl="threefry2x32")
        return jax.grad(loss_of(given, state))(state.weights, member, key)

    each = jax.vmap(gradient)(members, rows)
    leaves = [leaf.reshape(len(rows), -1) for leaf in jax.tree.leaves(each)]
    flat = jnp.hstack(leaves)
    along = flat @ jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(direction)])
    reaches = jnp.stack([(abs(leaf) > 0).any() for leaf in leaves])
    return Gradients(_sketch(flat), along, jax.tree.map(lambda leaf: leaf[0], each), reaches)


def _sketch(flat: Array) -> Array:
    """A count sketch (Charikar, Chen and Farach-Colton 2002), if there are many coordinates."""
    count, size = flat.shape
    if size <= sum(_FOLDS):
        return flat
    signed = flat * np.random.default_rng(0).choice(np.array([-1, 1], np.float32), size)
    padded = (jnp.pad(signed, ((0, 0), (0, -size % width))) for width in _FOLDS)
    pairs = zip(padded, _FOLDS, strict=True)
    return jnp.hstack([one.reshape(count, -1, width).sum(axis=1) for one, width in pairs])
