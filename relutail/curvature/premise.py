"""Whether the quadratic model holds: how far the minimum is, and how far the curvature lasts."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from relutail.adapters.model import Model
from relutail.adapters.products import Products
from relutail.curvature.second_moment import SecondMoment
from relutail.curvature.sharpness import Spectrum
from relutail.notes import Note

_CHANGED = 0.3  # the relative change in curvature that ends the quadratic model
_MISMATCHED = 0.15
_NUDGE = 1e-4  # of the weights' norm, or of a step of SGD
_NOISE_BATCH, _NOISE_BATCHES = 32, 16
_TRUSTED = 0.01  # of the sharpness: a Newton step is taken only where curvature is above this


class Premise(NamedTuple):
    newton_drop: float  # the share of the loss that a Newton step would remove; 0 if it is tiny
    newton_change: float  # of the curvature, after that step
    reach: float  # the η / (b (1 − β)) at which SGD's own spread changes the curvature
    mismatch: float  # between the Hessian and differences of the gradient

    @property
    def describes_sgd(self) -> bool:
        return not self.mismatch > _MISMATCHED

    def notes(self) -> list[Note]:
        found = []
        if not self.describes_sgd:
            text = (
                f"The Hessian misses {min(self.mismatch, 9.99):.0%} of the gradient's real change, "
                "so it does not describe SGD, and no index or step size is given. stop_gradient "
                "and detach() do this, and so do kinks that many examples sit on."
            )
            found.append(Note(text, "warning"))
        if self.newton_change > _CHANGED:
            text = (
                "params are far from a minimum: a Newton step changes the curvature by "
                f"{min(self.newton_change, 9.99):.0%}. The figures are for this point only."
            )
            found.append(Note(text, "warning"))
        elif self.newton_drop > 0.1:
            text = (
                f"params are far from a minimum: a Newton step would remove {self.newton_drop:.0%} "
                "of the loss. The curvature is much the same after it."
            )
            found.append(Note(text))
        return found


def dead_weights(model: Model, spectrum: Spectrum) -> list[Note]:
    """If a network's ReLUs have all died, only its last bias is left, which is very stable."""
    ends = np.cumsum([math.prod(shape) for shape in model.shapes])
    dead = [part.size for part in np.split(spectrum.live, ends[:-1]) if not part.any()]
    text = (
        f"The model's gradients are gone: {len(dead)} of its {len(ends)} arrays, with "
        f"{sum(dead) / model.size:.0%} of the weights, have no gradient and no curvature on any "
        "example, as when every ReLU has died. The figures are for the weights that are left, and "
        "say nothing of a healthy model."
    )
    return [Note(text, "warning")] * (sum(dead) > model.size / 2)


def examine(
    products: Products,
    rows: np.ndarray,
    spectrum: Spectrum,
    moment: SecondMoment,
    directions: np.ndarray,
    pull: np.ndarray,
    heats: tuple[float, float],
    rng: np.random.Generator,
) -> Premise:
    """`heats` are the least and the greatest η / (b (1 − β)) that will be asked about, and
    `pull` is weight decay's part of the gradient."""
    unit, weights = spectrum.top.value, products.weights()
    trusted = moment.curvatures > _TRUSTED * moment.curvatures.max()
    modes = moment.modes[:, trusted].T.astype(products.dtype) @ directions
    curvatures = unit * moment.curvatures[trusted]
    vector = modes[-4:].sum(axis=0)
    here = products.batch(rows, vector).product.astype(float)
    scale = max(float(np.linalg.norm(here)), unit)

    def change(shift: np.ndarray) -> float:
        there = products.batch(rows, vector, shift.astype(products.dtype) @ modes).product
        found = float(np.linalg.norm(there - here) / scale)
        return found if math.isfinite(found) else math.inf

    slope = modes @ (spectrum.gradient + pull)
    step = -slope / curvatures
    is_tiny = np.linalg.norm(step) <= 0.01 * np.linalg.norm(weights)
    drop = 0.0 if is_tiny else -slope @ step / 2 / max(abs(spectrum.loss), -slope @ step / 2)

    # At heat h, a mode of curvature λ in which examples' gradients have variance c has h c / 2λ.
    batches = rng.choice(rows, (_NOISE_BATCHES, _NOISE_BATCH))
    slopes = np.array([modes @ products.batch(batch, None).gradient for batch in batches], float)
    spread = np.sqrt(_NOISE_BATCH * slopes.var(axis=0, ddof=1) / (2 * curvatures))
    spread *= rng.choice([-1, 1], len(spread))
    reach = _largest(lambda heat: change(spread * heat**0.5) <= _CHANGED, *heats)

    mismatch = 0.0
    if products.model.epsilon < 1e-6:  # in coarser floats a difference is round-off
        nudge = _NUDGE * (np.linalg.norm(weights) + np.linalg.norm(slopes) / unit or 1)
        one, other = (products.batch(rows, None, s * nudge * vector).gradient for s in (1, -1))
        missed = modes @ ((one - other) / (2 * nudge) - here)
        mismatch = float(np.linalg.norm(missed) / scale)
    return Premise(float(drop), change(step), reach, mismatch)


def _largest(holds: Callable[[float], bool], low: float, high: float) -> float:
    """Up to where it holds, within a factor of 2: 0 if not at `low`, and infinite if at `high`."""
    if holds(high):
        return math.inf
    if low == high or not holds(low):
        return 0.0
    while high > 4 * low:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if holds(middle) else (low, middle)
    return math.sqrt(low * high)
