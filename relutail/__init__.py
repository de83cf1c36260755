"""A JAX simulator and measuring kit for heavy tails in SGD."""

from importlib import import_module
from typing import Any

from relutail.checks import InputError

# Loaded on first use: `relutail --help` and the estimators must not pay for JAX.
_HOMES = {
    "simulate": "relutail.grid",
    "sweep": "relutail.grid",
    "sweep_dim": "relutail.grid",
    "sweep_batch": "relutail.grid",
    "estimate": "relutail.tails",
    "predict": "relutail.forecast",
    "plot": "relutail.plots",
    "load": "relutail.files.results",
}

__all__ = [
    "InputError",
    "estimate",
    "load",
    "plot",
    "predict",
    "sgn",
    "simulate",
    "sweep",
    "sweep_batch",
    "sweep_dim",
]


def __getattr__(name: str) -> Any:
    if name == "sgn":
        return import_module("relutail.sgn")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'relutail' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
