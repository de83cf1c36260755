"""The values as they came: in order, with their steps, and with those that are not finite."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from relutail.tails.values import at_index, is_infinite, is_missing


@dataclass(frozen=True)
class Log:
    rows: np.ndarray  # (n,) or (n, d)
    steps: np.ndarray | None = None
    lines: np.ndarray | None = None  # in a file
    name: str | None = None

    @cached_property
    def finite(self) -> np.ndarray:
        return ~(is_missing(self.rows) | is_infinite(self.rows))

    @property
    def end(self) -> int:
        """The row from which none is finite."""
        return len(self.rows) - int(np.argmax(self.finite[::-1])) if self.finite.any() else 0

    def step(self, rows: np.ndarray | int) -> np.ndarray:
        """Without steps of their own, rows are numbered from 0."""
        return np.asarray(rows if self.steps is None else self.steps[rows], np.float64)

    def at_step(self, row: int) -> str:
        return f"step {float(self.step(row)):,.12g}"

    def place(self, row: int) -> str:
        """Where the user would look for a row, to correct it."""
        if self.lines is not None:
            return f"line {self.lines[row]:,}"
        return at_index(row) if self.steps is None else self.at_step(row)
