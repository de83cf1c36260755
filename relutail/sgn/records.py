"""The layout of a study's result: probes by step and batch size, and the sanity check."""

import numpy as np
import xarray as xr
from scipy import stats

from relutail.sgn.normality import Normality, normality
from relutail.sgn.protocol import BY_BATCH_SIZE, Probe, Protocol, Streams

_BY_STEP = "kurtosis", "gaussian_b", "control_shapiro_p", "control_anderson_accept"
_STABLE_INDICES = 0.2, 0.4, 0.6, 0.8, 1.0, 1.2, 1.4, 1.6, 1.7, 1.8, 1.85, 1.9, 1.95, 1.98, 2.0
_STABLE_SAMPLES = 200


def empty(protocol: Protocol, draws: Streams) -> xr.Dataset:
    """A result with no probes yet."""
    rng = draws.stream("stable")
    stable = np.array([_test_stable(alpha, protocol, rng) for alpha in _STABLE_INDICES])
    return xr.Dataset(
        {name: ("step", np.empty(0)) for name in ("loss", "accuracy", *_BY_STEP)}
        | {name: (("step", "b"), np.empty((0, len(protocol.sizes)))) for name in BY_BATCH_SIZE}
        | {
            "notes": ("step", np.empty(0, str)),
            "stable_shapiro_p": ("stable_alpha", stable[:, 0]),
            "stable_anderson_accept": ("stable_alpha", stable[:, 1]),
        },
        {
            "step": np.empty(0, int),
            "b": list(protocol.sizes),
            "stable_alpha": list(_STABLE_INDICES),
        },
    )


def extended(
    result: xr.Dataset, step: int, loss: float, accuracy: float, found: Probe
) -> xr.Dataset:
    """`result` with one more probe."""
    values = {"loss": loss, "accuracy": accuracy, "notes": "\n".join(found.notes)}
    values |= {name: getattr(found, name) for name in (*_BY_STEP, *BY_BATCH_SIZE)}
    grown = {
        name: (result[name].dims, np.concatenate([result[name].values, [value]]))
        for name, value in (values | {"step": step}).items()
    }
    return result.drop_dims("step").assign(grown)


def _test_stable(alpha: float, protocol: Protocol, rng: np.random.Generator) -> Normality:
    """The paper's sanity check: both tests on samples from a symmetric α-stable law."""
    shape = protocol.minibatches, min(protocol.directions, _STABLE_SAMPLES)
    return normality(stats.levy_stable.rvs(alpha, 0, size=shape, random_state=rng))
