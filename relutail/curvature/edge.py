"""What the curvature says of one step size and batch size, and the notes that go with it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from relutail.curvature.folding import folded
from relutail.curvature.rare import RareBatches
from relutail.curvature.subspace import Subspace
from relutail.curvature.walk import CurvatureWalk
from relutail.notes import Note
from relutail.theory.particles import Population, WithError

_DIRECTIONS = 64  # for the particles
_TOO_UNSURE, _TOO_FOLDED = 0.03, 0.5
_FINITE_RUN = 0.003  # so near lr_diverges, growth is too slow for a run of particles to see
_FAR = 0.25  # in e-folds of η from α = 2: further off, the fast directions alone decide
_TRUSTED_INDEX = 3.0  # near 2, the exact second moment corrects for batches that were not drawn

_DIVERGES = (
    "The Lyapunov exponent is positive: SGD leaves this minimum, and has no stationary law here. "
    "The real model may settle at a flatter one."
)
_MAY_DIVERGE = "The Lyapunov exponent is within two standard errors of 0: SGD may leave."
_RARE = (
    "Rare batches, which hold one sharp example several times, would alone give α ≈ {:.2g}. "
    "Particles do not draw them."
)
SLOW = (
    "A negative Lyapunov exponent is that of the slowest direction followed. The model has flatter "
    "ones, which bring its own nearer to 0."
)


@dataclass(frozen=True)
class Edge:
    """None means undefined; `notes` says why. Fields ending in `_error` are standard errors."""

    lr: float
    b: int
    alpha: float | None = None
    alpha_error: float | None = None
    alpha_above: float | None = None
    lyapunov: float | None = None
    lyapunov_error: float | None = None
    lr_infinite_variance: float | None = None
    lr_infinite_variance_error: float | None = None
    lr_diverges: float | None = None
    lr_diverges_error: float | None = None
    sharpness: float | None = None
    sharpness_error: float | None = None
    batch_sharpness: float | None = None
    batch_sharpness_error: float | None = None
    directions: int = 0
    notes: tuple[str, ...] = ()


def as_fields(**estimates: WithError) -> dict[str, Any]:
    return {
        name + suffix: float(number)
        for name, pair in estimates.items()
        for suffix, number in zip(("", "_error"), pair, strict=True)
        if math.isfinite(pair.value)
    }


class AtBatchSize:
    """The particles for one batch size, which every step size shares."""

    def __init__(
        self, subspace: Subspace, b: int, unit: float, size: int, effort: float, seed: int
    ) -> None:
        """`unit` is the sketch's, and `size` counts the model's parameters."""
        moment, critical = subspace.moment, subspace.criticals[b]
        most = _DIRECTIONS if effort >= 1 else _DIRECTIONS // 2
        small, self._share = folded(moment, critical, most, np.random.default_rng(seed))
        own = small.critical(b) if self._share else critical
        self._walk = CurvatureWalk(small, own, b, effort, seed)
        self._rare = RareBatches(small, b)
        self._population = Population(self._walk, seed, kinked=True)
        # The small model's step sizes are scaled, so that it has α = 2 where the whole one does.
        self._critical, self._scale = own.lr, unit * own.lr / critical.lr
        value, error = subspace.lr_infinite_variance(b)
        self.lr_infinite_variance = WithError(value / unit, error / unit)
        self._unsure = error / value
        # How far the small model may be off, for each e-fold of η away from α = 2.
        pool = math.sqrt(math.log2(2 * b) / self._walk.pool_size)
        self._distortion = math.hypot(min(4 * self._share, 1), own.lr / critical.lr - 1, pool)
        self._slowest, self._beta = unit * moment.curvatures.min(), moment.setting.momentum
        self._has_flat = bool(moment.bath) or len(moment.values) < size
        self._misses_slowest = bool(self._share)
        if self._has_flat and moment.setting.decay:  # which then damps the flat directions too
            self._slowest = min(self._slowest, unit * moment.setting.decay)
            self._has_flat, self._misses_slowest = False, True

    def lr_diverges(self) -> WithError:
        value, error = self._population.lr_where_growth_stops(0.0, self._critical)
        value = max(value, self._critical) if math.isfinite(value) else value
        return WithError(
            value / self._scale,
            math.hypot(error, value * self._off(value), _FINITE_RUN * value) / self._scale,
        )

    def at(self, lr: float) -> tuple[dict[str, Any], list[Note]]:
        own, notes, lyapunov = lr * self._scale, self._warnings(), self._lyapunov(lr)
        found = as_fields(lyapunov=lyapunov)
        # Where the variance is finite, the exponent is negative, however small.
        if own > self._critical and lyapunov.value > -2 * lyapunov.error:
            is_sure = lyapunov.value > 2 * lyapunov.error
            return found, [*notes, Note(_DIVERGES if is_sure else _MAY_DIVERGE)]
        notes += [Note(SLOW)] * self._has_flat
        if own > self._critical and (self._misses_slowest or self._decays(lr) < 3):
            found = as_fields(lyapunov=max(lyapunov, self._slowest_decay(lr)))
        index, ceiling = self._population.index(own), self._rare.index(own)
        if isinstance(index, WithError) and index.value < max(1.15 * ceiling, _TRUSTED_INDEX):
            return found | as_fields(alpha=self._with_model_error(index, own)), notes
        above = index.value if isinstance(index, WithError) else index
        if ceiling < above:
            above = math.floor(ceiling * 0.75)
            notes.append(Note(_RARE.format(ceiling)))
        above = max(above, 2.0) if own < self._critical else above
        notes.append(Note(f"α is above {above:g}: particles cannot resolve higher moments."))
        return found | {"alpha_above": float(above)}, notes

    def _lyapunov(self, lr: float) -> WithError:
        own = lr * self._scale
        if own > self._critical:
            return self._widened(self._population.lyapunov(own), self._shift(own, 0.0))
        if self._misses_slowest:
            return self._slowest_decay(lr)
        found = self._population.lyapunov(own)
        noise = max((own / self._critical) ** 8, 0.1)  # which moves the rate only near α = 2
        return self._widened(found, noise * found.value / (2 + 2 * self._decays(lr) ** 2))

    def _decays(self, lr: float) -> float:
        """The slowest direction's e-folds in a run of particles, which needs several to settle."""
        return lr * self._slowest * self._walk.steps / (1 - self._beta)

    def _slowest_decay(self, lr: float) -> WithError:
        """The slowest direction sets a negative exponent, though the particles may not see it.
        Noise can slow its decay to nothing, so the error is as large as the rate."""
        roots = np.roots([1, lr * self._slowest - 1 - self._beta, self._beta])
        rate = -abs(math.log(abs(roots).max() or 1e-30))
        return WithError(rate, -rate)

    def _off(self, lr: float) -> float:
        """The relative error of a step size, beyond the particles' own."""
        distance = min(abs(math.log(lr / self._critical)), _FAR)
        return math.hypot(self._unsure, self._distortion * distance)

    def _shift(self, lr: float, s: float, pilot: bool = True) -> float:
        """What that error does to the growth."""
        here, there = (self._population.growth(lr * f, s, pilot).rate for f in (1, 1.03))
        return self._off(lr) * (there - here) / math.log(1.03)

    def _with_model_error(self, index: WithError, lr: float) -> WithError:
        """The same error, through the growth's slope in s: past the root, clear of any kink."""
        s = 1.15 * index.value
        for pilot in True, False:
            here, there = (self._population.growth(lr, s + d, pilot) for d in (0, 0.5))
            if there.rate - here.rate > there.error:
                break
        shift = abs(self._shift(lr, s, pilot)) * 0.5 / max(there.rate - here.rate, 1e-12)
        return self._widened(index, min(shift, index.value))

    @staticmethod
    def _widened(estimate: WithError, by: float) -> WithError:
        return WithError(estimate.value, math.hypot(estimate.error, by))

    def _warnings(self) -> list[Note]:
        notes = []
        if self._unsure > _TOO_UNSURE:
            text = (
                f"Too few directions were kept: lr_infinite_variance was still moving by "
                f"{self._unsure:.0%}, and is likely too high. Give model.predict more directions, "
                "or use fewer examples."
            )
            notes.append(Note(text, "warning"))
        if self._share > _TOO_FOLDED:
            text = (
                f"The particles follow too few directions: {self._share:.0%} of the curvature lies "
                "in others. α may fall more steeply with lr than is shown, and lr_diverges lie "
                "nearer to lr_infinite_variance."
            )
            notes.append(Note(text, "warning"))
        if not self._walk.settled:
            notes.append(Note("The particles settle slowly here: the errors may be too small."))
        return notes
