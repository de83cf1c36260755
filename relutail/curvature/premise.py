"""Whether the quadratic model holds: how far the minimum is, and how far the curvature lasts."""

import math
from typing import NamedTuple

import numpy as np

from relutail.adapters.products import Products
from relutail.curvature.second_moment import SecondMoment
from relutail.curvature.sharpness import Spectrum

_CHANGED = 0.3  # the relative change in curvature that ends the quadratic model
_NOISE_BATCH, _NOISE_BATCHES = 32, 16
_TRUSTED = 0.01  # of the sharpness: a Newton step is taken only where curvature is above this


class Premise(NamedTuple):
    newton_drop: float  # the share of the loss that a Newton step would remove; 0 if it is tiny
    newton_change: float  # of the curvature, after that step
    reach: float  # the η / (b (1 − β)) at which SGD's own spread changes the curvature

    @property
    def moves(self) -> bool:
        return self.newton_change > _CHANGED


def examine(
    products: Products,
    rows: np.ndarray,
    spectrum: Spectrum,
    moment: SecondMoment,
    directions: np.ndarray,
    heats: tuple[float, float],
    rng: np.random.Generator,
) -> Premise:
    """`heats` are the least and the greatest η / (b (1 − β)) that will be asked about."""
    unit, weights = spectrum.top.value, products.weights()
    trusted = moment.curvatures > _TRUSTED * moment.curvatures.max()
    modes = moment.modes[:, trusted].T.astype(products.dtype) @ directions
    curvatures = unit * moment.curvatures[trusted]
    vector = modes[-4:].sum(axis=0)
    here = np.float64(products.batch(rows, vector).product)

    def change(shift: np.ndarray) -> float:
        there = products.batch(rows, vector, shift.astype(products.dtype) @ modes).product
        found = float(np.linalg.norm(there - here) / max(np.linalg.norm(here), unit))
        return found if math.isfinite(found) else math.inf

    slope = modes @ (spectrum.gradient + unit * moment.setting.decay * weights)
    step = -slope / curvatures
    is_tiny = np.linalg.norm(step) <= 0.01 * np.linalg.norm(weights)
    drop = 0.0 if is_tiny else -slope @ step / 2 / max(abs(spectrum.loss), -slope @ step / 2)

    # At heat h, a mode of curvature λ in which examples' gradients have variance c has h c / 2λ.
    batches = rng.choice(rows, (_NOISE_BATCHES, _NOISE_BATCH))
    slopes = np.array([modes @ products.batch(batch, None).gradient for batch in batches], float)
    spread = np.sqrt(_NOISE_BATCH * slopes.var(axis=0, ddof=1) / (2 * curvatures))
    spread *= rng.choice([-1, 1], len(spread))
    heat, reach = heats[1], math.inf
    for _ in range(6):
        if (found := change(spread * heat**0.5)) <= _CHANGED:
            # For a small shift the change goes as the root of the heat.
            reach = min(reach, heat * (_CHANGED / max(found, 1e-3)) ** 2)
            break
        reach = heat / 2
        if heat <= heats[0]:
            break
        heat = max(heat / 4, heats[0]) if heat < 256 * heats[0] else (heat * heats[0]) ** 0.5
    return Premise(float(drop), change(step), reach)
