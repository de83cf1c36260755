"""A JAX simulator and measuring kit for heavy tails in SGD."""

from importlib import import_module
from typing import TYPE_CHECKING

from relutail.checks import InputError
from relutail.version import __version__ as __version__

__all__ = [
    "InputError",
    "estimate",
    "load",
    "model",
    "plot",
    "predict",
    "sgn",
    "simulate",
    "sweep",
    "sweep_batch",
    "sweep_dim",
    "table",
]

if TYPE_CHECKING:
    from relutail import model, sgn
    from relutail.api.estimate import estimate
    from relutail.api.gate import simulate, sweep, sweep_batch, sweep_dim
    from relutail.api.predict import predict
    from relutail.results.views import load, plot, table
else:
    # Loaded on first use: `relutail --help` and the estimators must not pay for JAX.
    _HOMES = (
        dict.fromkeys(["simulate", "sweep", "sweep_batch", "sweep_dim"], "api.gate")
        | dict.fromkeys(["load", "plot", "table"], "results.views")
        | {"estimate": "api.estimate", "predict": "api.predict"}
    )

    def __getattr__(name: str) -> object:
        if name in ("model", "sgn"):
            return import_module(f"relutail.{name}")
        if name in _HOMES:
            return getattr(import_module(f"relutail.{_HOMES[name]}"), name)
        raise AttributeError(f"module 'relutail' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
