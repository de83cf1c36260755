"""The shape of a joined density: its straight end, where that begins, and any cut-off."""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from relutail.ensemble.curve import Density, doubts, error_of, joined, unexplained
from relutail.ensemble.windows import Measured

DECADE = math.log(10)
_SHORTEST = 2 * DECADE  # of a stretch that counts as straight
_BEND = 0.02  # between the slopes of its halves, which the interval then allows for
_WINDOW_BIAS = 0.01  # what floors, ceilings and few slots a bin may leave in a slope
_BEGINS_WITHIN = 0.1
_STEEPENING = 1.1


class Straight(NamedTuple):
    low: float  # the level from which the index is fitted
    alpha: float
    margin: float  # of its 95% interval


def straight_end(ladder: list[Measured], density: Density) -> Straight | None:
    """The index over the longest last stretch whose two halves have one slope, if there is one."""
    first, top = density.edges[0], density.edges[-1]
    for low in np.linspace(first, top, 40):
        if top - low < _SHORTEST:
            return None
        bend = _bend(density, low)
        allowed = _BEND * abs(density.slope(low, top)[0])
        if abs(bend[0]) <= max(allowed, min(2 * error_of(bend), 10 * allowed)):
            break
    # The test passes while some of the bend is left, and that lies in the first third.
    low += (top - low) / 3
    slope, bend = density.slope(low, top), _bend(density, low)
    earlier, later = (joined(ladder, slice(i, i + 1)).slope(low, top) for i in range(2))
    noise = special.stdtrit(len(slope) - 2, 0.975) * error_of(slope)
    floors = _WINDOW_BIAS * abs(slope[0]) + doubts(ladder, np.array([low, top]))[1] / (top - low)
    margin = noise + floors + unexplained(bend) + unexplained(later - earlier)
    return Straight(float(low), float(slope[0]), float(margin))


def beginning(density: Density, straight: Straight) -> float:
    """The level from which the slope over the next e-fold stays within a tenth of the index."""
    span, begins = max(1.0, 1 / straight.alpha), straight.low
    for level in density.edges[density.edges < straight.low][::-1]:
        slope = density.slope(level - span / 2, level + span / 2)
        if abs(slope[0] - straight.alpha) > _BEGINS_WITHIN * straight.alpha + 2 * error_of(slope):
            break
        begins = level
    return float(begins)


def steepens(density: Density) -> bool:
    """Whether the last third of the fall, in nats, is clearly steeper than the third before."""
    fall = -density.log_survival()[0]
    start, middle = np.interp([fall[-1] / 3, 2 * fall[-1] / 3], fall, density.edges)
    before, last = density.slope(start, middle), density.slope(middle, density.edges[-1])
    excess = last - _STEEPENING * before
    return bool(before[0] > 0 and excess[0] > 2 * error_of(excess))


def cut_off(density: Density) -> float | None:
    """The level at which the slope doubles, if it was steady for a decade and then soars."""
    top, fall = density.edges[-1], -density.log_survival()[0]
    levels = np.arange(np.interp(1.0, fall, density.edges), top, 0.125)
    slopes = np.array([density.slope(level - 0.25, level + 0.25)[0] for level in levels])
    decade = round(DECADE / 0.125)
    for stop in range(len(levels) - 1, decade, -1):
        steady = slopes[stop - decade : stop]
        if steady.max() < 1.6 * steady.min():
            after = slopes[stop : stop + 2 * decade] / np.median(steady)
            return float(levels[stop + np.argmax(after > 2)]) if after.max() > 4 else None
    return None


def _bend(density: Density, low: float) -> np.ndarray:
    top = density.edges[-1]
    return density.slope((low + top) / 2, top) - density.slope(low, (low + top) / 2)
