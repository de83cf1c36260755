"""What every adapter offers."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from relutail.checks import InputError

ANY_NUMBER = 2**31  # of examples at a time
FEWEST_CHECKED = 4  # examples, below which a sum could pass for a mean


class Randomness(NamedTuple):
    """What one batch's loss draws."""

    draws: int = 0  # random numbers that our seed decides
    fixed: bool = False  # whether it also draws some that are the same in every call
    outside: bool = False  # whether it calls NumPy's or Python's generator, or one of its own


class Model:
    """A loss at fixed parameters. A *leaf* is one trainable array, and `rows` choose examples.

    A `seed` below 2³² decides whatever the loss draws, such as dropout's masks. A flat vector is
    the leaves, ravelled and joined in the order of `paths`.
    """

    paths: Sequence[str]
    shapes: Sequence[tuple[int, ...]]
    examples: int
    epsilon: float  # of the coarsest floats that the loss computes in
    batch_norm_remedy: str | None = None  # given if BatchNorm is known to be in training mode
    notes: Sequence[str] = ()
    most_rows: int = ANY_NUMBER  # to take at once, wherever the number is ours to choose

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def batch_size(self, wanted: int) -> int:
        """For a batch that the loss is checked on: `wanted`, or fewer if memory is short."""
        return min(wanted, max(self.most_rows, FEWEST_CHECKED))

    def randomness(self, rows: np.ndarray) -> Randomness:
        raise NotImplementedError

    def example_bytes(self) -> int:
        """The memory that backpropagation holds for each example in a batch, roughly."""
        raise NotImplementedError

    def nudged(self) -> AbstractContextManager:
        """Meanwhile, each trained weight is larger by its last digit."""
        raise NotImplementedError

    def loss_and_gradient(self, rows: np.ndarray, seed: int) -> tuple[float, Sequence[Any]]:
        """Of one batch. The leaves are the framework's arrays, on the model's device."""
        raise NotImplementedError

    def example_gradients(self, rows: np.ndarray, seed: int) -> Sequence[Any]:
        """Each example's as a batch of one with draws of its own, stacked. Not every loss can be
        vectorised: the framework's error is then passed on."""
        raise NotImplementedError

    def hessian_products(self, rows: np.ndarray, vectors: np.ndarray, seed: int) -> np.ndarray:
        """The batch's Hessian times each row of `vectors`, which are flat."""
        raise NotImplementedError

    def flat(self, leaves: Sequence[Any]) -> np.ndarray:
        """The leaves as one flat vector on the host, in float32 or wider."""
        raise NotImplementedError


def cause_of(error: BaseException) -> str:
    """An error of the user's code or their framework, short enough to quote in ours."""
    line = next(iter(str(error).strip().splitlines()), "").partition(". ")[0].rstrip(".")
    return f"{type(error).__name__}: {line[:200]}"


def not_a_mean_loss(wanted: str, value: Any) -> InputError:
    is_array = hasattr(value, "dtype") and hasattr(value, "shape")
    kind = f"{value.dtype}{list(value.shape)}" if is_array else type(value).__name__
    return InputError(f"loss must return one {wanted}, the batch's mean loss, not {kind}.")
