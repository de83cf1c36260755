"""What is kept of a gradient: its projections on random directions, and a few raw coordinates.

A dense matrix of directions would take 44 GB for ResNet18. So the gradient is folded into at most
8,192 sums. The directions applied to those are one standard normal vector, cut into blocks and
shifted cyclically within each: every shift is exactly a Gaussian direction, and FFTs give them all.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from relutail.sgn.factors import Factors
from relutail.sgn.folding import Fold, add_up, fold_leaf, signs_across, signs_along

FOLDED = 8192
COORDINATES = 1024
_FEWEST_SUMS = 2048  # for a leaf, since a small one may carry most of the noise


class Sketch(NamedTuple):
    """The random choices, which are the same for every gradient of a probe."""

    folds: list[Fold]  # one for each leaf
    spectrum: np.ndarray  # the Fourier transform of each block of the normal vector
    own: list[np.ndarray]  # each leaf's own directions, (sums, directions), if they are wanted

    @property
    def widths(self) -> list[int]:
        """How many sums each leaf is folded into."""
        return [one.width for one in self.folds]


class Folded(NamedTuple):
    """One gradient, or one a row. Both parts are linear in it."""

    sums: Any
    coordinates: Any


def draw_sketch(
    shapes: Sequence[tuple[int, ...]],
    directions: int,
    rng: np.random.Generator,
    own: int = 0,
    dense_errors: bool = False,
) -> Sketch:
    """A sketch for gradients whose leaves have these shapes, with `own` directions for each.

    `dense_errors` vouches that no large leaf's gradient lies in a few of its columns.
    """
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    total = int(ends[-1])
    # A leaf's share of the coordinates is not random, so that no shape changes between probes.
    shares = np.diff(ends * min(total, COORDINATES) // total, prepend=0)
    folds, draw = [], signs_along if dense_errors else signs_across
    for shape, share in zip(shapes, shares, strict=True):
        signs = draw(shape, max(_FEWEST_SUMS, FOLDED * math.prod(shape) // total), rng)
        picks = np.sort(rng.choice(math.prod(shape), share, replace=False)).astype(np.int32)
        folds.append(Fold(signs, picks))
    block = 2 ** math.ceil(math.log2(max(directions, 2)))
    normal = rng.standard_normal((math.ceil(min(total, FOLDED) / block), block))
    sketch = Sketch(folds, np.fft.rfft(normal).astype(np.complex64), [])
    dense = [rng.standard_normal((width, own), np.float32) for width in sketch.widths if own]
    return sketch._replace(own=dense)


def fold(folds: Sequence[Fold], gradient: Sequence[jax.Array | Factors]) -> Folded:
    sums, coordinates = zip(*map(fold_leaf, gradient, folds), strict=True)
    return Folded(jnp.concatenate(sums), jnp.concatenate(coordinates))


def project(spectrum: jax.Array, sums: jax.Array, directions: int) -> jax.Array:
    """One gradient's projections, from its sums."""
    blocks, block = len(spectrum), 2 * (spectrum.shape[1] - 1)
    width = blocks * block
    parts = (sums[start : start + width] for start in range(0, sums.size, width))
    folded = sum(jnp.pad(part, (0, width - part.size)) for part in parts)
    transformed = jnp.fft.rfft(jnp.reshape(folded, (blocks, block)))
    return jnp.fft.irfft(add_up(transformed * spectrum))[:directions]
