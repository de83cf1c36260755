"""What the probe asks of a model: folded gradients of single examples, and of batches."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from relutail.adapters.model import Model, cause_of
from relutail.adapters.out_of_memory import shortage_behind
from relutail.checks import InputError
from relutail.sgn.sketch import Folded, Sketch
from relutail.sgn.streams import Batches

_CPU_GRADIENT_BYTES, _ACCELERATOR_GRADIENT_BYTES = 2**30, 2**33  # of a piece, held whole


class Block(NamedTuple):
    """Gradients, one a row. Rows past `live` only keep the shape, and so the compiled program."""

    folded: Folded
    live: int


def sums_of(blocks: Iterable[Block]) -> np.ndarray:
    """The live rows' folded sums, on the host."""
    return np.vstack([np.asarray(folded.sums, np.float64)[:live] for folded, live in blocks])


class Source:
    def __init__(self, model: Model, sketch: Sketch) -> None:
        self.model, self.sketch = model, sketch
        self.unvectorised: str | None = None  # why examples have to be taken one at a time

    def batches(self, groups: Iterable[Batches]) -> Iterator[Block]:
        """Each by its own backpropagation."""
        raise NotImplementedError

    def checked_batches(self, groups: Iterable[Batches]) -> Iterator[Block]:
        """The same, for sizes and examples that the loss has not been tried on."""
        try:
            yield from self.batches(groups)
        except InputError:
            raise
        except Exception as error:  # the user's code may fail in any way
            raise InputError(f"The loss failed on a minibatch ({cause_of(error)}).") from error

    def examples(self, rows: np.ndarray, seeds: np.ndarray) -> Iterator[Block]:
        """Each as a batch of one."""
        size = min(self.piece_size(), self.model.most_rows)
        for start in range(0, len(rows), size):
            piece = Batches(rows[start : start + size, None], seeds[start : start + size])
            try:
                block = None if self.unvectorised or size == 1 else self.vectorised(piece, size)
            except Exception as error:  # the user's code may fail in any way
                if shortage_behind(error):
                    raise
                block, self.unvectorised = None, cause_of(error)
            yield from [block] if block else self.batches([piece])

    def piece_size(self) -> int:
        """How many examples to take at once."""
        raise NotImplementedError

    def vectorised(self, piece: Batches, size: int) -> Block:
        raise NotImplementedError

    def most_gradients(self, on_accelerator: bool) -> int:
        """How many whole gradients may be held at once, with a copy of each."""
        budget = _ACCELERATOR_GRADIENT_BYTES if on_accelerator else _CPU_GRADIENT_BYTES
        return max(1, budget // (8 * self.model.size))


def even_share(total: int, most: int) -> int:
    """The size of the fewest equal parts of `total` that are no larger than `most`."""
    return math.ceil(total / math.ceil(total / most))
