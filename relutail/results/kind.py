"""What defines a kind of result, and the parts from which its summary is made."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import xarray as xr

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Row = dict[str, Any]


class Table(NamedTuple):
    """Text that is formatted already."""

    columns: Sequence[str]
    rows: Sequence[Sequence[str]]


Summary = list[str | Table]  # an empty line is a gap


class Drawing(NamedTuple):
    title: str
    panels: Mapping[str, Callable[["Axes"], None]]
    wide_first: bool = False  # the first panel has a row to itself
    on_request: Collection[str] = ()  # panels that are drawn only when they are named


@dataclass(frozen=True)
class Kind:
    fields: Sequence[str]  # the variables that the functions below need
    rows: Callable[[xr.Dataset], list[Row]]  # of table.csv
    document: Callable[[xr.Dataset], Row]  # what --json prints
    summary: Callable[[xr.Dataset], Summary]  # for a terminal or a notebook
    drawing: Callable[[xr.Dataset], Drawing]
    options: Callable[[xr.Dataset], Row]  # those that all its rows share
    dimensions: Sequence[str] | None = None  # all that it may have; None leaves that to the kind
    upgrade: Callable[[xr.Dataset], xr.Dataset] = lambda stored: stored  # from an older release's
    unpack: Callable[[xr.Dataset], xr.Dataset] = lambda stored: stored  # into what `load` gives


def number(value: float | None, spec: str = ".2f") -> str:
    """`value` for a table, with a dash for what is undefined."""
    return "-" if value is None or not math.isfinite(value) else format(value, spec)


class Footnotes:
    """Numbers the notes of a table's rows, so that each sentence is shown once."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def marks(self, notes: Iterable[str]) -> str:
        numbers = [self._numbers.setdefault(note, len(self._numbers) + 1) for note in notes]
        return ",".join(map(str, sorted(numbers)))

    def lines(self) -> list[str]:
        return [f"{mark}. {note}" for note, mark in self._numbers.items()]
