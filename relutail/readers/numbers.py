"""Numbers as people write them: with a decimal point or a decimal comma, grouped or not."""

import contextlib
import math
import re
from itertools import takewhile

import numpy as np

from relutail.checks import InputError
from relutail.readers.names import quoted

DECIMAL_MARKS = (".", ",")
# A column's cells are kept joined in blocks: as many small strings they take ten times the room.
JOINT = "\0"
_MISSING = frozenset({"", "nan", "-nan", "na", "n/a", "#n/a", "<na>", "null", "none"})
_INFINITY = re.compile(r"[+-]?(inf|infinity|∞)", re.IGNORECASE)
_PLAIN = {
    ".": re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?"),
    ",": re.compile(r"[+-]?\d+(,\d+)?([eE][+-]?\d+)?"),
}
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}([{other}'’\s])(\d{{2,3}}\1)*\d{{3}}(\{mark}\d+)?")
    for mark, other in (DECIMAL_MARKS, DECIMAL_MARKS[::-1])
}


def parse(cell: str, decimal: str) -> float | None:
    """The number in `cell`; NaN if it is missing; None if it is text."""
    cell = cell.strip().replace("−", "-")
    if _PLAIN[decimal].fullmatch(cell):
        return float(cell.replace(",", "."))
    if cell.lower() in _MISSING:
        return math.nan
    if grouped := _GROUPED[decimal].fullmatch(cell):
        return float(cell.replace(grouped[1], "").replace(",", "."))
    if _INFINITY.fullmatch(cell):
        return -math.inf if cell[0] == "-" else math.inf
    return None


def is_text(cell: str) -> bool:
    return all(parse(cell, mark) is None for mark in DECIMAL_MARKS)


def is_number(cell: str) -> bool:
    return cell.strip().lower() not in _MISSING and not is_text(cell)


def cells_of(blocks: list[str]) -> np.ndarray:
    return np.array(JOINT.join(blocks).split(JOINT) if blocks else [], dtype=object)


def read(
    blocks: list[str],
    lines: np.ndarray,
    decimal: str | None,
    point_is_usual: bool = True,
    are_steps: bool = False,
) -> tuple[np.ndarray, str]:
    """The numbers in a column's cells, and the one decimal mark with which all of them are."""
    marked = any("." in block or "," in block for block in blocks)
    marks = [decimal] if decimal else DECIMAL_MARKS[: 1 + marked]
    readings = {mark: _leading_numbers(blocks, mark) for mark in marks}
    fitting = [mark for mark in marks if len(readings[mark]) == len(lines)]
    if not fitting:
        cells, stops = cells_of(blocks), sorted(map(len, readings.values()))
        found = [f"line {lines[stop]} holds {quoted(cells[stop])}" for stop in stops]
        if is_text(cells[stops[-1]]):
            raise InputError(
                f"There is text among the numbers: {found[-1]}. "
                "Make it a bare number, or leave the cell empty."
            )
        cause = f"but --decimal is {decimal!r}" if decimal else f"and {found[0]}"
        raise InputError(f"The decimal marks disagree: {found[-1]}, {cause}. Use one of them.")
    if are_steps and len(fitting) == 2:  # step 1,000 is not step 1
        fitting = ["," if (readings[","] > readings["."]).any() else "."]
    if len(fitting) == 2:
        point, comma = readings.values()
        present = ~np.isnan(point)
        # A program writes 1.234 with a point in every number; among 12 and 345 it may be 1234.
        if not point_is_usual or sum(block.count(".") for block in blocks) < present.sum():
            for at in np.flatnonzero(present & (point != comma))[:1]:
                raise InputError(
                    f"Line {lines[at]} is ambiguous: {quoted(cells_of(blocks)[at])} is "
                    f"{point[at]:.15g} with a decimal point and {comma[at]:.15g} with a decimal "
                    "comma. Pass --decimal . or --decimal ,"
                )
    return readings[fitting[0]], fitting[0]


def _leading_numbers(blocks: list[str], decimal: str) -> np.ndarray:
    """The numbers up to the first cell that is text."""
    parts = [np.empty(0)]
    for block in blocks:
        cells = block.split(JOINT)
        if "_" not in block and (decimal == "." or "." not in block):
            with contextlib.suppress(ValueError):  # the usual block, at NumPy's speed
                parts.append(np.array([cell or "nan" for cell in cells], dtype=np.float64))
                continue
        numbers = (parse(cell, decimal) for cell in cells)
        parts.append(np.fromiter(takewhile(lambda x: x is not None, numbers), np.float64))
        if len(parts[-1]) < len(cells):
            break
    return np.concatenate(parts)
