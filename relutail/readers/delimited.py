"""CSV, TSV and other text tables, as pandas parses them once their layout is known."""

import io
import re
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd

from relutail.checks import InputError
from relutail.readers import limits, names
from relutail.readers.data import Data, Request
from relutail.readers.layout import COMMENT, MOST_LINES, SPACES, Layout, tidy
from relutail.readers.numbers import Marks
from relutail.readers.table import COMMA_REMARK, VECTORS_HINT, Table, select

_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
_SPARE = 2  # columns beyond the last, to catch rows that are too long
# Older releases round the last digit wrongly without this option; newer ones deprecate it.
_IS_EXACT = tuple(map(int, pd.__version__.split(".")[:2])) >= (3, 1)
_EXACTLY = {} if _IS_EXACT else {"float_precision": "round_trip"}


def read(text: str, layout: Layout, request: Request) -> Data:
    marks = _marks(layout, request)
    if request.vectors:
        limits.check_count(text.count("\n") * len(layout.numeric))
    frame = _checked(_parsed(text, layout, marks), layout)
    frame.columns = [name or str(place) for place, name in enumerate(layout.header, 1)]
    hint = VECTORS_HINT
    if frame.shape[1] == 2 and layout.separator in (",", SPACES):
        hint += " If it is one number, pass --decimal with its decimal mark."
    table = Table.of(frame, marks=marks, has_row_numbers=layout.row_numbers, hint=hint)
    data = select(table, request).after(*[COMMA_REMARK] * (request.decimal != marks.given == ","))
    # A row of totals would pass for the largest value, where it does the most harm.
    labelled = any(_TOTAL.fullmatch(str(cell).strip()) for cell in frame.iloc[-1])
    if labelled or (data.steps is None and data.counts is None and _ends_in_its_sum(data.values)):
        raise InputError(f"Line {frame.index[-1]} looks like a row of totals, not data. Remove it.")
    return replace(data, remarks=(*data.remarks, *layout.remarks))


def _marks(layout: Layout, request: Request) -> Marks:
    proven, given = set(filter(None, layout.marks)), request.decimal
    if request.vectors and proven and not given:  # one column's 2,5 settles another's 1.234
        if len(proven) > 1:
            raise InputError("The decimal marks disagree between the columns. Use one of them.")
        (given,) = proven
    return Marks(given, given or ("," if proven == {","} else "."), layout.separator != ";")


def _parsed(text: str, layout: Layout, marks: Marks) -> pd.DataFrame:
    """The rows below the header, by line. A column whose mark is in doubt is left as text."""
    *above, body = text.split("\n", layout.first_line - 1)
    if above and above[-1].strip() and names.step_places(layout.header):
        body = body.replace(f"\n{above[-1]}\n", f"\n{COMMENT}\n")  # a restart repeats the header
    body = tidy(body, layout.separator).rstrip()
    places = range(len(layout.header) + _SPARE)
    doubtful = [at for at, mark in enumerate(layout.marks) if mark != marks.parsed]
    try:
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            frame = pd.read_csv(
                # A header of our own fixes the width, whatever the first row's is.
                io.BytesIO(f"{layout.separator.join(map(str, places))}\n{body}".encode()),
                sep=layout.separator,
                decimal=marks.parsed,
                usecols=places,
                dtype={} if marks.given else dict.fromkeys(doubtful, object),
                na_values=[""],
                keep_default_na=False,
                skip_blank_lines=False,
                skipinitialspace=True,
                **_EXACTLY,
            )
    except pd.errors.ParserError:
        line = layout.first_line + body.count("\n", 0, body.rfind('"'))
        raise InputError(f"A quotation mark in or above line {line} is open. Close it.") from None
    spans = np.ones(len(frame), int)
    if len(frame) <= body.count("\n"):  # some quoted cell holds a line break
        for _, cells in frame.select_dtypes(exclude="number").items():
            spans += [str(cell).count("\n") for cell in cells]
    frame.index = pd.Index(layout.first_line + np.cumsum(spans) - spans, name="line")
    for line in frame.index[spans > MOST_LINES][:1]:
        raise InputError(f"Line {line} cannot be read. Check its quotes.")
    return frame


def _checked(frame: pd.DataFrame, layout: Layout) -> pd.DataFrame:
    """`frame` without comments, blank rows and spare columns, if every row fits."""
    width, filled = len(layout.header), frame.notna().to_numpy()
    # Inside a single column, a blank line is how an empty cell is saved.
    kept = (frame.iloc[:, 0] != COMMENT).to_numpy() & (filled.any(axis=1) | (width == 1))
    # Between spaces an empty cell leaves no trace, so a short row may be shifted too.
    short = ~filled[:, width - 1] & (layout.separator == SPACES)
    for row in np.flatnonzero(kept & (short | filled[:, width:].any(axis=1)))[:1]:
        raise InputError(
            f"Line {frame.index[row]} has {np.flatnonzero(filled[row]).max(initial=-1) + 1} cells"
            f"{' or more' * bool(filled[row, -1])}, where the table has {width} columns. "
            "Correct it, and put quotes around a cell that holds the separator."
        )
    return frame.iloc[kept, :width]


def _ends_in_its_sum(values: np.ndarray) -> bool:
    values = values if values.ndim == 1 else values[:, 0]
    rest = values[:-1][~np.isnan(values[:-1])]
    if len(rest) <= 10 or not rest.max() < values[-1] < np.inf:
        return False
    with np.errstate(over="ignore", invalid="ignore"):
        return bool(np.isclose(values[-1], rest.sum(), rtol=1e-9, atol=0))
