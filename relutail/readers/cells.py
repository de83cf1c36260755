"""The rows below a text table's header, as pandas parses them."""

import io
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from relutail.checks import InputError
from relutail.readers.layout import COMMENT, MOST_LINES, SPACES, Layout
from relutail.readers.numbers import JOINT

_CELLS_AT_ONCE = 10**6
_SPARE = 2  # columns beyond the last, to catch rows that are too long
_MAY_BE_THOUSANDS = re.compile(r"\.(?<!\b0\.)\d{3}(?![\deE])")
# Older releases round the last digit wrongly, unless they are asked not to.
_IS_EXACT = tuple(map(int, pd.__version__.split(".")[:2])) >= (3, 1)
_EXACTLY = {} if _IS_EXACT else {"float_precision": "round_trip"}


def as_numbers(body: str, layout: Layout) -> np.ndarray | None:
    """The table, several times as fast, if nothing in it needs a choice or a refusal."""
    plain = f"0123456789+-.eE\n{layout.separator}".encode()
    if not body.isascii() or body.encode().translate(None, plain) or _MAY_BE_THOUSANDS.search(body):
        return None
    try:
        table = np.concatenate(list(_chunks(body, layout, dtype=np.float64, **_EXACTLY)))
    except ValueError:
        return None
    filled, width = ~np.isnan(table), len(layout.header)
    full = filled[:, width - 1] if layout.separator == SPACES else filled.any(axis=1)
    return table[:, :width] if len(table) and full.all() and not filled[:, width:].any() else None


def as_text(body: str, layout: Layout) -> tuple[list[list[str]], np.ndarray]:
    """Each column's cells in joined blocks, and the line of each row."""
    width, line = len(layout.header), layout.first_line
    blocks: list[list[str]] = [[] for _ in range(width)]
    lines, has_quotes = [np.empty(0, int)], '"' in body
    if layout.separator == SPACES and has_quotes:  # or an empty cell would look like a short row
        body = re.sub(r'(?<= )""(?!\S)|(?<!\S)""(?= )', "NA", body)
    for cells in _chunks(body, layout, dtype=object, na_filter=False):
        spans = np.ones(len(cells), int)
        if has_quotes and "\n" in "".join(cells.ravel().tolist()):
            spans += ["".join(row).count("\n") for row in cells.tolist()]
        at, line = line + np.cumsum(spans) - spans, line + spans.sum()
        for row in np.flatnonzero(spans > MOST_LINES)[:1]:
            raise InputError(f"Line {at[row]} cannot be read. Check its quotes.")
        filled = cells != ""
        # Inside a single column, a blank line is how an empty cell is saved.
        kept = (cells[:, 0] != COMMENT) & (filled.any(axis=1) | (width == 1))
        count = filled.shape[1] - filled[:, ::-1].argmax(axis=1)
        # Between spaces an empty cell leaves no trace, so a short row may be shifted too.
        short = (count < width) & (layout.separator == SPACES)
        for row in np.flatnonzero(kept & (filled[:, width:].any(axis=1) | short))[:1]:
            raise InputError(
                f"Line {at[row]} has {count[row]} cells{' or more' * bool(filled[row, -1])}, "
                f"where the table has {width} columns. "
                "Correct it, and put quotes around a cell that holds the separator."
            )
        lines.append(at[kept])
        for place in range(width * kept.any()):
            blocks[place].append(JOINT.join(cells[kept, place].tolist()))
    return blocks, np.concatenate(lines)


def _chunks(body: str, layout: Layout, **options: Any) -> Iterator[np.ndarray]:
    places = range(len(layout.header) + _SPARE)
    # A header of our own fixes the width, whatever the first row's is.
    header = layout.separator.join(map(str, places))
    try:
        for chunk in pd.read_csv(
            io.BytesIO(f"{header}\n{body}".encode(errors="replace")),
            sep=layout.separator,
            usecols=places,
            skip_blank_lines=False,
            skipinitialspace=True,
            chunksize=max(_CELLS_AT_ONCE // len(places), 500),
            low_memory=False,
            **options,
        ):
            yield chunk.to_numpy()
    except pd.errors.ParserError:
        line = layout.first_line + body.count("\n", 0, body.rfind('"'))
        raise InputError(f"A quotation mark in or above line {line} is open. Close it.") from None
