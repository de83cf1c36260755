"""The `auto` estimate: a Bayesian average over laws, and over how far down each one holds.

The profile is a law's curve, plus a departure that fades towards the largest values, plus noise.
All three are Gaussian, so every pairing of curve and departure has its evidence and its estimate
of log α in closed form.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from relutail.tails import laws
from relutail.tails.curves import Curves, over_bins
from relutail.tails.fit import Fit, NotApplicable
from relutail.tails.profile import Profile, measure
from relutail.tails.sample import Sample

# A departure either fades like (share of values above)^rate, or is absent above some threshold.
# These map each choice to its prior weight.
_RATES = {0.3: 0.5, 0.6: 1.0, 1.0: 1.2, 2.0: 0.7}
_SIZES = {0.08: 1.0, 0.3: 1.3, 1.0: 0.4}  # in the log of the local index, at the median
_NO_DEPARTURE, _FADING, _THRESHOLD = 1.0, 0.8, 0.4
# The true law may be a near neighbour of those tried, so the interval gives the runners-up more
# than their share, and allows for a bias that the sample is too small to show.
_TEMPERING = 0.8
_UNSEEN_BIAS_EXACT, _UNSEEN_BIAS = 0.013, 0.025  # in log α, at 10,000 values


@dataclass(frozen=True)
class Average:
    alpha: float  # these three suppose that there is a power tail
    alpha_low: float
    alpha_high: float
    log_odds: float  # for a power tail against the rivals
    rival: str  # the likeliest law without one
    has_outliers: bool
    holds_to: int  # the number of largest values that follow the likeliest power-tailed law
    curve: np.ndarray  # (2, points) its log x and log survival, from the least of those values


def fit(sample: Sample, k: int | None) -> Fit:
    found = average(sample, k)
    if found is None:
        raise NotApplicable("there are too few distinct values" + (" above k" if k else ""))
    return as_fit(sample, found)


def as_fit(sample: Sample, found: Average) -> Fit:
    k = found.holds_to
    return Fit(found.alpha, found.alpha_low, found.alpha_high, k, float(sample.threshold(k)))


def average(sample: Sample, k: int | None = None) -> Average | None:
    """From the `k` largest magnitudes, or all. None if there are too few distinct values."""
    profile = measure(sample, k)
    return None if profile is None else _average(profile)


def _average(profile: Profile) -> Average:
    curves = over_bins(profile.size, tuple(profile.ranks))
    departures, log_prior = _departures(profile)
    log_evidence, shift, variance = _posteriors(profile, curves, departures)
    log_weight = log_evidence + log_prior[:, None] + curves.log_prior
    log_weight[1:] += np.log([law.prior_if_inexact for law in laws.LAWS])[curves.law]
    log_alpha = curves.log_alpha + np.einsum("idc,ci->dc", shift, curves.alpha_tangents)
    unseen = np.append(_UNSEEN_BIAS_EXACT, np.full(len(departures) - 1, _UNSEEN_BIAS))
    variance += unseen[:, None] ** 2 * (profile.ranks[-1] / 10_000) ** -0.7

    power = curves.law < len(laws.POWER_TAILED)
    for_power, for_rivals = (np.where(side, log_weight, -np.inf) for side in (power, ~power))
    (alpha,) = np.exp(_quantiles([0.5], for_power, log_alpha, variance))
    low, high = np.exp(_quantiles([0.025, 0.975], for_power * _TEMPERING, log_alpha, variance))

    departure, best = np.unravel_index(np.argmax(for_power), for_power.shape)
    bins = max(1, int(np.sum(np.diagonal(departures[departure]) < 0.1**2)))
    rise = -np.diff(profile.depth)[:bins][::-1]
    index = np.exp(curves.mean[best] + shift[:, departure, best] @ curves.tangents[best])
    return Average(
        alpha=float(alpha),
        alpha_low=float(min(low, alpha)),
        alpha_high=float(max(high, alpha)),
        log_odds=_total(for_power) - _total(for_rivals),
        rival=laws.LAWS[curves.law[np.argmax(for_rivals.max(axis=0))]].name,
        has_outliers=profile.has_outliers,
        holds_to=int(profile.ranks[bins]),
        curve=np.cumsum([np.append(0, rise / index[:bins][::-1]), np.append(0, -rise)], axis=1),
    )


def _posteriors(
    profile: Profile, curves: Curves, departures: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each departure and curve: the log evidence, the posterior mean of the curve's two
    tangent coordinates, and the posterior variance of log α."""
    factor = np.linalg.cholesky(departures + profile.covariance())
    # The residual r and the tangents s and t; then all their products, once whitened.
    vectors = np.array([(profile.log_index - curves.mean).T, *curves.tangents.transpose(1, 2, 0)])
    products = np.empty((3, 3, len(departures), len(curves.law)))
    for place, whiten in enumerate(np.linalg.inv(factor)):
        white = whiten @ vectors
        for i in range(3):
            products[i, i:, place] = np.einsum("bc,jbc->jc", white[i], white[i:])
    (rr, sr, tr), (_, ss, st), (_, _, tt) = products
    ss, tt = ss + 1, tt + 1
    determinant = ss * tt - st**2
    u, v = (tt * sr - st * tr) / determinant, (ss * tr - st * sr) / determinant
    log_volume = np.log(np.diagonal(factor, axis1=1, axis2=2)).sum(axis=1, keepdims=True)
    log_evidence = -log_volume - (rr - u * sr - v * tr + np.log(determinant)) / 2
    p, q = curves.alpha_tangents.T
    return log_evidence, np.stack([u, v]), (p**2 * tt - 2 * p * q * st + q**2 * ss) / determinant


