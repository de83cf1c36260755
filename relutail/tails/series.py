"""From a series to a sample: take out the warm-up, the trend and what each value inherits, and
measure how what is left clusters."""

from dataclasses import dataclass, replace

import numpy as np

from relutail.tails import clusters, order, remainder
from relutail.tails.clusters import INDEPENDENT, Clusters
from relutail.tails.remainder import Remainder
from relutail.tails.sample import FEWEST_CUTS, FEWEST_VALUES, Sample, prepare
from relutail.tails.values import magnitudes_of

_SPIKE_SHARE = 0.05  # of the values: clusters at this height give the effective sample size
_CLIPPED_STRETCH = 51  # values, of which most are clipped


@dataclass(frozen=True)
class Series:
    """`rows`, `magnitudes` and the arrays of `remainder` have an entry for each value in the tail's
    side, in time order."""

    rows: np.ndarray  # their places in the log
    magnitudes: np.ndarray
    sample: Sample  # on which α is measured
    remainder: Remainder | None = None  # None if there is no noise to measure, or too little
    clusters: Clusters = INDEPENDENT  # of the remainder
    inherited: float | None = None  # of the value before; the sample is then of the fresh parts
    smooth: bool = False
    mostly_clipped: int = 0  # values left out, in stretches that show only the clipping

    @property
    def cluster_size(self) -> float:
        return float(self.clusters.inflation(_SPIKE_SHARE))


def analyse(raw: Sample, rows: np.ndarray) -> Series:
    """`raw` holds the finite values, in time order, which are these `rows` of the log."""
    all_magnitudes = magnitudes_of(raw.rows, raw.tail)
    clipped = all_magnitudes >= raw.pile_up
    hidden = _in_clipped_stretch(clipped)
    used = np.flatnonzero((all_magnitudes > 0) & ~hidden)
    magnitudes, clipped = all_magnitudes[used], clipped[used]
    bare = Series(rows[used], magnitudes, raw)
    if len(used) < FEWEST_VALUES or len(raw.cuts) < FEWEST_CUTS:
        return bare
    smooth = replace(bare, sample=prepare(np.ones(2), "both"), smooth=True)
    if order.is_smooth(magnitudes if raw.rows.ndim == 2 else raw.rows):
        return smooth
    left = remainder.of(_unrounded(magnitudes, raw.step))
    if not (left.values[left.kept] > 0).any():
        return smooth

    stationary, tail = _stationary(raw, used, magnitudes, left)
    if left.changes_values:
        sample = prepare(stationary[left.kept], tail)
    else:  # the values keep their unit, their ties and their zeros
        dropped = hidden.copy()
        dropped[used[~left.kept]] = dropped[: used[left.warm_up] * (left.warm_up > 0)] = True
        sample = prepare(raw.rows[~dropped], tail) if dropped.any() else raw
    if left.changes_values and (clipped & left.kept).any():
        sample = sample.censored_from(left.values[clipped & left.kept].min(), raw.pile_up)

    series = replace(bare, sample=sample, remainder=left, mostly_clipped=int(hidden.sum()))
    heights = (left.values if left.changes_values else magnitudes)[left.kept]
    if not order.is_dependent(heights):
        return series
    series = replace(series, clusters=clusters.measure(heights))
    whole = raw.tail == "both" or len(used) == raw.n
    if whole and not sample.clipped and (found := _fresh_parts(stationary, left.kept, tail)):
        return replace(series, inherited=found[0], sample=found[1])
    return replace(series, sample=replace(sample, clusters=series.clusters))


def _in_clipped_stretch(clipped: np.ndarray) -> np.ndarray:
    if len(clipped) < _CLIPPED_STRETCH or not clipped.any():
        return np.zeros_like(clipped)
    return np.convolve(clipped, np.ones(_CLIPPED_STRETCH), "same") > _CLIPPED_STRETCH / 2


def _unrounded(magnitudes: np.ndarray, step: float | None) -> np.ndarray:
    """Spread over the interval that each was rounded from. Divided by a trend, ties would be
    bunches that no estimator knows for ties."""
    if step is None:
        return magnitudes
    return magnitudes + np.random.default_rng(0).uniform(-step / 2, step / 2, len(magnitudes))


def _stationary(
    raw: Sample, used: np.ndarray, magnitudes: np.ndarray, left: Remainder
) -> tuple[np.ndarray, str]:
    """The remainder with the signs or directions that the values had, and the tail to measure."""
    if left.from_level:
        return left.values, "right"
    if not left.changes_values:
        return raw.rows[used], raw.tail
    directions = raw.rows[used].T / magnitudes
    return (directions * np.maximum(left.values, 0)).T, raw.tail


def _fresh_parts(values: np.ndarray, kept: np.ndarray, tail: str) -> tuple[float, Sample] | None:
    """If each value is a share of the one before plus an independent part: both of those.

    The parts have the series' own index, and show it sooner, since sums are lighter in the body.
    """
    if values.ndim == 2:
        return None
    unit = np.abs(values[kept]).max()  # so that no square overflows
    pairs = kept[1:] & kept[:-1]
    before, after = values[:-1][pairs] / unit, values[1:][pairs] / unit
    centred = before - before.mean()
    inherited = float(centred @ after / (centred @ centred))
    fresh = after - inherited * before
    if not (-1 if tail == "both" else 0) < inherited < 1:
        return None
    if order.is_dependent(fresh) or order.is_dependent(np.abs(fresh - np.median(fresh))):
        return None
    return inherited, prepare(fresh * unit, tail)
