"""The index where there is no formula: the root of Kesten's k(s) = lim (E ‖Aₙ⋯A₁z‖ˢ)^(1/n) = 1.

A population of unit vectors z takes a step each, is weighted by ‖Az‖ˢ and resampled; log k(s) is
the mean over steps of the log of the mean weight.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import scipy

from relutail.gate.inputs import input_law
from relutail.gate.options import Cell
from relutail.theory.batches import Batches, GaussianBatches, SampledBatches, gated_by_label

_RUNGS = (2.0, 3.0, 4.5, 6.5, 10.0)
_TIME_BATCHES = 20
# Above this mean of Σ (share of the weight)², k(s) rests on batches too rare to have been drawn.
_MOST_CONCENTRATION = 0.01


class WithError(NamedTuple):
    value: float
    error: float  # one standard error


class Growth(NamedTuple):
    rate: float  # log k(s) / s, which rises with s and is the Lyapunov exponent at 0
    error: float
    reliable: bool


class Population:
    """Particles for one cell, at any step size."""

    def __init__(self, cell: Cell, teacher_norm: float) -> None:
        self.cell = cell
        relaxation = 1 / (1 - cell.momentum) + (1 / cell.lr if gated_by_label(cell) else 0)
        self.burn_in = int(np.clip(6 * relaxation, 40, 400))
        self.settled = self.burn_in >= 3 * relaxation
        self.steps = self.burn_in + _TIME_BATCHES * 18
        source = GaussianBatches if cell.inputs == "normal" else SampledBatches
        self.batches: Batches = source(cell, teacher_norm, self.steps)
        self.growth = cache(self._growth)

    def lyapunov(self) -> WithError:
        return WithError(*self.growth(self.cell.lr, 0.0, False)[:2])

    def index(self) -> WithError | float:
        """α for a negative Lyapunov exponent, or just a lower bound where it is out of reach."""
        lr = self.cell.lr
        # Beyond a quarter of the inputs' own index, the weights have no variance.
        rungs = [s for s in _RUNGS if s <= input_law(self.cell.inputs).tail_index / 4]
        for low, high in zip([0.0, *rungs], rungs, strict=False):
            if self.growth(lr, high, True).rate > 0:
                root, reliable = _root(lambda s, pilot: self.growth(lr, s, pilot), low, high, 0.2)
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
                return _root(growth, low, 2 * low, 0.05)[0]
        return WithError(math.nan, math.nan)

    def _growth(self, lr: float, s: float, pilot: bool) -> Growth:
        """The state is the velocity v and the slow part q = e − v β / (1 − β) of the error."""
        batches, beta = self.batches, self.cell.momentum
        # At ηL = 1 exactly, a batch with no open gate would leave a particle with no direction.
        decay = self.cell.weight_decay * (1 + 1e-12 * (lr * self.cell.weight_decay == 1))
        count = max(64, batches.particles // 10) if pilot else batches.particles
        rng = np.random.default_rng(self.cell.seed)
        slow, velocity = self._first(rng, lr, count), np.zeros((batches.coordinates, count))
        logs, surprise, concentration = np.zeros((3, self.steps))
        for step in range(self.steps):
            error = slow + beta / (1 - beta) * velocity if beta else slow
            expected = self._expected_square(lr, slow, velocity, error)
            gradient = batches.gradient(error, step)
            gradient = gradient + decay * error if decay else gradient
            slow = slow - lr / (1 - beta) * gradient
            velocity = beta * velocity + lr * gradient if beta else velocity
            square = _dots(slow, slow) + _dots(velocity, velocity)
            surprise[step] = 0 if expected is None else (square - expected).mean()
            chosen = np.arange(count)
            if s == 0:
                logs[step] = np.log(square).mean() / 2
            else:
                weight = square ** (s / 2)
                logs[step] = math.log(weight.mean()) / s
                concentration[step] = weight @ weight / weight.sum() ** 2
                chosen = _resample(weight, rng)
            shrink = square[chosen] ** -0.5
            slow = slow.take(chosen, axis=1) * shrink
            velocity = velocity.take(chosen, axis=1) * shrink if beta else velocity
            batches.compact(slow, velocity)

        logs, surprise = logs[self.burn_in :], surprise[self.burn_in :]
        if surprise.any():  # a control variate: its mean is 0, and at large d it is all the noise
            logs = logs - surprise * np.cov(logs, surprise)[0, 1] / surprise.var(ddof=1)
        means = logs.reshape(_TIME_BATCHES, -1).mean(axis=1)
        reliable = bool(concentration.mean() - 1 / count < _MOST_CONCENTRATION)
        return Growth(means.mean(), means.std(ddof=1) / math.sqrt(_TIME_BATCHES), reliable)

    def _first(self, rng: np.random.Generator, lr: float, count: int) -> np.ndarray:
        first = rng.standard_normal((self.batches.coordinates, count))
        if self.cell.inputs == "normal":
            # Near the settled law: the error decays fastest along the teacher.
            d = self.cell.d
            first[0] *= math.sqrt(min(1 / d, lr / self.cell.b))
            first[1], first[2:] = d > 1, 0
        return first / np.sqrt(_dots(first, first))

    def _expected_square(
        self, lr: float, slow: np.ndarray, velocity: np.ndarray, error: np.ndarray
    ) -> np.ndarray | None:
        """E ‖Az‖² for each unit z, where the inputs' moments are known."""
        moments, b, beta = self.batches.moments, self.cell.b, self.cell.momentum
        if moments is None:
            return None
        second, fourth = (np.repeat(pair, [1, len(error) - 1]) for pair in moments)
        mean = second[:, None] * error
        mean_square = (fourth + (b - 1) * second**2) / b @ error**2
        if decay := self.cell.weight_decay:
            mean_square += decay * _dots(error, 2 * mean + decay * error)
            mean += decay * error
        rate = lr / (1 - beta)
        square = _dots(slow, slow - 2 * rate * mean) + rate**2 * mean_square
        if beta:
            square += _dots(velocity, beta**2 * velocity + 2 * beta * lr * mean)
            square += lr**2 * mean_square
        return square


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


def _resample(weight: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Systematic resampling: each particle is copied its expected number of times, rounded."""
    edges = np.cumsum(weight)
    edges = np.minimum(edges / edges[-1] * len(weight) + rng.random(), len(weight)).astype(int)
    return np.repeat(np.arange(len(weight)), np.diff(edges, prepend=0))


def _dots(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    return np.einsum("in,in->n", u, v)
