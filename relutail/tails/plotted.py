"""The curves of an estimate's figure, thinned, each with the name of its dimension."""

from typing import Any

import numpy as np

from relutail.tails import thresholded
from relutail.tails.averaging import Average
from relutail.tails.fit import Fit
from relutail.tails.log import Log
from relutail.tails.sample import Sample
from relutail.tails.series import Series

_CURVE_POINTS, _LOG_POINTS = 300, 1500


def survival(sample: Sample) -> dict[str, Any]:
    """P(|X| ≥ x) at the distinct values, thinned evenly in log rank."""
    ranks = _thinned(np.append(sample.cuts, sample.size) if sample.size else sample.cuts)
    if len(ranks) > 100:  # the least of many may be tiny, and would squeeze the rest aside
        ranks = ranks[:-1]
    return {
        "survival_x": ("survival_point", sample.magnitude(ranks - 1)),
        "survival": ("survival_point", ranks / sample.n),
    }


def hill_plot(sample: Sample) -> dict[str, Any]:
    k = _thinned(sample.cuts[sample.cuts >= sample.clipped + 3])
    low = alpha = high = np.array([])
    if len(k):
        xi, error = thresholded.hill(sample, k)
        alpha, (high, low) = 1 / xi, 1 / np.array(thresholded.gamma_interval(xi, error))
    curves = {"hill_k": k, "hill_alpha": alpha, "hill_low": low, "hill_high": high}
    return {name: ("hill_point", values) for name, values in curves.items()}


def fitted(sample: Sample, method: str, fit: Fit, average: Average | None) -> dict[str, Any]:
    """The fitted tail, from the threshold to the largest value. Only `auto`'s is curved."""
    log_x = log_survival = np.array([])
    if fit.alpha is not None:
        k = fit.k or sample.nearest_cut(sample.size / 20)
        start = np.log(fit.threshold or sample.threshold(k))
        if method == "auto" and average is not None and average.holds_to == k:
            log_x, log_survival = average.curve
            # The fit is of slopes, so place the curve where it is closest to the values.
            ranks = np.ceil(k * np.exp(log_survival)).astype(int)
            log_x = log_x + np.median(np.log(sample.magnitude(ranks - 1)) - log_x)
        else:
            log_x = np.array([start, np.log(sample.magnitudes[0])])
            log_survival = -fit.alpha * (log_x - start)
        log_survival = log_survival + np.log(k / sample.n)
    return {
        "fit_x": ("fit_point", np.exp(np.minimum(log_x, 709))),
        "fit_survival": ("fit_point", np.exp(log_survival)),
    }


def measured(series: Series | None) -> str:
    """What the survival function is of."""
    if series is None or series.remainder is None:
        return "x"
    left = series.remainder
    what = "value / trend" if left.changes_values else "value"
    what += " − 1" * left.from_level
    return f"x, {'the fresh part of ' * (series.inherited is not None)}{what}"


def course(series: Series, log: Log) -> dict[str, Any]:
    """The series itself: the least and the largest magnitude in each short stretch."""
    count = len(series.rows)
    starts = np.unique(np.linspace(0, count, _LOG_POINTS, endpoint=False).astype(int))[:count]
    left = series.remainder
    curves = {
        "log_step": log.step(series.rows[starts]),
        "log_low": np.minimum.reduceat(series.magnitudes, starts),
        "log_high": np.maximum.reduceat(series.magnitudes, starts),
        "log_trend": np.where(left.kept, left.level, np.nan)[starts] if left else starts * np.nan,
        "log_left_out": np.maximum.reduceat(~left.kept * 1.0, starts) if left else starts * 0.0,
    }
    return {name: ("log_point", values) for name, values in curves.items()}


def _thinned(ranks: np.ndarray) -> np.ndarray:
    if len(ranks) <= _CURVE_POINTS:
        return ranks
    wanted = np.geomspace(ranks[0], ranks[-1], _CURVE_POINTS).round()
    return np.unique(ranks[np.searchsorted(ranks, wanted)])
