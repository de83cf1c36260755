"""Results as figures. Each kind of result has a module of its name."""

from importlib import import_module
from typing import Any

from matplotlib.figure import Figure

from relutail.checks import InputError
from relutail.files.results import KINDS


def plot(result: Any) -> Figure:
    """The figure of anything that `simulate`, `sweep`, `estimate`, `predict` or `load` returned.

    It displays in Jupyter; elsewhere, call its `savefig`.
    """
    dataset = result.to_dataset() if hasattr(type(result), "to_dataset") else result
    kind = getattr(dataset, "attrs", {}).get("kind")
    if kind not in KINDS:
        raise InputError(f"plot needs a relutail result, not a {type(result).__name__}.")
    return import_module(f"{__name__}.{kind}").draw(dataset)
