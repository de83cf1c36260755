"""Cells as a list along one dimension, `cell`, and as a grid with a dimension for each axis.

Users get grids. But cells at distinct values of three axes would fill a cube, nearly all of it
blank, so such a grid is saved as a list and its arrays are made only when they are read.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from xarray.core import indexing

from relutail.checks import InputError
from relutail.results.format import config_of

_MOST_PLACES_FOR_A_CELL, _SMALL_GRID = 8, 1000


def is_sparse(places: int, cells: int) -> bool:
    return places > max(_SMALL_GRID, _MOST_PLACES_FOR_A_CELL * cells)


def as_grid(
    cells: xr.Dataset, axes: Mapping[str, np.ndarray], blanks: Mapping[str, Any]
) -> xr.Dataset:
    """The grid with these values on its `axes`, holding `blanks` (or NaN) where it has no cell."""
    places = [pd.Index(values).get_indexer(cells[name].values) for name, values in axes.items()]
    shape = tuple(map(len, axes.values()))
    sparse, variables = is_sparse(math.prod(shape), cells.sizes["cell"]), {}
    for name in cells.data_vars:
        variable = cells.variables[name]
        array = _Scattered(variable.values, places, shape, blanks.get(str(name), np.nan))
        data = indexing.LazilyIndexedArray(array) if sparse else array.whole()
        variables[name] = xr.Variable((*axes, *variable.dims[1:]), data, variable.attrs)
    return xr.Dataset(variables, {**axes, **cells.drop_dims("cell").coords}, cells.attrs)


def as_columns(
    result: xr.Dataset, axes: Sequence[str], present: xr.DataArray
) -> dict[str, np.ndarray]:
    """Each variable and coordinate, with a first axis over the cells that are `present`.

    `result` may be a list, a grid, or any selection from one.
    """
    dims = ["cell"] if "cell" in result.dims else [axis for axis in axes if axis in result.dims]
    places = np.argwhere(present.transpose(*dims).values == 1)
    if not len(places) and "step" not in axes:  # a study may have diverged before its first probe
        raise InputError("This selection is empty.")
    sparse = is_sparse(present.size, len(places))
    columns = {}
    for name, variable in result.variables.items():
        own = {dim: places[:, i] for i, dim in enumerate(dims) if dim in variable.dims}
        if sparse and len(own) > 1:
            each = (dict(zip(own, place, strict=True)) for place in zip(*own.values(), strict=True))
            column = np.stack([variable.isel(place).values for place in each])
        else:
            column = np.asarray(variable.transpose(*own, ...).values[tuple(own.values())])
        columns[str(name)] = (
            column if own else np.broadcast_to(column, (len(places), *column.shape))
        )
    return columns


def check_axes(result: xr.Dataset, axes: Sequence[str]) -> None:
    """Refuse a result whose cells can no longer be told apart."""
    config = config_of(result)
    for axis in axes:
        if axis not in result.variables and (axis in result.dims or np.size(config[axis]) > 1):
            raise InputError(
                f"This result does not say which {axis} each cell has. Label a dimension of your "
                f"own with assign_coords({axis}=[...]); select without drop=True; and for a mean, "
                "use relutail.table on the whole result."
            )


def shared_options(result: xr.Dataset, axes: Sequence[str]) -> dict[str, Any]:
    """The options that have one value. None are known if the result was put together from several
    runs, since xarray keeps only the first one's configuration."""
    config = {name: np.atleast_1d(value).tolist() for name, value in config_of(result).items()}
    for axis in axes:
        values = np.unique(result[axis].values).tolist() if axis in result.variables else []
        foreign = any(v not in config.get(axis, []) and v == v and v != "none" for v in values)
        if foreign or (axis in result.indexes and not result.indexes[axis].is_unique):
            return {}
    return {name: values[0] for name, values in config.items() if len(values) == 1}


class _Scattered(xr.backends.BackendArray):
    """An array that is `blank` but for `values`, at `places` on its first axes."""

    def __init__(
        self, values: np.ndarray, places: list[np.ndarray], shape: tuple, blank: Any
    ) -> None:
        self._values = values.astype(object) if values.dtype.kind == "U" else values
        self._places, self._blank = places, blank
        self.shape, self.dtype = (*shape, *values.shape[1:]), self._values.dtype

    def whole(self) -> np.ndarray:
        array = np.full(self.shape, self._blank, self.dtype)
        array[tuple(self._places)] = self._values
        return array

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        if not isinstance(key, indexing.VectorizedIndexer):
            return self._part(key.tuple)
        outer = indexing.IndexingSupport.OUTER
        return indexing.explicit_indexing_adapter(key, self.shape, outer, self._part)

    def _part(self, key: tuple) -> np.ndarray:
        """`key` has a number, a slice or a list for each axis."""
        wanted = [np.arange(size)[k] for size, k in zip(self.shape, key, strict=True)]
        spans, order = zip(*(np.unique(w, return_inverse=True) for w in wanted), strict=True)
        axes = list(zip(self._places, spans, strict=False))
        inside = np.all([np.isin(place, span) for place, span in axes], axis=0)
        part = np.full([len(span) for span in spans], self._blank, self.dtype)
        values = self._values[np.ix_(inside, *spans[len(axes) :])]
        part[tuple(np.searchsorted(span, place[inside]) for place, span in axes)] = values
        if not all(np.array_equal(span, w.ravel()) for span, w in zip(spans, wanted, strict=True)):
            part = part[np.ix_(*(o.ravel() for o in order))]
        return part.reshape([len(w) for w in wanted if w.ndim])
