"""The kinds of result. To add one, define its `Kind` in a module and name it here."""

import xarray as xr

from relutail.results import estimate, gate, model_predict, model_simulate, predict, probe, sgn
from relutail.results.kind import Kind

KINDS = {
    "gate": gate.KIND,
    "estimate": estimate.KIND,
    "predict": predict.KIND,
    "probe": probe.KIND,
    "sgn": sgn.KIND,
    "model-predict": model_predict.KIND,
    "model-simulate": model_simulate.KIND,
}


def kind_of(result: xr.Dataset) -> Kind | None:
    return KINDS.get(str(result.attrs.get("kind")))
