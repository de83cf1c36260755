"""Is the noise in SGD's gradients Gaussian? The tests of Panigrahi et al. (2019).

`probe` tests any JAX or PyTorch model as it stands, and `from_gradients` an array of per-example
gradients. `study` trains and tests one of the paper's networks, and needs the `sgn` extra.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["Probe", "from_gradients", "probe", "study"]

if TYPE_CHECKING:
    from relutail.sgn.record import Probe
    from relutail.sgn.studies import study
    from relutail.sgn.user_model import from_gradients, probe
else:
    # Loaded on first use, so that the command can read its options without JAX.
    _HOMES = {
        "Probe": "record",
        "from_gradients": "user_model",
        "probe": "user_model",
        "study": "studies",
    }

    def __getattr__(name: str) -> object:
        if name in _HOMES:
            return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
