"""A check on the particles: a high moment may be set by batches too rare for them to draw.

Those hold one sharp example several times. Along that example's own direction SGD is taken to be
a scalar recursion, in which the number of its copies is binomial and the others are their mean.
"""

import math

import numpy as np
import scipy

from relutail.curvature.second_moment import SecondMoment

_SHARPEST, _MOST_COPIES, _HIGHEST = 8, 12, 12.0


class RareBatches:
    def __init__(self, moment: SecondMoment, b: int) -> None:
        inside, count, beta = (
            moment.projected.inside,
            moment.projected.examples,
            moment.setting.momentum,
        )
        sharpest = inside[np.argsort(np.einsum("nab,nab->n", inside, inside))[-_SHARPEST:]]
        values, vectors = np.linalg.eigh(np.float64(moment.modes.T @ sharpest @ moment.modes))
        own, mean = values[:, -1:], vectors[:, :, -1] ** 2 @ moment.curvatures[:, None]
        copies = np.arange(min(b, _MOST_COPIES) + 1)
        self._log_chances = scipy.stats.binom.logpmf(copies, b, 1 / count)
        # With momentum a kick goes on for 1 / (1 − β) steps, if no other comes in that time.
        self._curvatures = (mean + own * (copies / b - 1 / count)) / (1 - beta)
        self._applies = 1 < b < count * (1 - beta) / 4

    def index(self, lr: float) -> float:
        """Infinite if it is above any that particles resolve, or if a single copy decides it."""
        found = [math.inf]
        for factors in abs(1 - lr * self._curvatures) if self._applies else ():

            def log_moment(s: float, factors: np.ndarray = factors) -> float:
                return scipy.special.logsumexp(self._log_chances + s * np.log(factors + 1e-300))

            if factors[:2].max() < 1 and log_moment(2) < 0 < log_moment(_HIGHEST):
                found.append(scipy.optimize.brentq(log_moment, 2, _HIGHEST))
        return min(found)
