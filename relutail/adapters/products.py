"""What the curvature needs of a model: many Hessian-vector products, with the same examples."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from relutail.adapters.model import Model

_CHUNK_BYTES = 2**25  # larger chunks fall out of a CPU's cache, and run slower
_ACCELERATOR_CHUNK_BYTES = 2**29
# Each chunk reads all the directions. If chunks shrank as models grew, the cost would be quadratic.
_FEWEST_ROWS = 32


class Derivatives(NamedTuple):
    loss: float
    gradient: np.ndarray
    product: np.ndarray  # the Hessian times the vector


class Products:
    """Vectors are flat. Row j is example j mod n, and has random draws of its own."""

    dtype: Any  # float32, or float64 if the model is

    def __init__(self, model: Model, seed: int, on_cpu: bool) -> None:
        self.model, self.size, self._seed = model, model.size, seed
        room = _CHUNK_BYTES if on_cpu else _ACCELERATOR_CHUNK_BYTES
        activations = max(model.example_bytes(), 64)
        self._batch_rows = int(np.clip(room // activations, 8, 2**14))
        fewest = np.clip(room // activations, 1, _FEWEST_ROWS)
        self._each_rows = int(np.clip(room // (activations + 4 * self.size), fewest, 2**13))
        self._batch_rows = min(self._batch_rows, model.most_rows)
        self._each_rows = min(self._each_rows, model.most_rows)

    def weights(self) -> np.ndarray:
        raise NotImplementedError

    def batch(
        self, rows: np.ndarray, vector: np.ndarray | None, shift: np.ndarray | None = None
    ) -> Derivatives:
        """Of the rows' mean loss, at the weights plus `shift`. No vector counts as zero."""
        raise NotImplementedError

    def each(self, rows: np.ndarray, vector: Any) -> Any:
        """Each row's Hessian times `vector`, on the device: (rows, size). Give one of `chunks`."""
        raise NotImplementedError

    def check_room(self, needed: int, what: str, remedy: str) -> None:
        """Refuse now if so many more bytes would not fit on the model's device."""
        raise NotImplementedError

    def put(self, array: np.ndarray) -> Any:
        """On the model's device."""
        raise NotImplementedError

    def project(self, products: Any, basis: Any, shares: Any) -> tuple[np.ndarray, np.ndarray]:
        """`products @ basis.T` and `shares @ products`, on the host."""
        raise NotImplementedError

    def get(self, array: Any) -> np.ndarray:
        return np.asarray(array)

    def sums(self, rows: np.ndarray, vector: Any, size: int) -> Iterator[np.ndarray]:
        """Of `each`, over chunks of this size."""
        for part, count in chunks(rows, size):
            yield self.get(self.each(part, vector))[:count].sum(axis=0)

    def chunk_size(self, count: int) -> int:
        """For `each`, so that `count` rows are cut evenly."""
        return even_size(count, self._each_rows)


def even_size(count: int, most: int) -> int:
    return -(-count // -(-count // most))


def chunks(rows: np.ndarray, size: int) -> Iterator[tuple[np.ndarray, int]]:
    """Pieces of one size, so that one program serves, and how many of each are not padding."""
    for start in range(0, len(rows), size):
        part = rows[start : start + size]
        yield np.resize(part, size).astype(np.int32), len(part)
