"""What a reader is asked for, and what it hands back."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Data:
    values: Any  # from a file: floats of shape (n,) or (n, d), which may hold NaN and ±inf
    column: str | None = None  # its name, if it has one
    remarks: tuple[str, ...] = ()  # whole sentences on how it was read
    steps: np.ndarray | None = None  # (n,) strictly increasing, if the source gives them
    counts: np.ndarray | None = None  # (n,) as read, and not yet checked
    blank: int = 0  # rows of a log left out, because this column was not logged in them
    lines: np.ndarray | None = None  # (n,) the line of each value in a text file

    def after(self, *remarks: str) -> "Data":
        """The same, with `remarks` before its own."""
        return replace(self, remarks=(*remarks, *self.remarks))


@dataclass(frozen=True)
class Request:
    column: str | None = None  # a name, or a position from 1
    counts: str | None = None  # likewise
    vectors: bool = False
    decimal: str | None = None
    in_python: bool = False

    def option(self, name: str) -> str:
        """An option as this user would type it, for a message."""
        return f"{name}=" if self.in_python else f"--{name}"
