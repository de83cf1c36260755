"""An estimate as a Dataset, and that as JSON and rows."""

import hashlib
import math
from dataclasses import fields
from typing import Any

import numpy as np
import xarray as xr

from relutail.results.format import stamp
from relutail.results.kind import Row
from relutail.tails import Estimate, plotted
from relutail.tails.spikes import Along, Spike

_FACTS = ("n", "dropped", "method", "tail", "verdict", "reason", "series", "effective_n", "warm_up")
_NUMBERS = ("alpha", "alpha_low", "alpha_high", "k", "threshold")
_OF_SERIES = ("diverged_at", "spike_every", "spike_every_low", "spike_every_high")
_BY_METHOD = ("estimator_note", *(f"estimator_{name}" for name in _NUMBERS))
_OF_SPIKE = tuple(field.name for field in fields(Spike))
_IN_EVERY_ROW = ("n", "dropped", "verdict", "reason", "series", "effective_n")
FIELDS = (*_FACTS, "notes", *_NUMBERS, "estimator", *_BY_METHOD)
DIMENSIONS = (
    "estimator",
    "survival_point",
    "hill_point",
    "fit_point",
    "log_point",
    "spike",
    "part",
)


def result_of(found: Estimate) -> xr.Dataset:
    fits, behind = found.estimates, found._workings
    variables: dict[str, Any] = {name: getattr(found, name) for name in _FACTS}
    variables |= {name: np.float64(getattr(found, name)) for name in (*_NUMBERS, *_OF_SERIES)}
    variables["notes"] = "\n".join(found.notes)
    for name in _NUMBERS:
        by_method = [getattr(fit, name) for fit in fits.values()]
        variables[f"estimator_{name}"] = ("estimator", np.array(by_method, dtype=np.float64))
    variables["estimator_note"] = ("estimator", [fit.note or "" for fit in fits.values()])
    variables |= plotted.survival(behind.sample) | plotted.hill_plot(behind.sample)
    variables |= plotted.fitted(behind.sample, found.method, fits[found.method], behind.average)
    variables["measured"] = plotted.measured(behind.series)
    if behind.series:
        variables |= plotted.course(behind.series, behind.intake.log)
        variables["column"] = behind.intake.log.name or ""
        for name in _OF_SPIKE:
            values = [getattr(spike, name) for spike in found.spikes]
            variables[f"spike_{name}"] = ("spike", np.array(values, dtype=np.float64))
        for name in Along._fields:
            variables[f"along_{name}"] = ("part", getattr(behind.along, name, np.array([])))
    return stamp(
        xr.Dataset(variables, {"estimator": list(fits)}), "estimate", _config(found), "cpu"
    )


def _config(found: Estimate) -> Row:
    """Options that came after the first release are named only if used, so folders keep names."""
    intake = found._workings.intake
    rows = intake.log.rows[intake.log.finite]
    config: Row = {"method": found.method, "k": found._workings.k, "tail": found.tail}
    config |= {"data_sha256": _sha256(rows), "shape": list(rows.shape), "dropped": found.dropped}
    if (counts := intake.sample.row_counts) is not None:
        config["counts_sha256"] = _sha256(counts)
    return config | intake.options


def _sha256(array: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()


def upgrade(stored: xr.Dataset) -> xr.Dataset:
    """Before there were series, all values were taken for independent."""
    if "series" in stored.variables or "n" not in stored.variables:
        return stored
    added = {"series": False, "effective_n": stored["n"], "warm_up": 0, "measured": "x"}
    return stored.assign(added | dict.fromkeys(_OF_SERIES, np.nan))


def document(result: xr.Dataset) -> Row:
    facts = {name: result[name].item() for name in _FACTS}
    of_series = {name: result[name].item() if name in result else math.nan for name in _OF_SERIES}
    spikes = (np.atleast_1d(result.get(f"spike_{name}", [])).tolist() for name in _OF_SPIKE)
    return (
        {name: facts.pop(name) for name in ("n", "method")}
        | _numbers([result[name].item() for name in _NUMBERS])
        | {name: facts.pop(name) for name in ("verdict", "reason", "tail", "dropped")}
        | facts
        | {name: None if math.isnan(value) else value for name, value in of_series.items()}
        | {"spikes": [dict(zip(_OF_SPIKE, row, strict=True)) for row in zip(*spikes, strict=True)]}
        | {"notes": result["notes"].item().splitlines(), "estimates": _estimates(result)}
    )


def rows(result: xr.Dataset) -> list[Row]:
    shared = {name: result[name].item() for name in _IN_EVERY_ROW}
    return [{"method": name} | fit | shared for name, fit in _estimates(result).items()]


def _estimates(result: xr.Dataset) -> dict[str, Row]:
    columns = (np.atleast_1d(result[name]).tolist() for name in ("estimator", *_BY_METHOD))
    return {
        method: _numbers(values) | {"note": note or None}
        for method, note, *values in zip(*columns, strict=True)
    }


def _numbers(values: list[float]) -> Row:
    return {
        name: None if math.isnan(value) else int(value) if name == "k" else value
        for name, value in zip(_NUMBERS, values, strict=True)
    }
