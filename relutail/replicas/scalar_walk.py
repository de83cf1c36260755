"""SGD along one direction, as if no other moved: each step multiplies the error by 1 − κ − Σ vᵢ.

The sum runs over a batch, and vᵢ is example i's curvature along the direction, times η / b. κ is
what the optimiser's weight decay takes. The index is the positive root of E |1 − κ − Σ vᵢ|^α = 1
(Kesten 1973). That is exact for a feature which shares its examples with no other. Otherwise the
whole error has a tail at least as heavy: at an even α, the mean of A ⊗ … ⊗ A is symmetric, and
this moment is its Rayleigh quotient at u ⊗ … ⊗ u.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

LARGEST_INDEX, _LEAST_INDEX = 100.0, 1e-3
# Sums are merged in bins of this width in asinh(sum / _LINEAR). Each bin keeps its own mean, which
# only narrows the law, and so errs towards a lighter tail.
_BIN, _LINEAR = 0.03, 0.2
_LARGEST_SUM = 1e6


class _Law(NamedTuple):
    values: np.ndarray
    chances: np.ndarray


class ScalarWalk:
    def __init__(self, terms: np.ndarray, b: int, decay: float = 0.0) -> None:
        """`terms` has every example's v."""
        self._terms, self._kept = np.clip(terms, -_LARGEST_SUM, _LARGEST_SUM), 1 - decay
        one = _merged(self._terms, np.full(len(terms), 1 / len(terms)))
        self._others = _sum_of(one, b - 1)
        batch = _added(self._others, one)
        self._logs, self._chances = self._log_factor(batch.values), batch.chances
        self.lyapunov = float(self._chances @ self._logs)
        self.index = self._index()

    def steps_to_move(self) -> float:
        """How long the walk takes to change its probability by about a factor of e, whether by its
        drift or by diffusion. Where the tail is heavier than 1/x, to change its size by as much."""
        moves = np.clip(self.index, 1, LARGEST_INDEX) * self._logs
        rate = max(abs(self._chances @ moves), self._chances @ np.minimum(moves**2, 1) / 2)
        return 1 / max(float(rate), 1e-300)

    def chance_of_leaps(self) -> float:
        """Of the batches that raise the error most, and make a tenth of its way to the tail."""
        order = np.argsort(-self._logs)
        logs, chances = self._logs[order], self._chances[order]
        ways = np.cumsum(
            special.softmax(max(self.index, 1) * logs + np.log(chances)) * logs.clip(0)
        )
        return float(np.cumsum(chances)[np.searchsorted(ways, 0.1 * ways[-1])])

    def tilt(self) -> np.ndarray:
        """Each example's chance to be in a batch that raises the error, on the way to the tail.

        Those batches have the law |factor|^α dP, and of all laws of independent examples this one
        is the nearest to it in relative entropy.
        """
        values, where = np.unique(_bin_of(self._terms), return_inverse=True)
        means = np.bincount(where, self._terms, len(values)) / np.bincount(where)
        logs = self._log_factor(means[:, None] + self._others.values)
        gains = np.where(logs > 0, max(self.index, 1) * logs, -np.inf)
        return special.softmax(special.logsumexp(gains, axis=1, b=self._others.chances)[where])

    def _log_factor(self, sums: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(abs(self._kept - sums), 1e-30))

    def _index(self) -> float:
        """0 if the walk diverges, and infinite if it has no power tail to speak of."""

        def log_moment(order: float) -> float:
            return float(special.logsumexp(order * self._logs, b=self._chances))

        if self._logs.max() <= 1e-6 or log_moment(LARGEST_INDEX) <= 0:
            return math.inf
        if log_moment(_LEAST_INDEX) >= 0:
            return 0.0
        return float(optimize.brentq(log_moment, _LEAST_INDEX, LARGEST_INDEX, rtol=1e-4))


def _bin_of(values: np.ndarray) -> np.ndarray:
    return np.rint(np.arcsinh(values / _LINEAR) / _BIN).astype(int)


def _merged(values: np.ndarray, chances: np.ndarray) -> _Law:
    bins = _bin_of(values)
    total, moment = (np.bincount(bins - bins.min(), w) for w in (chances, chances * values))
    held = total > 1e-250
    return _Law(moment[held] / total[held], total[held] / total.sum())


def _added(first: _Law, second: _Law) -> _Law:
    values = np.add.outer(first.values, second.values)
    return _merged(values.ravel(), np.outer(first.chances, second.chances).ravel())


def _sum_of(one: _Law, count: int) -> _Law:
    if count == 0:
        return _Law(np.zeros(1), np.ones(1))
    half = _sum_of(one, count // 2)
    return _added(_added(half, half), one) if count % 2 else _added(half, half)
