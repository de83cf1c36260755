"""From named columns, of any format, to the values that the user means."""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from relutail.checks import InputError
from relutail.readers import limits, names, numbers, steps
from relutail.readers.data import Data, Request
from relutail.readers.names import listed, quoted

# As pandas names an index that had no name: when it reads it back from CSV, and in Parquet.
ROW_NUMBERS = re.compile(r"Unnamed: 0(\.\d+)?|__index_level_\d+__")
COMMA_REMARK = "Read the comma as the decimal mark."


@dataclass(frozen=True)
class Column:
    numbers: np.ndarray  # NaN wherever there is none
    unlogged: np.ndarray  # rows with neither a number nor a written NaN
    remarks: tuple[str, ...] = ()
    empty: np.ndarray | None = None  # those of them that may be a NaN saved as nothing


@dataclass(frozen=True)
class Table:
    names: list[str]  # of every column; its position, from 1, if it has no other
    numeric: list[int]
    column: Callable[[int], Column]  # raises InputError if it holds text
    labels: Callable[[int], np.ndarray]  # the cells of any column, for telling rows apart
    lines: np.ndarray | None = None
    is_log: bool = False  # the format is a log's, whether or not a step is named
    row_numbers: list[int] = field(default_factory=list)
    what: str = "column"
    hint: str = ""  # another remedy for too many columns


def text_column(
    name: str,
    blocks: list[str],
    lines: np.ndarray,
    decimal: str | None,
    point_is_usual: bool = True,
) -> Column:
    are_steps = bool(names.step_places([name])) and not names.is_epoch(name)
    values, mark = numbers.read(blocks, lines, decimal, point_is_usual, are_steps)
    empty = np.isnan(values)
    if empty.any() and any("nan" in block.lower() for block in blocks):
        empty[empty] = ["nan" not in cell.lower() for cell in numbers.cells_of(blocks)[empty]]
    remarks = (COMMA_REMARK,) * (mark == "," and decimal is None)
    return Column(values, empty, remarks, empty)


def select(table: Table, request: Request, keep_rows: bool = False) -> Data:
    """With `keep_rows`, as with counts, steps neither move a row nor leave one out."""
    unnamed = [place for place, name in enumerate(table.names) if ROW_NUMBERS.fullmatch(name)]
    table = replace(table, row_numbers=[*table.row_numbers, *unnamed])
    numeric = [place for place in table.numeric if place not in table.row_numbers]
    counted = None
    if request.counts is not None:
        counted = names.find(table.names, numeric, request.counts, table.what)
    places = _choose(table, [place for place in numeric if place != counted], request)
    if counted in places:
        raise InputError("The values and their counts are the same column. Name two columns.")

    column = _read(table, places, request.vectors)
    name = None if request.vectors or table.names == ["1"] else table.names[places[0]]
    remarks = list(column.remarks)
    if request.vectors:
        remarks.append(f"The vectors are the columns {listed(table.names[at] for at in places)}.")
    elif name is not None:
        remarks += names.remarks_on_choice(name, request.column, table.what)
        remarks += _remarks_on_averaging(table, name, column)
    data = Data(column.numbers, name, tuple(remarks), lines=table.lines)
    if counted is not None:
        return replace(data, counts=table.column(counted).numbers)
    counters = [at for at in names.step_places(table.names) if at in numeric and at not in places]
    if keep_rows or not (counters or table.is_log):
        return data
    return _as_log(data, table, column, counters)


def _choose(table: Table, numeric: list[int], request: Request) -> list[int]:
    if request.column is not None:
        place = names.find(table.names, numeric, request.column, table.what)
        if place in table.row_numbers and (np.diff(table.column(place).numbers) == 1).all():
            raise InputError(
                f"Column {place + 1} holds row numbers, not data. "
                f"The other columns are {listed(np.delete(table.names, place))}."
            )
        return [place]
    places = names.candidates(table.names, numeric) or [
        # With nothing beside it to count, `iteration` may be how many a solver took.
        place
        for place in numeric
        if len(table.names) == 1 or request.counts or _is_unordered(table.column(place).numbers)
    ]
    if not places:
        raise _no_numbers(table)
    if request.vectors:
        return places
    hint = ""
    if not names.step_places(table.names) and not table.is_log:
        if len(places) == 2 and request.counts is None:
            hint = f" If one counts how often the other occurs, pass {request.option('counts')}."
        hint += table.hint
    return [names.only(table.names, places, request, table.what, hint)]


