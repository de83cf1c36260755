"""A prediction's rows."""

from typing import Any

import numpy as np
import xarray as xr

from relutail.files.results import config_of
from relutail.tables.gate import AXES


def rows(result: xr.Dataset) -> list[dict[str, Any]]:
    names = [str(name) for name in result.data_vars if not str(name).startswith("phase_")]
    grid = result[names]
    grid = grid.expand_dims([axis for axis in AXES if axis not in grid.dims]).transpose(*AXES)
    found = []
    for place in np.ndindex(grid["alpha"].shape):
        algorithm, lr, b, d = (grid[a].values.item(i) for a, i in zip(AXES, place, strict=True))
        row = {"task": config_of(result)["task"], "algorithm": algorithm, "d": d, "b": b, "lr": lr}
        row |= {name: grid[name].values.item(place) for name in names}
        found.append(row | {"method": row["method"] or None, "notes": row["notes"].splitlines()})
    return found


def document(result: xr.Dataset) -> dict[str, Any]:
    return {"rows": rows(result)}
