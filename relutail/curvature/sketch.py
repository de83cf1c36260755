"""Every example's Hessian on a growing set of directions, and on random probes of all the rest."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from relutail.adapters.products import Products, chunks
from relutail.checks import InputError

_NEGLIGIBLE = 5e-4  # the share of all curvature that the examples left out may hold


class Projected(NamedTuple):
    """With V the directions, Q the projector on their complement, and ω the probes."""

    inside: np.ndarray  # V Hᵢ Vᵀ: (examples, directions, directions)
    across: np.ndarray  # ω Q Hᵢ Vᵀ: (examples, probes, directions)
    outside: np.ndarray  # ω Q Hᵢ Q ωᵀ: (examples, probes, probes)
    count: int  # of all examples; those that are not listed have no curvature

    def mean(self, each: np.ndarray) -> np.ndarray:
        return each.sum(axis=0, dtype=np.float64) / self.count

    def on_probes(self, part: slice) -> "Projected":
        return self._replace(across=self.across[:, part], outside=self.outside[:, part, part])

    @classmethod
    def exactly(cls, inside: np.ndarray, count: int) -> "Projected":
        return cls(inside, inside[:, :0], inside[:, :0, :0], count)


class Sketch:
    """Curvature is in units of `unit`, so that its squares fit in float32."""

    def __init__(
        self, products: Products, rows: np.ndarray, unit: float, on_pass: Callable[[], None]
    ) -> None:
        self._products, self._unit, self._on_pass = products, unit, on_pass
        self._rows, self._count, self._probes = rows, len(rows), 0
        self._chunk = products.chunk_size(len(rows))
        # The probes come first, and then the directions, which are orthonormal.
        self._vectors = self._images = np.zeros((0, products.size), products.dtype)
        self._table = np.zeros((len(rows), 0, 0), np.float32)

    @property
    def directions(self) -> np.ndarray:
        return self._vectors[self._probes :]

    def probe(self, count: int, may_drop: bool, rng: np.random.Generator) -> None:
        """Call it first. It also drops the examples that are fitted too well to have curvature."""
        signs = rng.integers(2, size=(count, self._products.size), dtype=np.int8)
        self.add(2 * signs - 1)
        self._probes = count
        if may_drop:
            sizes = np.linalg.norm(self._table, axis=(1, 2))
            order = np.argsort(sizes)
            kept = np.sort(order[np.cumsum(sizes[order]) >= _NEGLIGIBLE * sizes.sum()])
            self._rows, self._table = self._rows[kept], self._table[kept]

    def add(self, vectors: np.ndarray) -> None:
        """One pass over the examples for each vector."""
        products, known = self._products, len(self._vectors)
        self._vectors = np.concatenate([self._vectors, vectors], dtype=products.dtype)
        total, basis = len(self._vectors), products.put(self._vectors)
        table = np.empty((len(self._rows), total, total), np.float32)
        table[:, :known, :known], self._table = self._table, table
        images = np.zeros((total - known, products.size), products.dtype)
        pieces = [
            (part, count, products.put((np.arange(self._chunk) < count) / self._count))
            for part, count in chunks(self._rows, self._chunk)
        ]
        for place in range(known, total):
            vector, start = products.put(self._vectors[place]), 0
            for part, count, shares in pieces:
                each, mean = products.project(products.each(part, vector), basis, shares)
                table[start : start + count, place] = each[:count] / self._unit
                images[place - known] += mean / self._unit
                start += count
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
                "stop_gradient, detach() and custom gradients do this: give a loss without them."
            )
        for start in range(0, len(block), 256):
            part = block[start : start + 256]
            part[:] = (part + part.swapaxes(1, 2)) / 2