def _is_unordered(values: np.ndarray) -> bool:
    change = np.diff(values)
    return min((change < 0).sum(), (change > 0).sum()) > len(change) / 10


def _no_numbers(table: Table) -> InputError:
    others = [place for place in range(len(table.names)) if place not in table.numeric]
    held = []
    for place in others[:5]:
        first = next((str(cell) for cell in table.labels(place) if cell not in ("", None)), None)
        held.append(
            f"{quoted(table.names[place])} " + (f"holds {quoted(first)}" if first else "is empty")
        )
    return InputError(
        "No column of numbers was found"
        + (", other than steps or row numbers" if table.numeric else "")
        + (f": {'; '.join(held)}" if held else "")
        + ". The values must be bare numbers, without units."
    )


def _read(table: Table, places: list[int], vectors: bool) -> Column:
    first = table.column(places[0])
    if not vectors:
        return first
    limits.check_count(len(first.numbers) * len(places))
    columns = [first, *map(table.column, places[1:])]
    return Column(
        np.column_stack([column.numbers for column in columns]),
        np.all([column.unlogged for column in columns], axis=0),
        tuple(dict.fromkeys(remark for column in columns for remark in column.remarks)),
    )


def _readable(table: Table, places: list[int]) -> Iterator[tuple[int, Column]]:
    """A fault in a column that the user did not ask for must not stop the reading."""
    for place in places:
        with contextlib.suppress(InputError):
            yield place, table.column(place)


def _remarks_on_averaging(table: Table, name: str, column: Column) -> list[str]:
    """W&B exports a chart's means, of steps or of runs, beside the extremes that they hide."""
    highest = [place for place, other in enumerate(table.names) if other == f"{name}__MAX"]
    if any((top.numbers > column.numbers).any() for _, top in _readable(table, highest)):
        return [
            f"{quoted(name, 120)} lies below its __MAX column, so it holds averages, "
            "which hide spikes. Export every step of one run."
        ]
    return []


def _as_log(data: Data, table: Table, column: Column, counters: list[int]) -> Data:
    """`data` without the rows in which it was not logged, and in the order of its steps."""
    logged = ~column.unlogged
    if not logged.any():
        raise InputError(
            f"{quoted(data.column or 'The data')} is empty. Choose another {table.what}."
        )
    rows = np.flatnonzero(logged | _lost_to_nan(table, column))
    blank, remarks = len(logged) - len(rows), []

    found = None
    for place, counter in _readable(table, counters):
        at = counter.numbers[rows]
        known = np.isfinite(at)
        repeats = len(np.unique(at)) < len(at) if names.is_epoch(table.names[place]) else False
        # A printed log may name the quantity in its preamble or its summary too.
        usable = known.all() or (table.is_log and known.mean() >= 0.9)
        if usable and not repeats and (found is None or known.sum() > found[1].sum()):
            found = at, known
            if known.all():
                break
    order = None
    if found is not None:
        at, known = found
        if not known.all():
            remarks.append(f"Values without a step were left out: {(~known).sum():,}.")
        rows = rows[known]
        groups = {
            name: lambda place=place, rows=rows: table.labels(place)[rows]
            for place, name in enumerate(table.names)
            if name != data.column and steps.tells_rows_apart(name)
        }
        order = steps.arrange(at[known], data.values[rows], groups, table.is_log)
        rows = rows[order.kept]
        remarks += order.remarks
    elif named := [table.names[at] for at in counters if not names.is_epoch(table.names[at])]:
        remarks.append(
            f"{quoted(named[0])} is missing or unclear in some rows, so it was not used."
        )
    return replace(
        data,
        values=data.values[rows],
        remarks=(*data.remarks, *remarks),
        steps=order.steps if order else None,
        blank=blank,
        lines=None if data.lines is None else data.lines[rows],
    )


def _lost_to_nan(table: Table, column: Column) -> np.ndarray:
    """The empty cells at the end, if no earlier gap is as long: pandas saves NaN as nothing."""
    logged = np.flatnonzero(~column.unlogged)
    lost = np.zeros_like(column.unlogged)
    if column.empty is None:
        return lost
    lost[logged[-1] :] = column.empty[logged[-1] :]
    longest = np.diff(logged, prepend=-1).max() - 1
    if lost.sum() > longest:
        # A test or a summary after training is another kind of row, with columns of its own.
        for _, other in _readable(table, table.numeric):
            if other.unlogged[logged].all():
                lost &= other.unlogged
    return lost if lost.sum() > longest else np.zeros_like(lost)
