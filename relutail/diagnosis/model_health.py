"""Whether a model's replicas can be measured: they may have diverged, or sunk into round-off."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from relutail.diagnosis.divergence import GROWTH, MOST_DIVERGED, grows, most_returned
from relutail.diagnosis.tail import TREND_SCORE
from relutail.replicas.directions import Directions
from relutail.replicas.round_off import MOST_STALLED, SHAKING, has_stalled
from relutail.replicas.sample import Sample
from relutail.tails.dependent import trend_score

_MOST_LOST_STEPS = 10_000  # whose round-off is reckoned to add up
# In the second half of a run. A walk's spread, a steady drift and a steady acceleration only
# multiply a norm there by √2, 2 and 4.
_RUNAWAY_GROWTH = 10.0
_MOST_GONE = 0.1  # of a replica's weights, and of the replicas


class Health(NamedTuple):
    finite: np.ndarray  # for each replica
    diverged: int
    far_out: int  # beyond the bound, but in a stationary tail from which they will come back
    returned: int  # that were beyond it, and have come back
    stalled: bool  # whether the steps have shrunk to round-off
    runs_away: bool  # whether the weights grow exponentially, however far they have got
    dead: int  # replicas in which whole arrays have no gradient, if they are many

    @property
    def has_diverged(self) -> bool:
        return self.runs_away or self.diverged > MOST_DIVERGED * len(self.finite)

    @property
    def has_a_tail_to_follow(self) -> bool:
        return not (self.has_diverged or self.stalled)


def health_of(sample: Sample, loss_fell: Callable[[np.ndarray], np.ndarray]) -> Health:
    """`loss_fell` tells it of some replicas, on all the examples."""
    log_gradient, log_weight, _, gone = sample.seen
    finite = (log_gradient[:, -1] < np.inf) & np.isfinite(sample.average).all(axis=1)
    growth = log_weight - np.maximum(log_weight[:, :1], 0)
    beyond, runs_away = ~(growth <= math.log(GROWTH)), _runs_away(sample, finite)
    # Weights may grow a millionfold on their way to a distant minimum. But the loss then falls,
    # and they slow down.
    if runs_away and not beyond[:, -1].any():
        grown = np.flatnonzero(finite & (growth[:, -1] > 0))
        runs_away = len(grown) > 0 and np.mean(~loss_fell(grown)) > 0.5
    elif not runs_away and len(far := np.flatnonzero(finite & beyond[:, -1])):
        beyond[far[loss_fell(far)]] = False
    beyond[:, -1] |= ~finite
    diverged, far_out = int(beyond[:, -1].sum()), 0
    if diverged and most_returned(beyond) and rise(late(sample, 0.5)) < TREND_SCORE:
        diverged, far_out = int((~finite).sum()), int((beyond[:, -1] & finite).sum())
    stalled = _stalled(sample, slice(None))[finite].sum() > MOST_STALLED * len(finite)
    returned = int((beyond.any(axis=1) & ~beyond[:, -1]).sum())
    dead = int(np.count_nonzero(gone[finite, -1] > _MOST_GONE))
    dead *= dead > _MOST_GONE * len(finite)
    return Health(finite, diverged, far_out, returned, bool(stalled), bool(runs_away), dead)


def with_slow_divergence(health: Health, directions: Directions) -> Health:
    """A direction that batches seldom move may diverge too slowly for the run to show it."""
    if health.has_a_tail_to_follow and directions.diverges(GROWTH):
        return health._replace(runs_away=True)
    return health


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


def _runs_away(sample: Sample, finite: np.ndarray) -> bool:
    """Whether the weights keep growing, and faster than any power that a stable run shows.

    The gradient may show the pace sooner, since the weights' norm includes the solution's.
    """
    log_gradient, log_weight = (one[finite] for one in sample.seen[:2])
    middle = len(sample.records) // 2
    with np.errstate(invalid="ignore"):  # a norm may be 0
        rises = np.array([one[:, -1] - one[:, middle] for one in (log_gradient, log_weight)])
    rises = rises[:, np.isfinite(rises).all(axis=0)]
    fast = rises.size > 0 and rises.mean(axis=1).max() > math.log(_RUNAWAY_GROWTH)
    if fast and not np.ptp(log_weight, axis=0).any():  # with no noise, nothing has an error
        _, earlier, later = np.array_split(log_weight[0], 3)
        return len(later) > 0 and later.min() > earlier.min() and later.max() > earlier.max()
    return fast and grows(log_weight[:, 1:])


def _stalled(sample: Sample, layers: slice) -> np.ndarray:
    steps = sample.records[-1] - sample.records[-2]
    moved, resolution = (part[:, layers].sum(axis=1) for part in (sample.moved, sample.resolution))
    return has_stalled(moved, resolution, steps)
