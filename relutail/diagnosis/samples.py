"""A cell's raw sample, as plain float64."""

import numpy as np
import xarray as xr

from relutail.gate.replicas import Replicas
from relutail.gate.tasks import TASKS

_LOG_RANGE = 680.0  # of float64, with room for a vector's smaller coordinates


def raw_sample(replicas: Replicas) -> xr.Dataset:
    """`average` and `last`, both divided by exp(`log_scale`); `start`, and any `teacher`."""
    raw = replicas.raw
    scales = np.stack([replicas.average_scale, raw["last_scale"]])
    low, high = scales.min(), scales.max()
    fits = low > -_LOG_RANGE and high < _LOG_RANGE
    log_scale = 0.0 if fits else max((low + high) / 2, high - _LOG_RANGE)
    factors = np.exp(scales - log_scale)[:, :, None]
    arrays = {
        "average": replicas.average * factors[0],
        "last": raw["last"] * factors[1],
        "start": raw["start"],
    }
    if TASKS[replicas.cell.task].has_teacher:
        arrays["teacher"] = raw["teacher"]
    sample = xr.Dataset({name: (("replica", "coordinate"), rows) for name, rows in arrays.items()})
    return sample.assign(log_scale=float(log_scale))
