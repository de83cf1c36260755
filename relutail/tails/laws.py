"""The laws that a sample's profile is compared with: some with a power tail, and their rivals.

A law is its log-quantile at depth h = −log P(X > x), over a grid of one or two parameters.
To add one, add an entry to `LAWS`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy import special

from relutail.tails import stable_law
from relutail.tails.profile import expected_depth

Array = np.ndarray
# The spread of a grid point's tangent, in cells: neighbours overlap into a smooth prior.
_CELL_SPREAD = 0.55


@dataclass(frozen=True)
class Law:
    """`log_quantile(h, a, b)` broadcasts over the grids `a` and `b`.

    Unless `tied`, the law may be raised to any power, and a power tail's log-quantile has slope 1
    far out. If `tied`, it may not, and for a power tail `a` is α.
    """

    name: str
    power_tail: bool
    prior: float
    log_quantile: Callable[..., Array]
    a: Array | float = 1.0
    b: Array | float = 1.0
    tied: bool = False


def _stable(h: Array, alpha: Array, skew: Array) -> Array:
    tables = [[stable_law.log_quantile(h, a, s) for s in skew.flat] for a in alpha.flat]
    return np.array(tables) / alpha


def _generalised_pareto(h: Array, xi: Array, start: Array) -> Array:
    """log(start + Y), where Y is generalised Pareto with shape `xi` and unit scale."""
    return np.log(start + h * special.exprel(xi * h))


def _cut_off_pareto(h: Array, rate: Array, _: Array) -> Array:
    """Solves h = u + rate · (eᵘ − 1), for P(X > x) = exp(−rate · (x − 1)) / x."""
    return np.log(special.wrightomega(h + rate + np.log(rate)))


_STABLE_ALPHAS = np.concatenate([np.linspace(0.3, 1.7, 15), [1.77, 1.83, 1.88, 1.92, 1.95]])
_STARTS = np.geomspace(0.02, 3000, 14)

LAWS = (
    Law("Pareto", True, 8, lambda h, a, b: h * a),
    Law("Burr", True, 2, lambda h, a, b: np.log(np.expm1(a * h)) / a, np.geomspace(0.25, 4, 17)),
    Law("Fréchet", True, 1, lambda h, a, b: -np.log(-np.log1p(-np.exp(-h))) * a),
    Law(
        "inverse gamma",
        True,
        1,
        lambda h, a, b: -a * np.log(special.gammaincinv(a, np.exp(-h))),
        np.geomspace(0.4, 5, 13),
    ),
    Law(
        "log-gamma",
        True,
        1,
        lambda h, a, b: special.gammainccinv(a, np.exp(-h)),
        np.geomspace(0.4, 5, 17),
    ),
    Law(
        "Student t",
        True,
        2,
        lambda h, a, b: np.log(-special.stdtrit(a, np.exp(-h) / 2)),
        np.geomspace(0.3, 10, 25),
        tied=True,
    ),
    Law("stable", True, 1, _stable, _STABLE_ALPHAS, 0.0, tied=True),
    Law("skewed stable", True, 0.5, _stable, _STABLE_ALPHAS, np.array([0.2, 0.6, 1]), tied=True),
    Law(
        "shifted Pareto",
        True,
        1,
        lambda h, a, b: _generalised_pareto(h, 1 / a, b),
        np.geomspace(0.3, 10, 13),
        _STARTS,
        tied=True,
    ),
    Law("lognormal", False, 4, lambda h, a, b: -special.ndtri_exp(-h) * a),
    Law(
        "lognormal",  # seen only above a threshold
        False,
        1,
        lambda h, a, b: -special.ndtri_exp(-h - a),
        np.geomspace(0.03, 4, 9),
    ),
    Law(
        "lognormal",  # shifted
        False,
        1,
        lambda h, a, b: np.log(b + np.exp(-a * special.ndtri_exp(-h))),
        np.geomspace(0.3, 2.5, 7),
        np.geomspace(0.1, 30, 6),
        tied=True,
    ),
    Law(
        "Weibull-type",  # the generalised gamma laws: Gaussian, exponential, Weibull, χ
        False,
        4,
        lambda h, a, b: np.log(special.gammainccinv(a, np.exp(-h))) * np.sqrt(a),
        np.geomspace(0.25, 250, 22),
    ),
    Law("cut-off power law", False, 1, _cut_off_pareto, np.geomspace(0.01, 3, 12)),
    Law(
        "exponential or bounded",
        False,
        2,
        _generalised_pareto,
        np.array([-1.0, -0.8, -0.6, -0.45, -0.3, -0.2, -0.12, -0.06]),
        _STARTS[::2],
        tied=True,
    ),
    Law("exponential", False, 1, lambda h, a, b: np.log(a + h), _STARTS, tied=True),
)


@dataclass(frozen=True)
class Curves:
    """Every grid point of every law, as a Gaussian prior on the profile.

    With u a standard normal pair, the log local index is `mean + u @ tangents`, and log α is
    `log_alpha + u @ alpha_tangents`.
    """

    law: Array  # (curves,) places in LAWS
    log_prior: Array  # (curves,)
    mean: Array  # (curves, bins)
    tangents: Array  # (curves, 2, bins)
    log_alpha: Array  # (curves,)
    alpha_tangents: Array  # (curves, 2)


@lru_cache(maxsize=8)
def curves(size: int, ranks: tuple[int, ...]) -> Curves:
    """The laws' curves over the bins between `ranks`. Samples without ties share them."""
    depth = expected_depth(size, np.array(ranks))
    parts = [_law_curves(place, law, depth) for place, law in enumerate(LAWS)]
    return Curves(*map(np.concatenate, zip(*parts, strict=True)))


def _law_curves(place: int, law: Law, depth: Array) -> tuple[Array, ...]:
    a, b = np.reshape(law.a, (-1, 1, 1)), np.reshape(law.b, (1, -1, 1))
    run = np.maximum(-np.diff(law.log_quantile(depth, a, b)), 1e-300)
    # log α rides along as one more bin, so that it gets the same tangents.
    log_alpha = np.broadcast_to(
        np.log(a) if law.tied and law.power_tail else 0, (a.size, b.size, 1)
    )
    mean = np.concatenate([np.log(-np.diff(depth) / run), log_alpha], axis=-1)
    tangents = [_tangent(mean, 0), _tangent(mean, 1)]
    if not law.tied:
        # Power tails have α near 2, within a factor of 10 or so. A rival's scale is anything.
        mean += np.log(2)
        tangents[1] = np.full_like(mean, 1.2 if law.power_tail else 2.0)
    count = a.size * b.size
    mean, stacked = mean.reshape(count, -1), np.stack(tangents, axis=2).reshape(count, 2, -1)
    log_prior = np.full(count, np.log(law.prior / count))
    return (
        np.full(count, place),
        log_prior,
        mean[:, :-1],
        stacked[..., :-1],
        mean[:, -1],
        stacked[..., -1],
    )


def _tangent(mean: Array, axis: int) -> Array:
    if mean.shape[axis] == 1:
        return np.zeros_like(mean)
    return _CELL_SPREAD * np.gradient(mean, axis=axis)
