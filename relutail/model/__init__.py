"""The tail index of SGD on the user's own model.

`predict` finds it from the model's curvature, in JAX or PyTorch. `simulate` measures it on
replicas of a JAX model.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["predict", "simulate"]

if TYPE_CHECKING:
    from relutail.model.prediction import predict
    from relutail.model.simulation import simulate
else:
    _HOMES = {"predict": "prediction", "simulate": "simulation"}

    def __getattr__(name: str) -> object:
        if name in _HOMES:
            return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
