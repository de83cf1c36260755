"""From named columns, of any format, to the values that the user means."""

import contextlib
import re
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from relutail.checks import InputError
from relutail.readers import limits, names, numbers, steps
from relutail.readers.data import Data, Request
from relutail.readers.names import listed, quoted

# As pandas names an index that had no name, when it reads it back from CSV.
ROW_NUMBERS = re.compile(r"Unnamed: 0(\.\d+)?")
COMMA_REMARK = "Read the comma as the decimal mark."
VECTORS_HINT = " If each row is a vector, pass --vectors."


@dataclass(frozen=True)
class Table:
    """Named columns of cells, indexed by row, or by `line`. A key may be absent from a row."""

    columns: list[pd.Series]
    numeric: list[int]
    rows: int
    marks: numbers.Marks = field(default_factory=numbers.Marks)
    is_log: bool = False  # the format is a log's, whether or not a step is named
    has_row_numbers: bool = False  # in its first column
    what: str = "column"
    hint: str = ""  # another remedy for too many columns

    @classmethod
    def of(cls, source: pd.DataFrame | list[pd.Series], **options: Any) -> "Table":
        columns = source if isinstance(source, list) else [cells for _, cells in source.items()]
        numeric = [place for place, cells in enumerate(columns) if _is_numeric(cells)]
        options.setdefault("rows", max(map(len, columns), default=0))
        return cls(columns, numeric, **options)

    @property
    def names(self) -> list[str]:
        return [str(cells.name) for cells in self.columns]

    def read(self, place: int) -> tuple[pd.Series, str]:
        """A column's numbers, and their decimal mark. Raises InputError if it holds text."""
        cells = self.columns[place]
        are_steps = bool(names.step_places([cells.name])) and not names.is_epoch(cells.name)
        values, mark = numbers.read(cells, self.marks, are_steps)
        return pd.Series(values, cells.index, copy=False), mark


def _is_numeric(cells: pd.Series) -> bool:
    sample = cells.dropna().head(200).tolist()
    return sum(map(numbers.is_number, sample)) > sum(map(numbers.is_text, sample))


def select(table: Table, request: Request, keep_rows: bool = False) -> Data:
    """With `keep_rows`, as with counts, steps neither move a row nor leave one out."""
    keys, counted = table.names, None
    if request.counts is not None:
        counted = names.find(keys, table.numeric, request.counts, table.what)
    places = _choose(table, counted, request)
    if counted in places:
        raise InputError("The values and their counts are the same column. Name two columns.")
    limits.check_count(table.rows * len(places))
    columns, marks = zip(*map(table.read, places), strict=True)
    values = pd.concat(columns, axis=1, sort=True) if request.vectors else columns[0]

    name = None if request.vectors or keys == ["1"] else keys[places[0]]
    remarks = [COMMA_REMARK] * ("," in marks and table.marks.given is None)
    if request.vectors:
        remarks.append(f"The vectors are the columns {listed(keys[at] for at in places)}.")
    elif name is not None:
        remarks += names.remarks_on_choice(name, request.column, table.what)
        remarks += _remarks_on_averaging(table, name, values)

    counts, order, blank = None, None, 0
    counters = [at for at in names.step_places(keys) if at in table.numeric and at not in places]
    if not table.is_log:  # lists of other lengths say nothing of these values
        counters = [at for at in counters if len(table.columns[at]) == len(values)]
    if counted is not None:
        if not table.is_log and len(table.columns[counted]) != len(values):
            raise InputError("The values and the counts differ in length. Give one count a value.")
        counts = table.read(counted)[0].reindex(values.index).to_numpy()
    elif (counters or table.is_log) and not keep_rows:
        values = _logged(table, places, values)
        blank = table.rows - len(values)
        order = _order(table, values, counters, name)
        values, remarks = values.iloc[order.kept], [*remarks, *order.remarks]
    lines = values.index.to_numpy() if values.index.name == "line" else None
    at = order.steps if order else None
    return Data(values.to_numpy(copy=True), name, tuple(remarks), at, counts, blank, lines)


def _choose(table: Table, counted: int | None, request: Request) -> list[int]:
    keys = table.names
    numbering = {at for at, name in enumerate(keys) if ROW_NUMBERS.fullmatch(name)}
    numbering |= {0} if table.has_row_numbers else set()
    numeric = [place for place in table.numeric if place != counted and place not in numbering]
    if request.column is not None:
        place = names.find(keys, numeric, request.column, table.what)
        if place in numbering and (np.diff(table.read(place)[0]) == 1).all():
            raise InputError(
                f"Column {place + 1} holds row numbers, not data. "
                f"The other columns are {listed(keys[:place] + keys[place + 1 :])}."
            )
        return [place]
    places = names.candidates(keys, numeric) or [
        # With nothing beside it to count, `iteration` may be how many a solver took.
        place
        for place in numeric
        if len(keys) == 1 or request.counts or _is_unordered(table.read(place)[0])
    ]
    if not places:
        raise _no_numbers(table)
    if request.vectors:
        return places
    hint = ""
    if not names.step_places(keys) and not table.is_log:
        if len(places) == 2 and request.counts is None:
            hint = f" If one counts how often the other occurs, pass {request.option('counts')}."
        hint += table.hint
    return [names.only(keys, places, request, table.what, hint)]


