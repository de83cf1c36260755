"""The index where there is no formula: the root of Kesten's k(s) = lim (E ‖Aₙ⋯A₁z‖ˢ)^(1/n) = 1.

A population of unit vectors z takes a step each, is weighted by ‖Az‖ˢ and resampled; log k(s) is
the mean over steps of the log of the mean weight. A `Walk` supplies the matrices and the norm.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import scipy

TIME_BATCHES = 20
_RUNGS = (2.0, 3.0, 4.5, 6.5, 10.0)
# Above this mean of Σ (share of the weight)², k(s) rests on batches too rare to have been drawn.
_MOST_CONCENTRATION = 0.01


class WithError(NamedTuple):
    value: float
    error: float  # one standard error


class Growth(NamedTuple):
    rate: float  # log k(s) / s, which rises with s and is the Lyapunov exponent at 0
    error: float
    reliable: bool


class Moved(NamedTuple):
    state: Any
    square: np.ndarray  # each particle's ‖Az‖²
    expected: np.ndarray | None  # its expectation, where that is known
    odds: np.ndarray | float = 1.0  # if s > 0, A may be drawn with a bias, which this undoes


class Walk(Protocol):
    """A random linear recursion on many particles."""

    burn_in: int
    steps: int  # the burn-in, and then a multiple of TIME_BATCHES
    particles: int

    def start(self, rng: np.random.Generator, lr: float, s: float, count: int) -> Any:
        """The state of `count` particles of unit norm."""

    def step(self, state: Any, lr: float, step: int) -> Moved: ...

    def select(self, state: Any, chosen: np.ndarray, scale: np.ndarray) -> Any:
        """The chosen particles, each times its scale."""


class Population:
    """The particles of one walk, at any step size.

    Give `kinked` if the walk has slow directions: its growth is then nearly flat up to the root.
    """

    def __init__(self, walk: Walk, seed: int, kinked: bool = False) -> None:
        self._kinked = kinked
        self._root = _bracketed_root if kinked else _root
        # Not of a method, which would keep the walk's large arrays alive in a cycle.
        self.growth = cache(partial(_growth, walk, seed))

    def lyapunov(self, lr: float) -> WithError:
        return WithError(*self.growth(lr, 0.0, False)[:2])

    def index(self, lr: float, highest: float = math.inf) -> WithError | float:
        """α for a negative Lyapunov exponent, or just a lower bound where it is out of reach."""
        rungs = [s for s in _RUNGS if s <= highest]
        # Growth rises with s, so the top rung alone can show that none below holds the root.
        is_light = self._kinked and self.growth(lr, rungs[-1], True).rate < 0
        for low, high in () if is_light else zip([0.0, *rungs], rungs, strict=False):
            if self.growth(lr, high, True).rate > 0:
                root, reliable = self._root(partial(self.growth, lr), low, high, 0.2)
                if reliable and 0 < root.value < 1.3 * high:
                    return root
                rungs = [s for s in rungs if s < high]
                break
        for s in reversed(rungs):
            growth = self.growth(lr, s, False)
            if growth.reliable and growth.rate + 3 * growth.error < 0:
                return s
        return 0.0

    def lr_where_growth_stops(self, s: float, guess: float) -> WithError:
        """The step size at which k(s) = 1: s = 2 for infinite variance, and 0 for divergence."""

        def growth(lr: float, pilot: bool) -> Growth:
            return self.growth(lr, s, pilot)

        low = guess
        for _ in range(12):
            if growth(low, True).rate >= 0:
                low /= 2
            elif growth(2 * low, True).rate < 0:
                low *= 2
            else:
                return self._root(growth, low, 2 * low, 0.05)[0]
        return WithError(math.nan, math.nan)


def _growth(walk: Walk, seed: int, lr: float, s: float, pilot: bool) -> Growth:
    count = max(64, walk.particles // 10) if pilot else walk.particles
    rng = np.random.default_rng(seed)
    state = walk.start(rng, lr, s, count)
    logs, surprise, concentration = np.zeros((3, walk.steps))
    for step in range(walk.steps):
        state, square, expected, odds = walk.step(state, lr, step)
        surprise[step] = 0 if expected is None else (odds * square - expected).mean()
        chosen = np.arange(count)
        if s == 0:
            logs[step] = np.log(square).mean() / 2
        else:
            weight = odds * square ** (s / 2)
            logs[step] = math.log(weight.mean()) / s
            concentration[step] = weight @ weight / weight.sum() ** 2
            chosen = _resample(weight, rng)
        state = walk.select(state, chosen, square[chosen] ** -0.5)

    logs, surprise = logs[walk.burn_in :], surprise[walk.burn_in :]
    if surprise.var():  # a control variate: its mean is 0, and at large d it is all the noise
        logs = logs - surprise * np.cov(logs, surprise)[0, 1] / surprise.var(ddof=1)
    means = logs.reshape(TIME_BATCHES, -1).mean(axis=1)
    reliable = bool(concentration.mean() - 1 / count < _MOST_CONCENTRATION)
    return Growth(means.mean(), means.std(ddof=1) / math.sqrt(TIME_BATCHES), reliable)


def _root(
    growth: Callable[[float, bool], Growth], low: float, high: float, width: float
) -> tuple[WithError, bool]:
    """A small pilot population finds the root and the slope; the full one corrects it."""

    def pilot(x: float) -> float:
        return growth(x, True).rate

    x = low if pilot(low) >= 0 else scipy.optimize.brentq(pilot, low, high, xtol=width * high / 10)
    left, right = max(x - width * high, 0), x + width * high
    slope = (pilot(right) - pilot(left)) / (right - left)
    for _ in range(3):
        full = growth(x, False)
        correction = full.rate / slope
        x = max(x - correction, x / 4)
        if abs(correction) < width * high / 4:
            break
    return WithError(float(x), float(abs(full.error / slope))), full.reliable and slope > 0


def _bracketed_root(
    growth: Callable[[float, bool], Growth], low: float, high: float, width: float
) -> tuple[WithError, bool]:
    """The pilot only says where to look: the full population is tried on both sides of the root."""

    def pilot(x: float) -> float:
        return growth(x, True).rate

    def between(left: float, right: float) -> tuple[float, float]:
        slope = (growth(right, False).rate - growth(left, False).rate) / (right - left)
        return left - growth(left, False).rate / slope, slope

    x = low if pilot(low) >= 0 else scipy.optimize.brentq(pilot, low, high, xtol=width * high / 8)
    x = x or width * high
    below = growth(x, False).rate < 0
    for doubling in range(6):
        other = x * (1 + 0.4 * width * 2**doubling) ** (1 if below else -1)
        if (growth(other, False).rate < 0) != below:
            break
        x = other
    else:
        return WithError(math.nan, math.nan), False
    left, right = sorted((x, other))
    first, slope = between(left, right)
    middle = float(np.clip(first, (4 * left + right) / 5, (left + 4 * right) / 5))
    full = growth(middle, False)
    root = (between(middle, right) if full.rate < 0 else between(left, middle))[0]
    # The last correction stands for what the kink still hides.
    return WithError(float(root), math.hypot(full.error / slope, root - first)), full.reliable


def _resample(weight: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Systematic resampling: each particle is copied its expected number of times, rounded."""
    edges = np.cumsum(weight)
    edges = np.minimum(edges / edges[-1] * len(weight) + rng.random(), len(weight)).astype(int)
    return np.repeat(np.arange(len(weight)), np.diff(edges, prepend=0))
