"""Whether a model's replicas can be measured: they may have diverged, or sunk into round-off."""

import math
from typing import NamedTuple

import numpy as np

from relutail.diagnosis.divergence import GROWTH, MOST_DIVERGED, most_returned
from relutail.diagnosis.tail import TREND_SCORE
from relutail.replicas.round_off import MOST_STALLED, SHAKING, has_stalled
from relutail.replicas.sample import Sample
from relutail.tails.dependent import trend_score

_MOST_LOST_STEPS = 10_000  # whose round-off is reckoned to add up


class Health(NamedTuple):
    finite: np.ndarray  # for each replica
    diverged: int
    far_out: int  # beyond the bound, but in a stationary tail from which they will come back
    returned: int  # that were beyond it, and have come back
    stalled: bool  # whether the steps have shrunk to round-off

    @property
    def has_diverged(self) -> bool:
        return self.diverged > MOST_DIVERGED * len(self.finite)

    @property
    def has_a_tail_to_follow(self) -> bool:
        return not (self.has_diverged or self.stalled)


def health_of(sample: Sample) -> Health:
    log_gradient, log_weight, loss = sample.seen
    finite = (log_gradient[:, -1] < np.inf) & np.isfinite(sample.average).all(axis=1)
    # Weights may grow a millionfold on their way to a distant minimum, but the loss then falls.
    bound = math.log(GROWTH) + np.maximum(log_weight[:, :1], 0)
    beyond = ~(log_weight <= bound) & ~(loss < loss[:, :1])
    beyond[:, -1] |= ~finite
    diverged, far_out = int(beyond[:, -1].sum()), 0
    if diverged and most_returned(beyond) and rise(late(sample, 0.5)) < TREND_SCORE:
        diverged, far_out = int((~finite).sum()), int((beyond[:, -1] & finite).sum())
    stalled = _stalled(sample, slice(None))[finite].sum() > MOST_STALLED * len(finite)
    returned = int((beyond.any(axis=1) & ~beyond[:, -1]).sum())
    return Health(finite, diverged, far_out, returned, bool(stalled))


def is_round_off(sample: Sample, finite: np.ndarray, layers: slice, columns: slice) -> bool:
    """Whether round-off decides how the replicas' samples differ in these layers.

    Replicas that have stalled may still lie far apart, on a valley's floor, and that is real.
    """
    stalled = finite & _stalled(sample, layers)
    if stalled.sum() <= MOST_STALLED * len(finite):
        return False
    rows = sample.average[stalled, columns]
    apart = np.linalg.norm(rows - np.median(rows, axis=0), axis=1)
    resolution = np.sqrt(sample.resolution[stalled, layers].sum(axis=1))
    lost = np.clip(sample.run.steps, SHAKING, _MOST_LOST_STEPS) * resolution
    return bool(np.median(apart - lost) <= 0)


def late(sample: Sample, burn_in: float) -> np.ndarray:
    """The logarithms of the gradient's norm after this share of the run, where all are finite."""
    log_norm = sample.seen.log_gradient_norm[:, sample.records > burn_in * sample.run.steps]
    return log_norm[np.isfinite(log_norm).all(axis=1)]


def rise(log_norm: np.ndarray) -> float:
    """In standard errors."""
    return trend_score(log_norm) if min(log_norm.shape) > 1 else math.inf


def _stalled(sample: Sample, layers: slice) -> np.ndarray:
    steps = sample.records[-1] - sample.records[-2]
    moved, resolution = (part[:, layers].sum(axis=1) for part in (sample.moved, sample.resolution))
    return has_stalled(moved, resolution, steps)