def _is_unordered(values: pd.Series) -> bool:
    change = np.diff(values)
    return min((change < 0).sum(), (change > 0).sum()) > len(change) / 10


def _no_numbers(table: Table) -> InputError:
    others = [cells.dropna() for at, cells in enumerate(table.columns) if at not in table.numeric]
    held = "; ".join(
        f"{quoted(cells.name)} "
        + (f"holds {quoted(str(cells.iloc[0]))}" if len(cells) else "is empty")
        for cells in others[:5]
    )
    return InputError(
        "No column of numbers was found"
        + (", other than steps or row numbers" if table.numeric else "")
        + (f": {held}" if held else "")
        + ". The values must be bare numbers, without units."
    )


def _beside(table: Table, place: int, rows: pd.Index) -> np.ndarray:
    """Another column's numbers in `rows`. A fault in it must not stop the reading."""
    with contextlib.suppress(InputError):
        return table.read(place)[0].reindex(rows).to_numpy()
    return np.full(len(rows), np.nan)


def _remarks_on_averaging(table: Table, name: str, values: pd.Series) -> list[str]:
    """W&B exports a chart's means, of steps or of runs, beside the extremes that they hide."""
    highest = [place for place, other in enumerate(table.names) if other == f"{name}__MAX"]
    if any((_beside(table, place, values.index) > values).any() for place in highest):
        return [
            f"{quoted(name, 120)} lies below its __MAX column, so it holds averages, "
            "which hide spikes. Export every step of one run."
        ]
    return []


def _logged(table: Table, places: list[int], values: Any) -> Any:
    """`values` without the rows in which they were not logged. A written NaN was logged."""
    logged = values.notna().to_numpy().reshape(len(values), len(places)).any(axis=1)
    for place in places:
        gaps = table.columns[place].dropna().reindex(values.index[~logged]).dropna()
        logged |= values.index.isin([row for row, cell in gaps.items() if _is_nan(cell)])
    if not logged.any():
        raise InputError(f"{quoted(table.names[places[0]])} is empty. Choose another {table.what}.")
    # pandas saves NaN as nothing, so a gap at the end is a divergence if none was as long before.
    rows = np.flatnonzero(logged)
    longest, lost = np.diff(rows, prepend=-1).max() - 1, values.index[rows[-1] + 1 :]
    for place in table.numeric if len(lost) > longest else []:
        filled = table.columns[place].dropna().index
        if not values.index[rows].isin(filled).any():  # a closing test has columns of its own
            lost = lost.difference(filled)
    return values[logged | values.index.isin(lost)] if len(lost) > longest else values[logged]


def _is_nan(cell: Any) -> bool:
    return "nan" in str(cell).lower()


def _order(table: Table, values: Any, counters: list[int], name: str | None) -> steps.Order:
    """The order of `values` by the best of the `counters` that they all have, or else most."""
    keys, usable = table.names, []
    for place in counters:
        at = _beside(table, place, values.index)
        known = np.flatnonzero(np.isfinite(at))
        # A printed log may name the quantity in its preamble or its summary too.
        enough = len(known) >= len(at) * (0.9 if table.is_log else 1)
        if enough and (not names.is_epoch(keys[place]) or pd.Index(at).is_unique):
            usable.append((at, known))
            if len(known) == len(at):
                break
    if not usable:
        named = [keys[place] for place in counters if not names.is_epoch(keys[place])][:1]
        unused = "{} is missing or unclear in some rows, so it was not used."
        return steps.Order(np.arange(len(values)), None, (*map(unused.format, map(quoted, named)),))
    at, known = max(usable, key=lambda found: len(found[1]))
    groups = {
        key: cells.reindex(values.index[known]).to_numpy()
        for key, cells in zip(keys, table.columns, strict=True)
        if key != name and steps.tells_rows_apart(key)
    }
    order = steps.arrange(at[known], values.to_numpy()[known], groups, table.is_log)
    left = len(at) - len(known)
    remarks = [f"Values without a step were left out: {left:,}."] if left else []
    return replace(order, kept=known[order.kept], remarks=(*remarks, *order.remarks))
