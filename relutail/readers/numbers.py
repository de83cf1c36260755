"""Numbers as people write them: with a decimal point or a decimal comma, grouped or not."""

import math
import re

import numpy as np

from relutail.checks import InputError

DECIMAL_MARKS = (".", ",")
_MISSING = frozenset({"", "nan", "-nan", "na", "n/a", "#n/a", "<na>", "null", "none"})
_INFINITY = re.compile(r"[+-]?(inf|infinity|∞)", re.IGNORECASE)
_PLAIN = {
    ".": re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"),
    ",": re.compile(r"[+-]?\d+(,\d+)?([eE][+-]?\d+)?"),
}
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}([{other}'’\s])(\d{{2,3}}\1)*\d{{3}}(\{mark}\d+)?")
    for mark, other in (DECIMAL_MARKS, DECIMAL_MARKS[::-1])
}
_LONGEST_NUMBER = 400


def parse(cell: str, decimal: str) -> float | None:
    """The number in `cell`; NaN if it is missing; None if it is text."""
    cell = cell.strip().replace("−", "-")
    if len(cell) > _LONGEST_NUMBER:
        return None
    if _PLAIN[decimal].fullmatch(cell):
        return float(cell.replace(",", "."))
    if cell.lower() in _MISSING:
        return math.nan
    if grouped := _GROUPED[decimal].fullmatch(cell):
        return float(cell.replace(grouped[1], "").replace(",", "."))
    return math.inf if _INFINITY.fullmatch(cell) else None


def is_text(cell: str) -> bool:
    return all(parse(cell, mark) is None for mark in DECIMAL_MARKS)


def is_number(cell: str) -> bool:
    return cell.strip().lower() not in _MISSING and not is_text(cell)


def quoted(cell: str) -> str:
    """`cell` for a message: short, and with its control characters escaped."""
    cell = cell.strip()
    return repr(cell if len(cell) <= 40 else cell[:39] + "…")


class NumberReader:
    """Reads cells with both decimal marks at once, until one of the two meets a non-number."""

    def __init__(self, decimal: str | None, point_is_usual: bool) -> None:
        self._readings: dict[str, list[np.ndarray]] = {
            mark: [] for mark in (DECIMAL_MARKS if decimal is None else [decimal])
        }
        self._point_is_usual = point_is_usual
        self._ruled_out = ""
        self._doubt: tuple[int, str, float, float] | None = None

    @property
    def marks(self) -> list[str]:
        """The decimal marks that still fit."""
        return list(self._readings)

    def add(self, cells: list[str], lines: list[int]) -> None:
        stops = {}
        for mark, parts in self._readings.items():
            parts.append(_leading_numbers(cells, mark))
            if len(parts[-1]) < len(cells):
                stops[mark] = len(parts[-1])
        for mark in sorted(stops, key=stops.__getitem__):
            self._give_up(mark, cells[stops[mark]], lines[stops[mark]])
        latest = [parts[-1] for parts in self._readings.values()]
        for place in np.flatnonzero(np.isinf(latest[0]))[:1]:
            raise InputError(
                f"Line {lines[place]} holds {quoted(cells[place])}, which is infinite. "
                "Remove or correct it: to drop it silently would cut the tail."
            )
        if len(latest) == 2:
            point, comma = latest
            present = np.flatnonzero(~np.isnan(point))
            # A program writes 1.234 with a point in every number; among 12 and 345 it may be 1234.
            self._point_is_usual &= all("." in cells[place] for place in present)
            for place in present[point[present] != comma[present]][:1]:
                self._doubt = self._doubt or (
                    lines[place],
                    cells[place],
                    point[place],
                    comma[place],
                )

    def finish(self) -> tuple[np.ndarray, str]:
        """The numbers, and the decimal mark that they were read with."""
        if len(self._readings) == 2 and self._doubt and not self._point_is_usual:
            line, cell, point, comma = self._doubt
            raise InputError(
                f"Line {line} is ambiguous: {quoted(cell)} is {point:.15g} with a decimal point "
                f"and {comma:.15g} with a decimal comma. Pass --decimal . or --decimal ,"
            )
        mark, parts = next(iter(self._readings.items()))
        return np.concatenate([[], *parts]), mark

    def _give_up(self, mark: str, cell: str, line: int) -> None:
        del self._readings[mark]
        found = f"line {line} holds {quoted(cell)}"
        if self._readings:
            self._ruled_out = found
        elif is_text(cell):
            raise InputError(
                f"There is text among the numbers: {found}. Correct it, or leave the cell empty."
            )
        else:
            cause = f"and {self._ruled_out}" if self._ruled_out else f"but --decimal is {mark!r}"
            raise InputError(f"The decimal marks disagree: {found}, {cause}. Use one of them.")


def _leading_numbers(cells: list[str], decimal: str) -> np.ndarray:
    """The numbers up to the first cell that is text."""
    joined = "\n".join(cells)
    if "_" not in joined and (decimal == "." or "." not in joined):
        try:  # the usual file, at NumPy's speed
            return np.array(cells, dtype=np.float64)
        except ValueError:
            pass
    numbers = []
    for cell in cells:
        if (number := parse(cell, decimal)) is None:
            break
        numbers.append(number)
    return np.array(numbers, dtype=np.float64)
