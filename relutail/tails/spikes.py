"""A series' largest spikes, how often a large one comes, and its index along training."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from relutail.tails.fit import Z95, Fit
from relutail.tails.log import Log
from relutail.tails.remainder import Remainder
from relutail.tails.series import Series
from relutail.tails.thresholded import gamma_interval

LARGE = 10  # times the usual size
_LISTED = 5
_ENOUGH = 25  # spikes, to count them; below that, the tail is carried on from the 25 largest
_GAP = 3  # cluster sizes, between one spike and the next
_MOST_PARTS, _PART = 8, 200  # of the series; independent values in one, at least
_TOP_OF_PART = 0.05


@dataclass(frozen=True)
class Spike:
    step: float
    value: float  # its magnitude
    times_usual: float


class Wait(NamedTuple):
    """The mean number of logged steps from one large spike to the next, with its 95% interval."""

    mean: float
    low: float
    high: float
    seen: int  # how many such spikes there were

    @property
    def is_counted(self) -> bool:
        return self.seen >= _ENOUGH


class Along(NamedTuple):
    """Hill's α in consecutive parts of a series, each from the same share of its values."""

    first_step: np.ndarray
    last_step: np.ndarray
    alpha: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @property
    def changes(self) -> bool:
        """Whether the parts differ by more than chance makes them once in 10,000 times."""
        if len(self.alpha) < 2:
            return False
        error = np.log(self.high / self.low) / (2 * Z95)
        z = np.log(self.alpha) - np.average(np.log(self.alpha), weights=error**-2)
        return bool(special.chdtrc(len(z) - 1, np.sum((z / error) ** 2)) < 1e-4)


def largest(series: Series, left: Remainder, log: Log) -> tuple[Spike, ...]:
    peaks = _peaks(series, left.ratio, left.kept, _LISTED)[:_LISTED]
    magnitudes = series.magnitudes[peaks]
    with np.errstate(over="ignore"):  # the remainder's own ratios are of unrounded values
        times = np.nan_to_num(magnitudes / left.level[peaks])
    columns = log.step(series.rows[peaks]), magnitudes, times
    return tuple(Spike(*map(float, row)) for row in zip(*columns, strict=True))


def wait(series: Series, left: Remainder, fit: Fit) -> Wait | None:
    """`fit` is that of the power tail."""
    steps = left.kept.mean() * (series.rows[-1] - series.rows[0] + 1)
    seen = len(_runs(series, left.ratio, left.kept & (left.ratio >= LARGE)))
    if seen >= _ENOUGH:  # a Poisson count
        most, least = special.gammaincinv([seen + 1, seen], [0.975, 0.025])
        return Wait(steps / seen, steps / most, steps / least, seen)

    peaks = _peaks(series, left.values, left.kept, _ENOUGH)[:_ENOUGH]
    if not (fit.alpha and fit.alpha_low and fit.alpha_high and len(peaks) == _ENOUGH):
        return None
    rise = math.log((LARGE - left.from_level) / left.values[peaks[-1]])
    mean = steps / _ENOUGH * np.exp(fit.alpha * rise)
    low, high = (
        mean * np.exp(side * math.hypot(Z95 / math.sqrt(_ENOUGH), (end - fit.alpha) * rise))
        for side, end in ((-1, fit.alpha_low), (1, fit.alpha_high))
    )
    return Wait(float(mean), float(low), float(high), seen)


def along(series: Series, left: Remainder, log: Log) -> Along:
    places = np.flatnonzero(left.kept & (left.values > 0))
    count = min(_MOST_PARTS, int(len(places) / series.cluster_size / _PART))
    rows = []
    for part in np.array_split(places, count) if count and not series.sample.clipped else ():
        k = int(len(part) * _TOP_OF_PART)
        top = np.log(-np.partition(-left.values[part], k)[: k + 1])
        if (xi := np.mean(top[:k] - top[k])) == 0:  # the log was stuck at one value
            continue
        ends = gamma_interval(xi, xi / np.sqrt(k / series.cluster_size))
        rows.append([*log.step(series.rows[part[[0, -1]]]), 1 / xi, 1 / ends[1], 1 / ends[0]])
    return Along(*np.reshape(rows, (-1, len(Along._fields))).T)


def _peaks(series: Series, heights: np.ndarray, kept: np.ndarray, wanted: int) -> np.ndarray:
    """The places of the highest spikes, from the highest down; `wanted`, if there are so many."""
    count = min(int(4 * wanted * series.cluster_size), int(kept.sum()) // 4)
    floor = -np.partition(-heights[kept], count)[count]
    peaks = _runs(series, heights, kept & (heights > max(floor, 0)))
    return peaks[np.argsort(-heights[peaks])]


def _runs(series: Series, heights: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The highest place in each run of high values. Independent values are each a run."""
    places = np.flatnonzero(high)
    gap = _GAP * series.cluster_size if series.cluster_size > 1 else 0
    run = np.cumsum(np.diff(places, prepend=-np.inf) > gap)
    by_height = np.lexsort((-heights[places], run))
    return places[by_height[np.diff(run, prepend=0) > 0]]