def _departures(profile: Profile) -> tuple[np.ndarray, np.ndarray]:
    """The covariance of each way in which the body may leave the law, and its log prior.

    The first is no departure at all.
    """
    at = profile.log_odds
    gaps = np.abs(np.subtract.outer(at, at)) / 2
    wander = (1 + (1 + gaps) * np.exp(-gaps)) / 2  # half a constant, half a Matérn process
    covariances, priors = [0 * wander], [_NO_DEPARTURE]
    for rate, rate_prior in _RATES.items():
        fade = (2 * special.expit(at)) ** rate
        for size, size_prior in _SIZES.items():
            covariances.append(size**2 * np.outer(fade, fade) * wander)
            share = rate_prior / sum(_RATES.values()) * size_prior / sum(_SIZES.values())
            priors.append(_FADING * share)
    for body, thresholds in (
        (_rough_body, at[-3:1:-3]),
        (_kinked_body, at[-3 : len(at) // 3 : -1]),
    ):
        covariances += [body(np.maximum(at - threshold, 0)) for threshold in thresholds]
        priors += [_THRESHOLD / len(thresholds) for _ in thresholds]
    return np.array(covariances), np.log(priors)


def _rough_body(beyond: np.ndarray) -> np.ndarray:
    """A random walk from the threshold, with bumps. `beyond` is the distance past it."""
    return 0.3**2 * np.minimum.outer(beyond, beyond) + 0.06**2 * np.diag(beyond > 0)


def _kinked_body(beyond: np.ndarray) -> np.ndarray:
    """A small jump and a turn at the threshold, and then a slope that walks at random."""
    near, far = np.minimum.outer(beyond, beyond), np.maximum.outer(beyond, beyond)
    return 0.2**2 * (near > 0) + 0.6**2 * near * far + 0.3**2 * near**2 * (3 * far - near) / 6


def _total(log_weight: np.ndarray) -> float:
    top = log_weight.max()
    return float(top + np.log(np.exp(log_weight[log_weight > top - 20] - top).sum()))


def _quantiles(
    levels: list[float], log_weight: np.ndarray, mean: np.ndarray, variance: np.ndarray
) -> np.ndarray:
    """Quantiles of a mixture of normal laws, by Newton's method kept inside a bracket."""
    kept = log_weight > log_weight.max() - 10
    weight = np.exp(log_weight[kept] - log_weight.max())
    weight, mean, spread = weight / weight.sum(), mean[kept], np.sqrt(variance[kept])
    low = np.full(len(levels), (mean - 3 * spread).min())
    high = np.full(len(levels), (mean + 3 * spread).max())
    centre = weight @ mean
    x = centre + special.ndtri(levels) * np.sqrt(weight @ (spread**2 + (mean - centre) ** 2))
    for _ in range(40):
        z = (x[:, None] - mean) / spread
        miss = special.ndtr(z) @ weight - levels
        if np.abs(miss).max() < 1e-8:
            break
        low, high = np.where(miss < 0, x, low), np.where(miss < 0, high, x)
        density = np.exp(-(z**2) / 2) @ (weight / spread) / np.sqrt(2 * np.pi)
        x = x - miss / np.maximum(density, 1e-12)
        x = np.where((low <= x) & (x <= high), x, (low + high) / 2)
    return x
