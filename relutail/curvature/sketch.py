"""Every example's Hessian on a growing set of directions, and on random probes of all the rest."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from relutail.adapters.products import Products, chunks
from relutail.checks import InputError

_SCOUTS = 6  # the probes that tell the examples' sizes
_ADDED_NOISE = 3e-4  # what thinning may add to the sum of their squares


class Projected(NamedTuple):
    """With V the directions, Q the projector on their complement, and ω the probes."""

    inside: np.ndarray  # V Hᵢ Vᵀ: (examples, directions, directions)
    across: np.ndarray  # ω Q Hᵢ Vᵀ: (examples, probes, directions)
    outside: np.ndarray  # ω Q Hᵢ Q ωᵀ: (examples, probes, probes)
    examples: int  # all of them; those that are not listed have no curvature

    def mean(self, each: np.ndarray) -> np.ndarray:
        return each.sum(axis=0, dtype=np.float64) / self.examples

    def on_probes(self, part: slice) -> "Projected":
        return self._replace(across=self.across[:, part], outside=self.outside[:, part, part])

    @classmethod
    def exactly(cls, inside: np.ndarray, examples: int) -> "Projected":
        return cls(inside, inside[:, :0], inside[:, :0, :0], examples)


class Sketch:
    """Curvature is in units of `unit`, so that its squares fit in float32."""

    def __init__(
        self, products: Products, rows: np.ndarray, unit: float, on_pass: Callable[[], None]
    ) -> None:
        self._products, self._unit, self._on_pass = products, unit, on_pass
        self._rows, self._count, self._probes = rows, len(rows), 0
        self._scales = np.ones(len(rows), np.float32)
        self.is_thinned = False
        self._chunk = products.chunk_size(len(rows))
        # The probes come first, and then the directions, which are orthonormal.
        self._vectors = self._images = np.zeros((0, products.size), products.dtype)
        self._table = np.zeros((len(rows), 0, 0), np.float32)

    @property
    def directions(self) -> np.ndarray:
        return self._vectors[self._probes :]

    def probe(self, count: int, may_thin: bool, rng: np.random.Generator) -> None:
        """Call it before `add`."""
        signs = 2 * rng.integers(2, size=(count, self._products.size), dtype=np.int8) - 1
        self.add(signs[:_SCOUTS])
        if may_thin:
            self._thin(rng)
        self.add(signs[_SCOUTS:])
        self._probes = count

    def add(self, vectors: np.ndarray) -> None:
        """One pass over the examples for each vector."""
        products, known = self._products, len(self._vectors)
        self._vectors = np.concatenate([self._vectors, vectors], dtype=products.dtype)
        total, basis = len(self._vectors), products.put(self._vectors)
        table = np.empty((len(self._rows), total, total), np.float32)
        table[:, :known, :known], self._table = self._table, table
        images = np.zeros((total - known, products.size), products.dtype)
        shares = np.pad(self._scales / self._count, (0, -len(self._rows) % self._chunk))
        parts = zip(chunks(self._rows, self._chunk), shares.reshape(-1, self._chunk), strict=True)
        pieces = [(part, count, products.put(own)) for (part, count), own in parts]
        for place in range(known, total):
            vector, start = products.put(self._vectors[place]), 0
            for part, count, shares in pieces:
                each, mean = products.project(products.each(part, vector), basis, shares)
                table[start : start + count, place] = each[:count] / self._unit
                images[place - known] += mean / self._unit
                start += count
            table[:, place] *= self._scales[:, None]
            self._on_pass()
        table[:, :known, known:] = table[:, known:, :known].swapaxes(1, 2)
        self._images = np.concatenate([self._images, images])
        self._symmetrise(table[:, known:, known:])

    def projected(self) -> Projected:
        table, m = self._table, self._probes
        overlap = np.float32(self._vectors[:m] @ self.directions.T)
        inside = table[:, m:, m:]
        across = table[:, :m, m:] - overlap @ inside
        outside = table[:, :m, :m] - overlap @ table[:, m:, :m] - across @ overlap.T
        return Projected(inside, across, outside, self._count)

    def images(self, along: np.ndarray, beyond: float) -> np.ndarray:
        """H times each combination of the directions in `along`, and times `beyond` · Q ω."""
        m = self._probes
        overlap, images = self._vectors[:m] @ self.directions.T, self._images[m:]
        rest = beyond * (self._images[:m] - overlap @ images)
        return np.concatenate([along.astype(images.dtype) @ images, rest], dtype=images.dtype)

    def kicks(self, places: np.ndarray, vector: np.ndarray) -> np.ndarray:
        """The vector times the Hessians of the examples at these places in `projected`."""
        products, on_device = self._products, self._products.put(vector)
        pieces = chunks(self._rows[places], self._chunk)
        found = [products.get(products.each(part, on_device))[:count] for part, count in pieces]
        return np.concatenate(found) / products.dtype.type(self._unit)

    def _thin(self, rng: np.random.Generator) -> None:
        """A classifier fits most examples so well that they have next to no curvature. Keep each
        of those with a chance in proportion to its size, and scale it up: the mean is the same."""
        sizes = np.linalg.norm(self._table, axis=(1, 2)).astype(float)
        order = np.argsort(sizes)
        ranked = sizes[order]
        added = ranked * np.cumsum(ranked) - np.cumsum(ranked**2)
        level = ranked[added <= _ADDED_NOISE * (sizes @ sizes)][-1]
        chances = np.minimum(ranked / level, 1) if level else np.sign(ranked)
        if chances.mean() > 0.7:
            return
        drawn = np.diff(np.floor(np.cumsum(chances) + rng.random()), prepend=0) > 0
        kept, self._scales = order[drawn], (1 / chances[drawn]).astype(np.float32)
        self._rows, self._table = self._rows[kept], self._table[kept] * self._scales[:, None, None]
        self.is_thinned = bool((self._scales > 1).any())

    def _symmetrise(self, block: np.ndarray) -> None:
        sample = block[:: max(1, block.size // 2**22)]
        size, skew = np.linalg.norm(sample), np.linalg.norm(sample - sample.swapaxes(1, 2))
        if not np.isfinite(block.sum()):
            raise InputError(
                "Some example's second derivative is not finite. Look for NaN in the data, and "
                "for a square root or a norm taken at 0."
            )
        # Later blocks may hold round-off alone.
        is_first = block.shape == self._table.shape
        if is_first and skew > (0.02 + 16 * self._products.model.epsilon) * size:
            raise InputError(
                "The gradient's own derivative is not symmetric, so it is not that of a loss. "
                "A custom gradient does this: give the loss without it."
            )
        for start in range(0, len(block), 256):
            part = block[start : start + 256]
            part[:] = (part + part.swapaxes(1, 2)) / 2
