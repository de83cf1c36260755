"""Which steps one call of a compiled program takes."""

from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

T = TypeVar("T")


class Clock(NamedTuple):
    """Steps are numbered from 0. A call covers whole strides, but takes only the live steps."""

    first: Any  # the number of the first stride's first step, which may be negative
    begin: Any  # the first live step
    end: Any  # the step after the last live one
    window_opens: Any  # the first step whose error is averaged
    cells: Any  # how many of the block's rows hold a cell

    def live(self, numbers: Array) -> tuple[Array, Array]:
        """The range of positions in a stride's `numbers` that are live."""
        return jnp.maximum(self.begin - numbers[0], 0), jnp.minimum(
            self.end - numbers[0], len(numbers)
        )

    def if_live(self, number: Array, new: T, old: T) -> T:
        live = (self.begin <= number) & (number < self.end)
        return jax.tree.map(lambda after, before: jnp.where(live, after, before), new, old)
