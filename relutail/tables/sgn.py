"""A gradient-noise result as rows: one for each probe and batch size."""

import math
from typing import Any

import xarray as xr

from relutail.files.results import config_of

_FIGURES = (
    "loss",
    "accuracy",
    "shapiro_p",
    "anderson_accept",
    "kurtosis",
    "gaussian_b",
    "flat_alpha",
    "flat_alpha_control",
    "control_shapiro_p",
    "control_anderson_accept",
)


def rows(result: xr.Dataset) -> list[dict[str, Any]]:
    grids = {
        name: result[name].broadcast_like(result.shapiro_p).transpose("step", "b").values
        for name in _FIGURES
    }
    table = []
    for i, step in enumerate(result.step.values.tolist()):
        for j, b in enumerate(result.b.values.tolist()):
            row = {"step": step, "b": b} | {name: float(grid[i, j]) for name, grid in grids.items()}
            if math.isfinite(row["gaussian_b"]):
                row["gaussian_b"] = int(row["gaussian_b"])
            row |= _treatment(result) | {"notes": str(result.notes.values[i]).splitlines()}
            table.append(row)
    return table


def document(result: xr.Dataset) -> dict[str, Any]:
    diverged_at = result.attrs.get("diverged_at")
    stable = result.stable_alpha, result.stable_shapiro_p, result.stable_anderson_accept
    return _treatment(result) | {
        "diverged_at": None if diverged_at is None else int(diverged_at),
        "config": config_of(result),
        "rows": rows(result),
        "stable": [
            {"alpha": alpha, "shapiro_p": p, "anderson_accept": share}
            for alpha, p, share in zip(*(array.values.tolist() for array in stable), strict=True)
        ],
    }


def heading(result: xr.Dataset) -> list[str]:
    """What was trained, and how it was probed, in two lines."""
    config = config_of(result)
    batch_norm = {
        "none": "no BatchNorm",
        "frozen": "BatchNorm frozen while probing",
        "training": "BatchNorm in training mode",
    }[result.attrs["batch_norm"]]
    return [
        "{model} on {dataset} ({examples:,} examples), trained at b = {b}, η = {lr:g}".format_map(
            config
        ),
        f"{config['method']} method, {batch_norm}",
    ]


def _treatment(result: xr.Dataset) -> dict[str, Any]:
    return {name: result.attrs[name] for name in ("method", "batch_norm")}
