"""A JAX simulator and measuring kit for heavy tails in SGD."""

from importlib import import_module
from typing import Any

from relutail.checks import InputError

# Loaded on first use: `relutail --help` and the estimators must not pay for JAX.
_HOMES = {
    "simulate": "relutail.grid",
    "sweep": "relutail.grid",
    "estimate": "relutail.tails",
    "predict": "relutail.theory",
    "plot": "relutail.plots",
    "load": "relutail.files.results",
}

__all__ = ["InputError", "estimate", "load", "plot", "predict", "sgn", "simulate", "sweep"]


def __getattr__(name: str) -> Any:
    if name == "sgn":
        return import_module("relutail.sgn")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'relutail' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
