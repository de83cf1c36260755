"""A leaf of a gradient, folded into a few thousand sums that keep its lengths and angles.

Its entries' signs are flipped at random, it is cut into equal layers, and those are added up.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.fft import next_fast_len

from relutail.sgn.factors import Factors

_UNROLLED = 16
_LAYERS_AN_FFT = 4  # that cost as much to multiply out


class Fold(NamedTuple):
    # (layers, sums), running across the leaf's rows; or (layers, rows, columns), along its columns
    signs: np.ndarray
    picks: np.ndarray  # flat indices of the coordinates that are kept

    @property
    def width(self) -> int:
        return math.prod(self.signs.shape[1:])


def signs_across(shape: tuple[int, ...], sums: int, rng: np.random.Generator) -> np.ndarray:
    """For any gradient. A layer's length shares no factor with a row's, so that one large row or
    column, such as a token's, is spread over all the sums. A sign is its row's times its column's.
    """
    size = math.prod(shape)
    if size <= sums:
        return signs_along(shape, size, rng).reshape(1, size)
    stride = math.prod(shape[1:])
    if stride > 1:
        width = min(
            range(sums, 2 * sums), key=lambda n: (math.gcd(n, stride), next_fast_len(n) > n)
        )
    else:  # its rows, if it once had any, are unknown
        width = next(
            n for n in range(sums, 2 * sums) if np.all(n % np.arange(2, math.isqrt(n) + 1))
        )
    columns = shape[-1] if stride > 1 else 1
    signs = np.zeros((math.ceil(size / width), width), np.float32)
    grid = signs.ravel()[:size].reshape(-1, columns)
    np.outer(_random_signs(len(grid), rng), _random_signs(columns, rng), out=grid)
    return signs


def signs_along(shape: tuple[int, ...], sums: int, rng: np.random.Generator) -> np.ndarray:
    """Faster, but only for a gradient that is spread over many columns: each keeps a few sums."""
    rows, columns = math.prod(shape[:-1]), math.prod(shape[-1:])
    fewest = math.ceil(rows / max(1, sums // columns))
    # A count that divides the rows saves padding them.
    layers = next((n for n in range(fewest, fewest * 3 // 2 + 1) if rows % n == 0), fewest)
    layout = layers, math.ceil(rows / layers), columns
    return _random_signs(math.prod(layout), rng).reshape(layout)


def fold_leaf(leaf: jax.Array | Factors, fold: Fold) -> tuple[jax.Array, jax.Array]:
    """Its sums and its picked coordinates. Where that is cheaper, factors are never multiplied."""
    (signs, picks), layers = fold, len(fold.signs)
    if isinstance(leaf, Factors):
        terms, columns = leaf.errors.shape
        along = signs.ndim == 3
        if terms * (2 if along else _LAYERS_AN_FFT) <= layers and (
            along or math.gcd(columns, fold.width) == 1
        ):
            picked = leaf.inputs[picks // columns].T * leaf.errors[:, picks % columns]
            return (_sums_along if along else _sums_across)(leaf, signs), add_up(picked)
        leaf = leaf.inputs @ leaf.errors
    flat = jnp.pad(leaf.astype(jnp.float32).ravel(), (0, signs.size - leaf.size))
    return add_up(flat.reshape(layers, -1) * signs.reshape(layers, -1)), flat[picks]


def folding_variance(folds: Sequence[Fold], squares: np.ndarray) -> float:
    """The relative variance of the sum of these leaves' squared lengths. A leaf that is folded into
    w sums has one of about 2/w, as the mean of w squared normals does."""
    each = np.array([2 / fold.width * (len(fold.signs) > 1) for fold in folds])
    return float(each @ (squares / squares.sum()) ** 2) if squares.any() else 0.0


def add_up(parts: jax.Array) -> jax.Array:
    """`parts.sum(axis=0)`, which XLA's CPU backend runs 5 to 15 times slower under `vmap`."""
    if len(parts) <= _UNROLLED:
        return functools.reduce(operator.add, (parts[i] for i in range(len(parts))))
    return jnp.tensordot(jnp.ones(len(parts), parts.dtype), parts, axes=1)


def _sums_along(leaf: Factors, signs: np.ndarray) -> jax.Array:
    (layers, rows, _), terms = signs.shape, len(leaf.errors)
    inputs = jnp.pad(leaf.inputs, ((0, layers * rows - len(leaf.inputs)), (0, 0)))
    signed = jnp.einsum("lrt,lrc->trc", inputs.reshape(layers, rows, terms), signs)
    return add_up(signed.reshape(terms, -1) * jnp.tile(leaf.errors, rows))


def _sums_across(leaf: Factors, signs: np.ndarray) -> jax.Array:
    """Entry (i, j) goes to sum (i × columns + j) mod width: a cyclic convolution of the factors."""
    rows, (terms, columns), width = len(leaf.inputs), leaf.errors.shape, signs.shape[1]
    flat = signs.ravel()

    def wrapped(values: jax.Array) -> jax.Array:
        padded = jnp.pad(values, ((0, 0), (0, -values.shape[1] % width)))
        return add_up(padded.reshape(terms, -1, width).swapaxes(0, 1))

    row_at = np.arange(width) * pow(columns, -1, width) % width
    inputs = wrapped(leaf.inputs.T * flat[: rows * columns : columns])[:, row_at]
    errors = wrapped(leaf.errors * flat[:columns] * flat[0])
    return jnp.fft.irfft(add_up(jnp.fft.rfft(inputs) * jnp.fft.rfft(errors)), width)


def _random_signs(count: int, rng: np.random.Generator) -> np.ndarray:
    bits = np.unpackbits(np.frombuffer(rng.bytes(count // 8 + 1), np.uint8))
    return 1 - 2 * bits[:count].astype(np.float32)
