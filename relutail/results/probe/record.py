"""Probes as a Dataset, with a row for each probe, layer and batch size."""

import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xarray as xr

from relutail.checks import InputError
from relutail.results.kind import Row
from relutail.tails import plotted

WHOLE = "(all)"
NORM_FIELDS = "norm_alpha", "norm_alpha_low", "norm_alpha_high"
SCALE_FIELDS = tuple(f"population_noise_scale{end}" for end in ("", "_low", "_high"))
_BY_SIZE = "b", "shapiro_p", "anderson_accept", "flat_alpha", "flat_alpha_control"
_SHARED = "kurtosis", "gaussian_b", "noise_scale", "noise_share"
_LAST = "control_shapiro_p", "control_anderson_accept", "method"
_OF_EXAMPLES = "norm_verdict", *NORM_FIELDS, "examples", "noisiest_count", "noisiest"
FIELDS = "layer", *_BY_SIZE, *_SHARED, *SCALE_FIELDS, *_OF_EXAMPLES, *_LAST, "notes"
_NAMED_EXAMPLES = 5


def result_of(probes: Any) -> xr.Dataset:
    """Of a Probe; of a list, whose rows gain a `probe`; or of a dict, whose keys are a `step`."""
    if isinstance(probes, Mapping):
        if not all(isinstance(step, numbers.Real) for step in probes):
            raise InputError(
                "The keys of a dict of probes must be their training steps. To see a probe's "
                "layers, give the probe itself."
            )
        found = [{"step": step} | row for step in sorted(probes) for row in _rows(probes[step])]
    elif isinstance(probes, list | tuple):
        found = [{"probe": i} | row for i, probe in enumerate(probes) for row in _rows(probe)]
    else:
        found = list(_rows(probes))
    variables: dict[str, Any] = {name: ("row", [row[name] for row in found]) for name in found[0]}
    if tail := getattr(probes, "norm_tail", None):
        variables |= plotted.survival(tail._workings.sample)
    return xr.Dataset(variables, attrs={"kind": "probe"})


def of_norms(tail: Any) -> Row:
    """The verdict on the norms of the noise, with an index only if that is a power law."""
    power = tail is not None and tail.verdict == "power-law"
    found = {
        name: getattr(tail, name.removeprefix("norm_")) if power else None for name in NORM_FIELDS
    }
    return {"norm_verdict": "" if tail is None else tail.verdict} | {
        name: math.nan if value is None else value for name, value in found.items()
    }


def along(result: xr.Dataset) -> str | None:
    """The field that tells several probes apart."""
    return next((name for name in ("step", "probe") if name in result), None)


def rows(result: xr.Dataset) -> list[Row]:
    names = [name for name in (along(result), *FIELDS) if name]
    columns = (result[name].values.tolist() for name in names)
    found = (dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True))
    return [row | {"notes": row["notes"].splitlines()} for row in found]


def _rows(whole: Any) -> Iterator[Row]:
    for layer, probe in ((WHOLE, whole), *whole.layers.items()):
        named = zip(probe.noisiest[:_NAMED_EXAMPLES], probe.noisiest_shares, strict=False)
        shared = {name: getattr(probe, name) for name in (*_SHARED, *_LAST)} | {
            "examples": probe.norm_tail.n if probe.norm_tail else math.nan,
            "noisiest_count": len(probe.noisiest) or math.nan,
            "noisiest": ", ".join(f"{example} ({100 * share:.2g}%)" for example, share in named),
            "notes": "\n".join(probe.notes),
            "layer": layer,
        }
        scales = ((name, getattr(probe, name)) for name in SCALE_FIELDS)
        shared |= {name: math.nan if value is None else value for name, value in scales}
        shared |= of_norms(probe.norm_tail)
        for values in zip(*(np.atleast_1d(getattr(probe, name)) for name in _BY_SIZE), strict=True):
            yield shared | dict(zip(_BY_SIZE, values, strict=True))
