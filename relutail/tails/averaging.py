"""The `auto` estimate: a Bayesian average over laws, and over how far down each one holds.

The profile is a law's curve, plus a departure that fades towards the largest values, plus noise.
All three are Gaussian, so every pairing of curve and departure has its evidence and its estimate
of log α in closed form.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from relutail.tails import laws
from relutail.tails.fit import Fit, NotApplicable
from relutail.tails.profile import Profile, measure
from relutail.tails.sample import Sample

P = dict(
    exact=0.3,
    smooth=0.35,
    sharp=0.35,
    ell=2.0,
    temper=1.0,
    rates=(0.5, 1, 2),
    amps=(0.03, 0.1, 0.3, 1.0),
)


@dataclass(frozen=True)
class Average:
    alpha: float  # these three suppose that there is a power tail
    alpha_low: float
    alpha_high: float
    log_odds: float  # for a power tail against the rivals
    law: str  # the likeliest law with a power tail
    rival: str  # and without
    holds_to: int  # the number of largest values that follow the likeliest power-tailed law
    curve: np.ndarray  # (2, points) its log x and log survival, from the least of those values


def fit(sample: Sample, k: int | None) -> Fit:
    found = average(sample, k)
    if found is None:
        raise NotApplicable("there are too few distinct values" + (" above k" if k else ""))
    return as_fit(sample, found)


def as_fit(sample: Sample, found: Average) -> Fit:
    k = found.holds_to
    return Fit(found.alpha, found.alpha_low, found.alpha_high, k, sample.threshold(k))


def average(sample: Sample, k: int | None = None) -> Average | None:
    """From the `k` largest magnitudes, or all. None if there are too few distinct values."""
    profile = measure(sample, k)
    return None if profile is None else _average(profile)


def _average(profile: Profile) -> Average:
    curves = laws.curves(profile.size, tuple(profile.ranks))
    departures, log_prior = _departures(profile)
    factor = np.linalg.cholesky(departures + profile.covariance())
    whiten = np.linalg.inv(factor).transpose(0, 2, 1)

    # Each of these is (departures, curves, bins), and then (departures, curves).
    r = (profile.log_index - curves.mean) @ whiten
    s, t = curves.tangents[:, 0] @ whiten, curves.tangents[:, 1] @ whiten
    ss, st, tt, sr, tr = 1 + _dot(s, s), _dot(s, t), 1 + _dot(t, t), _dot(s, r), _dot(t, r)
    determinant = ss * tt - st**2
    u, v = (tt * sr - st * tr) / determinant, (ss * tr - st * sr) / determinant
    misfit = _dot(r, r) - u * sr - v * tr
    log_volume = np.log(np.diagonal(factor, axis1=1, axis2=2)).sum(axis=1)
    log_weight = (log_prior - log_volume)[:, None] + curves.log_prior
    log_weight -= (misfit + np.log(determinant)) / 2

    p, q = curves.alpha_tangents.T
    log_alpha = curves.log_alpha + p * u + q * v
    variance = (p**2 * tt - 2 * p * q * st + q**2 * ss) / determinant

    power = np.array([law.power_tail for law in laws.LAWS])[curves.law]
    for_power, for_rivals = (np.where(side, log_weight, -np.inf) for side in (power, ~power))
    low, middle, high = np.exp(_quantiles(for_power, log_alpha, variance))
    departure, best = np.unravel_index(np.argmax(for_power), for_power.shape)
    shift = np.array([u[departure, best], v[departure, best]])
    close = np.diagonal(departures[departure]) < 0.1**2
    bins = max(1, np.count_nonzero(close))
    rise = -np.diff(profile.depth)[:bins][::-1]
    index = np.exp(curves.mean[best] + shift @ curves.tangents[best])[:bins][::-1]
    return Average(
        alpha=float(middle),
        alpha_low=float(low),
        alpha_high=float(high),
        log_odds=_total(for_power) - _total(for_rivals),
        law=laws.LAWS[curves.law[best]].name,
        rival=laws.LAWS[curves.law[np.argmax(for_rivals.max(axis=0))]].name,
        holds_to=int(profile.ranks[bins]),
        curve=np.cumsum([np.append(0, rise / index), np.append(0, -rise)], axis=1),
    )


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("dcb,dcb->dc", a, b)


def _total(log_weight: np.ndarray) -> float:
    top = log_weight.max()
    return float(top + np.log(np.exp(log_weight - top).sum()))


def _departures(profile: Profile) -> tuple[np.ndarray, np.ndarray]:
    """The covariance of each way in which the body may leave the law, and its log prior."""
    at = profile.log_odds
    gaps = np.abs(np.subtract.outer(at, at)) * np.sqrt(3) / P["ell"]
    smooth = (1 + gaps) * np.exp(-gaps)
    share = special.expit(at)
    fading = []
    for rate in P["rates"]:
        for size in P["amps"]:
            amplitude = size * (2 * share) ** rate
            fading.append(np.outer(amplitude, amplitude) * smooth)
    sharp = []
    for first in range(len(at) - 2, 2, -2):
        beyond = np.maximum(at - at[first - 1], 0)
        sharp.append(
            0.3**2 * (np.minimum.outer(beyond, beyond) * 2 + np.diag(np.minimum(beyond, 1)) * 0.3)
        )
    groups = [([0 * smooth], P["exact"]), (fading, P["smooth"]), (sharp, P["sharp"])]
    return (
        np.array([each for group, _ in groups for each in group]),
        np.log([prior / len(group) for group, prior in groups for _ in group]),
    )


def _quantiles(log_weight: np.ndarray, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """The 2.5%, 50% and 97.5% points of a mixture of normal laws."""
    kept = log_weight > log_weight.max() - 11
    weight = np.exp(log_weight[kept] - log_weight.max())
    mean, spread = mean[kept], np.sqrt(variance[kept])
    levels = np.array([0.025, 0.5, 0.975]) * weight.sum()
    low, high = np.full(3, (mean - 3 * spread).min()), np.full(3, (mean + 3 * spread).max())
    for _ in range(18):
        middle = (low + high) / 2
        under = special.ndtr((middle[:, None] - mean) / spread) @ weight < levels
        low, high = np.where(under, middle, low), np.where(under, high, middle)
    return (low + high) / 2
