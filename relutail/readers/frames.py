"""pandas' DataFrames and Series."""

from dataclasses import replace

import numpy as np
import pandas as pd

from relutail.checks import InputError
from relutail.readers import limits, names, steps
from relutail.readers.data import Data, Request
from relutail.readers.names import quoted
from relutail.readers.table import ROW_NUMBERS, Column, Table, select

_NUMBERS = {"integer", "floating", "mixed-integer-float", "decimal"}


def read(x: pd.DataFrame | pd.Series, request: Request, keep_rows: bool) -> Data:
    """With `keep_rows`, no row is moved or left out: the caller holds a count for each."""
    limits.check_count(len(x))
    is_series = isinstance(x, pd.Series)
    columns = [x] if is_series else [x.iloc[:, place] for place in range(x.shape[1])]
    columns = list(map(_unboxed, columns))
    keys = [_name(column.name, place) for place, column in enumerate(columns)]
    width = len(columns)
    for level, name in enumerate(x.index.names):
        if isinstance(name, str) and (
            names.step_places([name]) or (x.index.nlevels > 1 and steps.tells_rows_apart(name))
        ):
            keys.append(name)
            columns.append(pd.Series(x.index.get_level_values(level)))
    is_numeric = list(map(_is_numeric, columns))
    numeric = [place for place in range(len(columns)) if is_numeric[place]]
    counters = [place for place in names.step_places(keys) if place in numeric]
    if is_series and request.column is None and not any(place >= width for place in counters):
        return Data(columns[0] if x.dtype == object else x, None if x.name is None else keys[0])

    if request.column is None and request.counts is None and not is_series:
        data_only = len(names.candidates(keys, range(width))) == width and not any(
            map(ROW_NUMBERS.fullmatch, keys)
        )
        no_text = all(is_numeric[place] or _is_flags(columns[place]) for place in range(width))
        if data_only and no_text and not counters:
            return Data(x, keys[0] if width == 1 else None)  # its rows are vectors
        offered = [
            at for at in names.candidates(keys, numeric) if not ROW_NUMBERS.fullmatch(keys[at])
        ]
        request = replace(request, vectors=no_text and not counters and len(offered) > 1)
    elif request.column is None and is_series:
        request = replace(request, column=keys[0])

    def column(place: int) -> Column:
        if not is_numeric[place] and not _is_flags(columns[place]):
            raise InputError(
                f"{quoted(keys[place])} does not hold real numbers. Choose another column, "
                "or convert it with pandas.to_numeric."
            )
        empty = columns[place].isna().to_numpy()
        values = np.full(len(empty), np.nan)
        values[~empty] = columns[place].to_numpy()[~empty]
        return Column(values, empty, empty=empty)

    def labels(place: int) -> np.ndarray:
        return columns[place].astype(object).where(columns[place].notna(), "").to_numpy()

    offered = [place for place in numeric if place < width or place in counters]
    data = select(Table(keys, offered, column, labels), request, keep_rows)
    return replace(data, column=None) if is_series and x.name is None else data


def _name(label: object, place: int) -> str:
    if isinstance(label, tuple):
        return ".".join(str(part) for part in label if part != "")
    return str(place + 1 if label is None else label)


def _unboxed(column: pd.Series) -> pd.Series:
    """A loop that records `loss`, and not `loss.item()`, leaves a scalar tensor in each cell."""
    if column.dtype != object or not pd.api.types.infer_dtype(column).startswith("mixed"):
        return column
    cells = [cell.item() if getattr(cell, "shape", None) == () else cell for cell in column]
    return pd.Series(cells, name=column.name, dtype=object)


def _is_numeric(column: pd.Series) -> bool:
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.cat.categories
    return (
        pd.api.types.infer_dtype(column.dropna() if column.dtype == object else column) in _NUMBERS
    )


def _is_flags(column: pd.Series) -> bool:
    """Whether `column` holds truth values, or nothing: no measurement, but no text either."""
    return pd.api.types.infer_dtype(column) in ("boolean", "empty")
