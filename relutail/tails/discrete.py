"""The discrete power law of Clauset, Shalizi and Newman (2009): P(X = j) ∝ j^−(α + 1)."""

import numpy as np
from scipy import special

from relutail.tails.fit import Z95, Fit, NotApplicable
from relutail.tails.sample import Sample
from relutail.tails.thresholded import candidates

_ALPHA_RANGE = (0.01, 40.0)
_CHECKPOINTS = 400


def fit(sample: Sample, k: int | None) -> Fit:
    """Maximum likelihood above the threshold with the least Kolmogorov-Smirnov distance."""
    if sample.clipped:
        raise NotApplicable("it does not allow for clipped values")
    if sample.step is None:
        raise NotApplicable("the values are not whole multiples of one step")
    size = len(sample.magnitudes)
    log_counts = np.log(sample.magnitudes) - np.log(sample.step)
    if k is None:
        ks = np.unique(np.concatenate([candidates(sample, 60), sample.cuts[-20:], [size]]))
        ks = ks[ks >= candidates(sample, 1)[0]]
    else:
        ks = np.array([k])
    smallest = np.round(np.exp(log_counts[ks - 1]))
    with np.errstate(all="ignore"):  # ζ underflows for a steep law far from 0
        alpha = _likeliest(np.cumsum(log_counts)[ks - 1] / ks, smallest)
        distance = np.where(alpha < 0.99 * _ALPHA_RANGE[1], 0, np.nan)
        distance += _distance(sample, log_counts, ks, alpha, smallest)
    if np.isnan(distance).all():
        raise NotApplicable(f"the tail falls faster than α = {_ALPHA_RANGE[1]:g}")
    best = np.nanargmin(distance)
    step = 1e-3 * alpha[best]
    around = np.log(special.zeta(1 + alpha[best] + step * np.arange(-1, 2), smallest[best]))
    factor = np.exp(Z95 / np.sqrt(ks[best] * np.diff(around, 2)[0] / step**2) / alpha[best])
    return Fit(
        float(alpha[best]),
        float(alpha[best] / factor),
        float(alpha[best] * factor),
        int(ks[best]),
        float((smallest[best] - 0.5) * sample.step),
    )


def _likeliest(mean_log: np.ndarray, smallest: np.ndarray) -> np.ndarray:
    """Bisection on the score, at every threshold at once."""
    low, high = (np.full(len(smallest), end) for end in _ALPHA_RANGE)
    for _ in range(30):
        alpha = np.sqrt(low * high)
        ratio = special.zeta(1 + alpha - 1e-5, smallest) / special.zeta(1 + alpha + 1e-5, smallest)
        rising = np.log(ratio) / 2e-5 > mean_log
        low, high = np.where(rising, alpha, low), np.where(rising, high, alpha)
    return alpha


def _distance(
    sample: Sample, log_counts: np.ndarray, ks: np.ndarray, alpha: np.ndarray, smallest: np.ndarray
) -> np.ndarray:
    """The largest gap between the observed and fitted P(X ≥ j), at each threshold."""
    ranks = np.union1d(candidates(sample, _CHECKPOINTS), sample.cuts[-_CHECKPOINTS // 4 :])
    ranks = np.union1d(ranks, sample.cuts[:1])[:, None]
    fitted = special.zeta(1 + alpha, np.round(np.exp(log_counts[ranks - 1])))
    gap = np.abs(ranks / ks - fitted / special.zeta(1 + alpha, smallest))
    return np.where(ranks <= ks, gap, 0).max(axis=0)
