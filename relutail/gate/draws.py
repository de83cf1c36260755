"""The tuned random numbers, which are nearly the whole cost of a run.

Each draw is Threefry-2x32 (Salmon et al. 2011, the hash that JAX uses) of the key (seed, replica)
and the counter (step, stream and index). So it is the same however replicas are chunked or sharded.
"""

import math
from collections.abc import Callable
from enum import IntEnum
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

T = TypeVar("T")
Key = tuple[Array, Array]
INDEX_BITS = 28
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)


class Stream(IntEnum):
    """What a draw is for. Draws of different streams are independent."""

    INPUTS = 0
    LABEL_NOISE = 1
    COINS = 2
    KEPT_COORDINATES = 3
    OTHER_COORDINATES = 4
    BATCH_ENERGY = 5


def stored(compute: Callable[[], T], step: Array) -> T:
    """`compute()`, worked out once and kept in memory.

    On a CPU, XLA repeats a hash inside every loop that reads it, and drops optimisation barriers
    before it decides to. It cannot see through a branch, even one that is always taken.
    """
    if jax.default_backend() != "cpu":
        return compute()
    shapes = jax.eval_shape(compute)
    always = step.ravel()[0] > np.iinfo(np.int32).min
    return lax.cond(always, compute, lambda: jax.tree.map(jnp.zeros_like, shapes))


def threefry(key: Key, x0: Array, x1: Array) -> tuple[Array, Array]:
    """All 20 rounds, unrolled: on a CPU, JAX's own version loops over them through memory."""
    schedule = (*key, key[0] ^ key[1] ^ np.uint32(0x1BD11BDA))
    x0, x1 = jnp.broadcast_arrays(x0 + schedule[0], x1 + schedule[1])
    for round_ in range(20):
        turn = _ROTATIONS[round_ % 8]
        x0 = x0 + x1
        x1 = ((x1 << turn) | (x1 >> (32 - turn))) ^ x0
        if round_ % 4 == 3:
            injection = round_ // 4 + 1
            x0 = x0 + schedule[injection % 3]
            x1 = x1 + (schedule[(injection + 1) % 3] + injection)
    return x0, x1


def bits(key: Key, step: Array, stream: Stream, index: Array | int = 0) -> tuple[Array, Array]:
    """Two random 32-bit words, in the shape to which key, step and index broadcast."""
    counter = jnp.asarray(index).astype(jnp.uint32) | np.uint32(stream << INDEX_BITS)
    return threefry(key, step.astype(jnp.uint32), counter)


def normal_pairs(key: Key, step: Array, stream: Stream, index: Array | int = 0) -> Array:
    """Two independent standard normals by Box-Muller, as one complex number.

    XLA gives each fused loop one output, so two real arrays would cost two hashes.
    """
    return stored(lambda: _box_muller(*bits(key, step, stream, index)), step)


def _box_muller(radial: Array, angular: Array) -> Array:
    radius = jnp.sqrt(-2 * jnp.log(_uniform(radial)))
    angle = lax.bitcast_convert_type(angular, jnp.int32).astype(jnp.float32) * (math.pi / 2**32)
    # On this half circle Taylor's series reach float32's precision; a spare bit picks the half.
    cosine = _taylor(angle * angle, range(0, 14, 2))
    sine = _taylor(angle * angle, range(1, 13, 2)) * angle
    return lax.complex(jnp.where(radial & 1 == 1, radius, -radius) * cosine, radius * sine)


def fair_coins(key: Key, step: Array, count: Array) -> Array:
    """The number of heads in `count` tosses: Binomial(count, ½)."""

    def add_64_tosses(index: Array, heads: Array) -> Array:
        for half, word in enumerate(bits(key, step, Stream.COINS, index)):
            unwanted = jnp.clip(64 * index + 32 * (half + 1) - count, 0, 32).astype(jnp.uint32)
            heads += lax.population_count(word >> unwanted).astype(jnp.int32)
        return heads

    none = jnp.zeros(jnp.broadcast_shapes(key[1].shape, step.shape), jnp.int32)
    return lax.fori_loop(0, -(-count.max() // 64), add_64_tosses, none)


def chi_squared(key: Key, step: Array, stream: Stream, freedom: Array) -> Array:
    """Exact χ² draws, by Marsaglia and Tsang's rejection; 0 where `freedom` is not positive."""
    shape = jnp.maximum(freedom, 2).astype(jnp.float32) / 2 - 1 / 3
    spread = lax.rsqrt(9 * shape)

    def attempt(normal: Array, word: Array) -> Array:
        """A draw, or −1 if it is rejected."""
        w = spread * normal
        accepted = (w > -1) & (jnp.log(_uniform(word)) < 3 * shape * _log1p_beyond_cubic(w))
        draw = jnp.where(accepted, 2 * shape * (1 + w) ** 3, -1)
        return jnp.where(freedom > 1, draw, jnp.where(freedom == 1, normal * normal, 0))

    def two_attempts(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        index, draw = carry
        normals, words = normal_pairs(key, step, stream, index), bits(key, step, stream, index + 1)
        first, second = attempt(normals.real, words[0]), attempt(normals.imag, words[1])
        return index + 2, jnp.where(draw >= 0, draw, jnp.where(first >= 0, first, second))

    pending = jnp.full(jnp.broadcast_shapes(key[1].shape, step.shape), -1, jnp.float32)
    return lax.while_loop(lambda c: c[1].min() < 0, two_attempts, (jnp.int32(0), pending))[1]


def _uniform(word: Array) -> Array:
    """In (0, 1], from the top 31 bits: fine enough near 0 for normals to reach 6.6 σ."""
    return ((word >> 1).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-31


def _taylor(square: Array, orders: range) -> Array:
    """Σ (−square)ⁿ / orders[n]!"""
    total = jnp.zeros_like(square) + 1 / math.factorial(orders[-1])
    for order in orders[-2::-1]:
        total = 1 / math.factorial(order) - square * total
    return total


def _log1p_beyond_cubic(w: Array) -> Array:
    """log(1 + w) − w + w²/2 − w³/3. For small w, as at large d, the subtraction would lose it."""
    series = w**4 * (-1 / 4 + w * (1 / 5 + w * (-1 / 6 + w * (1 / 7 + w * (-1 / 8 + w / 9)))))
    return jnp.where(abs(w) < 0.15, series, jnp.log(1 + w) - w * (1 - w * (1 / 2 - w / 3)))
