"""The laws that a sample is compared with: some with a power tail, and their lighter rivals.

A law is its log-quantile at depth h = −log P(|X| > x), over a grid of up to two parameters.
To add one, write that function and add an entry to `LAWS`.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
from scipy import special

from relutail.tails import stable_law

Array = np.ndarray


@dataclass(frozen=True, eq=False)
class Law:
    """`log_quantile(h, *grids)` broadcasts over the grids.

    Unless `fixed_power`, a law stands for every power Xᶜ of its variable and has at most one grid;
    if it has a power tail, its log-quantile has slope 1 far out. With `fixed_power` and a power
    tail, its first parameter is α.
    """

    name: str
    prior: float
    log_quantile: Callable[..., Array]
    grids: tuple[Array, ...] = ()
    fixed_power: bool = False
    prior_if_inexact: float = 1.0  # a factor, where the body departs from the law
    approximate: bool = False  # it stands for laws that are only close to it


def _pareto(h: Array) -> Array:
    return h


def _burr(h: Array, speed: Array) -> Array:
    """`speed` is −ρ, the second-order parameter."""
    return np.log(np.expm1(speed * h)) / speed


def _frechet(h: Array) -> Array:
    return -np.log(-np.log1p(-np.exp(-h)))


def _shifted_frechet(h: Array, alpha: Array, start: Array) -> Array:
    """The law of maxima, and nearly that of sums of a few positive terms."""
    return np.log(start + alpha * np.exp(_frechet(h) / alpha))


def _inverse_gamma(h: Array, shape: Array) -> Array:
    return -shape * np.log(special.gammaincinv(shape, np.exp(-h)))


def _log_gamma(h: Array, shape: Array) -> Array:
    return special.gammainccinv(shape, np.exp(-h))


def _student(h: Array, alpha: Array) -> Array:
    return np.log(-special.stdtrit(alpha, np.exp(-h) / 2))


def _off_centre_student(h: Array, alpha: Array, centre: Array) -> Array:
    tables = [_off_centre_table(a, c) for a in alpha.flat for c in centre.flat]
    return _inverted(h, tables).reshape(alpha.size, centre.size, -1) / alpha


@cache
def _off_centre_table(alpha: float, centre: float) -> tuple[Array, Array]:
    x = np.exp(np.sinh(np.linspace(-2.3, 2.6, 120))) * (1 + centre)
    survival = special.stdtr(alpha, centre - x) + special.stdtr(alpha, -centre - x)
    return -np.log(survival), alpha * np.log(x)


def _sgd_error(sharpness: float, h: Array, alpha: Array, d: Array) -> Array:
    """The norm of a Student t vector in d dimensions, to the power 1 / `sharpness`.

    With small steps, SGD's stationary error on least squares is such a vector. Simulation shows
    that large steps keep the shape but reach the tail sooner, and a gate sooner still.
    """
    tables = [_sgd_error_table(sharpness, a, each) for a in alpha.flat for each in d.flat]
    return _inverted(h, tables).reshape(alpha.size, d.size, -1) / alpha


@cache
def _sgd_error_table(sharpness: float, alpha: float, d: float) -> tuple[Array, Array]:
    freedom = alpha / sharpness
    log_x = np.sinh(np.linspace(-2.4, 2.4, 160)) * np.sqrt(1 / freedom + 1 / d)
    survival = special.betainc(freedom / 2, d / 2, special.expit(np.log(freedom / d) - 2 * log_x))
    log_x /= sharpness
    # What least squares does not explain is a gate's labels, whose pull fades like 1 / x.
    labels = _LABELS_PULL * max(sharpness - 1 - 0.9 / np.sqrt(1 + d), 0)
    return -np.log(survival), alpha * (log_x + labels / np.sqrt(1 + np.exp(2 * log_x)))


def _stable(h: Array, alpha: Array, skew: Array | float = 0.0) -> Array:
    tables = [stable_law.table(a, s) for a in alpha.flat for s in np.ravel(skew)]
    return _inverted(h, tables).reshape(alpha.size, np.size(skew), -1) / alpha


def _pareto_times_lognormal(h: Array, spread: Array) -> Array:
    """The logarithm is an exponential plus a normal variable."""
    z, spread = np.linspace(-3, 9, 300), spread[..., 0]
    log_survival = np.logaddexp(
        special.log_ndtr(-z), spread * (spread / 2 - z) + special.log_ndtr(z - spread)
    )
    return _inverted(h, zip(-log_survival, spread * z, strict=True))


def _pareto_times_gaussian(h: Array, alpha: Array) -> Array:
    """The slash law. Stationary SGD iterates are close to it: Gaussian, with a Pareto scale."""
    x, alpha = np.geomspace(0.02, 9, 200), alpha[..., 0]
    shape = (alpha + 1) / 2
    moment = 2 ** (alpha / 2) * special.gamma(shape) * special.gammainc(shape, x**2 / 2)
    survival = 2 * special.ndtr(-x) + moment / np.sqrt(np.pi) / x**alpha
    return _inverted(h, zip(-np.log(survival), alpha * np.log(x), strict=True))


def _shifted_pareto(h: Array, alpha: Array, start: Array) -> Array:
    return _generalised_pareto(h, 1 / alpha, start)


def _generalised_pareto(h: Array, xi: Array, start: Array) -> Array:
    """log(start + Y), where Y is generalised Pareto with shape `xi` and unit scale."""
    return np.log(start + h * special.exprel(xi * h))


def _exponential(h: Array, start: Array | float = 0.0) -> Array:
    return np.log(start + h)


def _gaussian(h: Array) -> Array:
    return np.log(-special.ndtri(np.exp(-h) / 2))


def _off_centre_gaussian(h: Array, centre: Array) -> Array:
    centre = centre[..., 0]
    x = np.linspace(np.maximum(centre - 3, 0.02), centre + 7, 300, axis=1)[..., 0]
    survival = special.ndtr(centre - x) + special.ndtr(-centre - x)
    return _inverted(h, zip(-np.log(survival), np.log(x), strict=True))


def _lognormal(h: Array, unseen_depth: Array | float = 0.0) -> Array:
    """With `unseen_depth`, only the values above some threshold were recorded."""
    return -special.ndtri_exp(-h - unseen_depth)


def _shifted_lognormal(h: Array, spread: Array, start: Array) -> Array:
    return np.log(start + np.exp(spread * _lognormal(h)))


def _gamma(h: Array, shape: Array) -> Array:
    """Its powers include the χ laws, and so the norms of Gaussian vectors."""
    return np.log(special.gammainccinv(shape, np.exp(-h))) * np.sqrt(shape)


def _cut_off_pareto(h: Array, rate: Array) -> Array:
    """P(X > x) = exp(−rate · (x − 1)) / x."""
    return np.log(special.wrightomega(h + rate + np.log(rate)))


def _inverted(h: Array, tables: Iterable[tuple[Array, Array]]) -> Array:
    """The level at depth `h` in each table of depths and levels; beyond it, the slope is 1."""
    return np.array([[np.interp(h, depths, levels - depths) + h] for depths, levels in tables])


_grid = np.geomspace
_STABLE_ALPHAS = np.concatenate([np.linspace(0.3, 1.7, 15), [1.77, 1.83, 1.88, 1.92, 1.95]])
_SKEWS = np.array([0.2, 0.6, 1])
_CENTRES = np.array([0.5, 0.9, 1.4, 2, 2.8, 4])
_STARTS = _grid(0.02, 3000, 14)
_LABELS_PULL = 0.4
_SGD_GRIDS = _grid(0.6, 4.5, 9), _grid(0.55, 50, 10)
_BOUNDED_XI = np.array([-1.0, -0.8, -0.6, -0.45, -0.3, -0.2, -0.12, -0.06])

PARETO = Law("Pareto", 6, _pareto)
POWER_TAILED = (
    PARETO,
    Law("Burr", 2, _burr, (_grid(0.25, 4, 17),)),
    Law("Fréchet", 2, _frechet),
    Law("inverse gamma", 1, _inverse_gamma, (_grid(0.4, 5, 13),)),
    Law("log-gamma", 1, _log_gamma, (_grid(0.4, 5, 17),)),
    Law("Pareto × lognormal", 1.5, _pareto_times_lognormal, (_grid(0.15, 2, 11),)),
    Law("Pareto × Gaussian", 2, _pareto_times_gaussian, (_grid(0.5, 4.5, 10),)),
    Law("shifted Pareto", 1, _shifted_pareto, (_grid(0.3, 10, 12), _STARTS), True),
    Law("shifted Fréchet", 1, _shifted_frechet, (_grid(0.5, 6, 8), _grid(0.3, 30, 6)), True),
    Law("Student t", 2, _student, (_grid(0.3, 10, 25),), True),
    Law("Student t", 1, _off_centre_student, (_grid(0.7, 8, 9), _CENTRES), True),
    # A stable law's α lies below all that a sample shows, which only an exact fit can justify.
    Law("stable", 1, _stable, (_STABLE_ALPHAS,), True, prior_if_inexact=0.1),
    Law("stable", 0.7, _stable, (_STABLE_ALPHAS, _SKEWS), True, prior_if_inexact=0.1),
    # The sharpness is already a departure, and a second one would leave α to chance.
    *(
        Law("SGD's error", 30, partial(_sgd_error, sharpness), _SGD_GRIDS, True, 0, True)
        for sharpness in (1.05, 1.2, 1.35, 1.5, 1.7)
    ),
)
RIVALS = (
    Law("lognormal", 6, _lognormal),
    Law("lognormal", 2, _lognormal, (_grid(0.03, 4, 9),)),
    Law("lognormal", 3, _shifted_lognormal, (_grid(0.3, 2.5, 7), _grid(0.1, 30, 6)), True),
    Law("Gaussian", 2, _gaussian, (), True),
    Law("Gaussian", 3, _off_centre_gaussian, (_grid(0.7, 300, 20),), True),
    Law("exponential", 1, _exponential, (), True),
    Law("exponential", 2, _exponential, (_STARTS,), True),
    Law("Weibull", 2, _exponential),
    Law("gamma-type", 5, _gamma, (_grid(0.25, 250, 22),)),
    Law("a cut-off power law", 2, _cut_off_pareto, (_grid(0.01, 3, 12),)),
    Law("a bounded law", 2, _generalised_pareto, (_BOUNDED_XI, _STARTS[::2]), True),
)
LAWS = POWER_TAILED + RIVALS
