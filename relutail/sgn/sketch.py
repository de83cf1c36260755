"""What is kept of a gradient: its projections on random directions, and a few raw coordinates.

A dense matrix of directions would take 44 GB for ResNet18. So the gradient's signs are flipped at
random and it is folded into at most 8,192 sums, which keeps lengths and angles. The directions
applied to those sums are one standard normal vector, cut into blocks and shifted cyclically within
each: every shift is exactly a Gaussian direction, and FFTs give them all at once.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from relutail.sgn.factors import Factors

FOLDED = 8192
COORDINATES = 1024
_FEWEST_SUMS = 2048  # for a leaf, since a small one may carry most of the noise
_UNROLLED = 16


class Sketch(NamedTuple):
    """The random choices, which are the same for every gradient of a probe."""

    signs: list[jax.Array]  # for each leaf: (layers, rows, columns), summed over layers
    picks: list[jax.Array]  # for each leaf: flat indices of the coordinates that are kept
    spectrum: jax.Array  # the Fourier transform of each block of the normal vector


def draw_sketch(
    shapes: Sequence[tuple[int, ...]], directions: int, rng: np.random.Generator
) -> Sketch:
    """A sketch for gradients whose leaves have these shapes."""
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    total = int(ends[-1])
    # A leaf's share of the coordinates is not random, so that no shape changes between probes.
    shares = np.diff(ends * min(total, COORDINATES) // total, prepend=0)
    signs, picks = [], []
    for shape, share in zip(shapes, shares, strict=True):
        layout = _layout(shape, max(_FEWEST_SUMS, FOLDED * math.prod(shape) // total))
        bits = np.unpackbits(np.frombuffer(rng.bytes(math.prod(layout) // 8 + 1), np.uint8))
        signs.append((1 - 2 * bits[: math.prod(layout)].astype(np.float32)).reshape(layout))
        picks.append(np.sort(rng.choice(math.prod(shape), share, replace=False)).astype(np.int32))
    block = 2 ** math.ceil(math.log2(max(directions, 2)))
    normal = rng.standard_normal((math.ceil(min(total, FOLDED) / block), block))
    spectrum = np.fft.rfft(normal).astype(np.complex64)
    return jax.device_put(Sketch(signs, picks, spectrum))  # type: ignore[arg-type]


def apply_sketch(
    sketch: Sketch, gradient: Sequence[jax.Array | Factors], directions: int
) -> tuple[jax.Array, jax.Array]:
    """The gradient's projections and its picked coordinates. Both are linear in it."""
    leaves = zip(gradient, sketch.signs, sketch.picks, strict=True)
    sums, coordinates = zip(*(_fold_and_pick(*leaf) for leaf in leaves), strict=True)
    blocks, block = len(sketch.spectrum), 2 * (sketch.spectrum.shape[1] - 1)
    joined = jnp.concatenate(sums)
    width = blocks * block
    parts = (joined[start : start + width] for start in range(0, joined.size, width))
    folded = sum(jnp.pad(part, (0, width - part.size)) for part in parts)
    spectrum = jnp.fft.rfft(jnp.reshape(folded, (blocks, block)))
    projections = jnp.fft.irfft(_add_up(spectrum * sketch.spectrum))
    return projections[:directions], jnp.concatenate(coordinates)


def _layout(shape: tuple[int, ...], sums: int) -> tuple[int, int, int]:
    """Cut a leaf, seen as a matrix, into equal layers of at most about `sums` entries."""
    rows, columns = math.prod(shape[:-1]), math.prod(shape[-1:])
    fewest = math.ceil(rows / max(1, sums // columns))
    # A count that divides the rows saves padding them.
    layers = next((n for n in range(fewest, fewest * 3 // 2 + 1) if rows % n == 0), fewest)
    return layers, math.ceil(rows / layers), columns


def _fold_and_pick(
    leaf: jax.Array | Factors, signs: jax.Array, picks: jax.Array
) -> tuple[jax.Array, jax.Array]:
    layers, rows, columns = signs.shape
    if isinstance(leaf, Factors):
        terms = len(leaf.errors)
        inputs = jnp.pad(leaf.inputs, ((0, layers * rows - len(leaf.inputs)), (0, 0)))
        if 2 * terms <= layers:
            # Signs first: the weight-sized product is never formed.
            signed = jnp.einsum("lrt,lrc->trc", inputs.reshape(layers, rows, terms), signs)
            sums = _add_up(signed.reshape(terms, -1) * jnp.tile(leaf.errors, rows))
            picked = inputs[picks // columns].T * leaf.errors[:, picks % columns]
            return sums, _add_up(picked)
        flat = (inputs @ leaf.errors).ravel()
    else:
        flat = jnp.pad(leaf.astype(jnp.float32).ravel(), (0, signs.size - leaf.size))
    return _add_up(flat.reshape(layers, -1) * signs.reshape(layers, -1)), flat[picks]


def _add_up(parts: jax.Array) -> jax.Array:
    """`parts.sum(axis=0)`, which XLA's CPU backend runs 5 to 15 times slower under `vmap`."""
    if len(parts) <= _UNROLLED:
        return functools.reduce(operator.add, (parts[i] for i in range(len(parts))))
    return jnp.tensordot(jnp.ones(len(parts), parts.dtype), parts, axes=1)
