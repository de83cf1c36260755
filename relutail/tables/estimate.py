"""A saved estimate as a JSON document and as a table with one row for each method."""

import math
from typing import Any

import xarray as xr

_NUMBERS = ("alpha", "alpha_low", "alpha_high", "k", "threshold")


def document(result: xr.Dataset) -> dict[str, Any]:
    def scalars(*names: str) -> dict[str, Any]:
        return {name: result[name].item() for name in names}

    return (
        scalars("n", "method")
        | _numbers(result, "")
        | scalars("verdict", "reason", "tail", "dropped")
        | {"notes": result["notes"].item().splitlines(), "estimates": _estimates(result)}
    )


def rows(result: xr.Dataset) -> list[dict[str, Any]]:
    shared = {name: result[name].item() for name in ("n", "dropped", "verdict", "reason")}
    return [{"method": name} | fit | shared for name, fit in _estimates(result).items()]


def _estimates(result: xr.Dataset) -> dict[str, dict[str, Any]]:
    parts = {str(name): result.sel(estimator=name) for name in result["estimator"].values}
    return {
        name: _numbers(part, "estimator_") | {"note": part["estimator_note"].item() or None}
        for name, part in parts.items()
    }


def _numbers(result: xr.Dataset, prefix: str) -> dict[str, Any]:
    values = {name: result[prefix + name].item() for name in _NUMBERS}
    return {
        name: None if math.isnan(value) else int(value) if name == "k" else value
        for name, value in values.items()
    }
