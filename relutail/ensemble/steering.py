"""After each stretch: carry on, refit the window, move up to the next, or end the climb."""

import math

import numpy as np

from relutail.ensemble import curve, judging, reading
from relutail.ensemble.ladder import ROUNDS_A_STRETCH, STRETCHES_TO_SPREAD, End, Ladder
from relutail.ensemble.windows import (
    BINS,
    CEILING_BINS,
    PLAIN,
    Measured,
    Window,
    fitted,
    overlap,
    rounds_to_settle,
)

DECADES = 8  # past the median, that a power law must span
_LONGEST_PLAIN = 64  # stretches
_MOST_REFITS, _MOST_DOUBLINGS = 5, 3
_SCATTERS = 0.3, 0.3, 0.6, math.inf  # above which a window is run twice as long, by its doublings
_FEWEST_STRETCHES_A_HALF = 6
_FEWEST_BINS = 12  # that a window must add up to, or the climb would not advance
_NARROWED = 0.75  # of the last window's width; above a half, so that a halved window counts
_STEEPEST = 2.5  # nats a bin
_MISMATCH_SCORE, _MISMATCH_NATS = 4.0, 0.5


def steer(
    ladder: Ladder,
    log_mass: np.ndarray,
    square_rise: float,
    level: np.ndarray,
    beyond: float,
    leap: float = 0.0,
    leaps_are_met: bool = False,
) -> None:
    """Take in a stretch. A new `ladder.window` has no tallies."""
    if ladder.window == PLAIN:
        _after_plain_steps(ladder, level, beyond)
        return
    ladder.tallies.append(log_mass)
    window, count = ladder.window, len(ladder.tallies)
    step_rise = max(math.sqrt(square_rise / window.period), 1e-2) * window.width
    if count == 1 and ladder.refits < 2:
        better = fitted(
            window.low, window.floor, window.width, ladder.slope, step_rise, leaps_are_met
        )
        if better.width < 0.8 * window.width or not 0.7 < better.period / window.period < 1.5:
            _refit(ladder, better)
            return

    settling = rounds_to_settle(ladder.slope * window.width, square_rise) / ROUNDS_A_STRETCH
    half = max(_FEWEST_STRETCHES_A_HALF, math.ceil(0.75 * settling)) << ladder.doublings
    burn_in = (STRETCHES_TO_SPREAD + math.ceil(settling)) << ladder.doublings
    if count == 4 and ladder.refits < _MOST_REFITS:
        _narrow_if_steep(ladder, step_rise)
    elif count >= burn_in + 2 * half:
        _conclude(ladder, half, square_rise, step_rise, leap, leaps_are_met)


def _after_plain_steps(ladder: Ladder, level: np.ndarray, beyond: float) -> None:
    """Wait until the body stays where it is, and lay the first window over it."""
    low, lower, median, upper, high = np.quantile(
        level.astype(float), [0.1, 0.25, 0.5, 0.75, 0.9], method="lower"
    ).tolist()
    ladder.medians.append(median)
    count = len(ladder.medians)
    change = median - ladder.medians[(count - 1) // 2]
    if not math.isfinite(low):
        ladder.end = End.FALLING
    elif high == low:
        ladder.end = End.TOO_STEEP if count == _LONGEST_PLAIN else End.NOT_YET
    elif count > 1 and abs(change) <= 0.25 * (upper - lower):
        ladder.goal = max(median + DECADES * math.log(10), beyond)
        width = min((high - low) / 10, 1.0)
        ladder.slope = 0.3 / width
        ladder.window = Window(low, width, 1, -math.inf, low + BINS * width)
    elif count == _LONGEST_PLAIN:
        ladder.end = End.RISING if change > 0 else End.FALLING


def _refit(ladder: Ladder, window: Window) -> None:
    ladder.window, ladder.tallies = window, []
    ladder.refits += 1


def _narrow_if_steep(ladder: Ladder, step_rise: float) -> None:
    window, shares = ladder.window, ladder.shares(2)
    mean = shares.mean(axis=0)
    # The bins that hold a window's worth of nats, if they were no steeper than they should be.
    reach = int(np.flatnonzero(mean > mean.max() * math.exp(-_STEEPEST * BINS / 2))[-1]) + 1
    if reach <= BINS // 2:
        width = window.width * max(reach, 4) / BINS
        ladder.slope = max(ladder.slope, 1 / width)
        _refit(ladder, fitted(window.low, window.floor, width, ladder.slope, step_rise))


def _conclude(
    ladder: Ladder,
    half: int,
    square_rise: float,
    step_rise: float,
    leap: float,
    leaps_are_met: bool,
) -> None:
    window, first = ladder.window, ladder.window.first_compared
    shares, halves = ladder.shares(2 * half, first), ladder.halves(half)
    bins = judging.readable_bins(shares, first, stairs=leaps_are_met)
    top, below = window.edge(bins), ladder.measured[-1].top if ladder.measured else window.low
    earlier, later = judging.by_bin(halves, first)
    moved = judging.movement(earlier, later, first, max(bins, 4))
    behind = top < below + 2 * window.width
    # Narrowed for a wall, a window may end below the last one. It then takes over part of that.
    handover = max([window.edge(BINS // 2), *(one.top for one in ladder.measured[-2:-1])])
    narrowed = any(window.width < _NARROWED * one.window.width for one in ladder.measured[-1:])
    takes_over = behind and narrowed and top > handover + 4 * window.width
    short = bins < _FEWEST_BINS or (behind and not takes_over)
    scatter = math.inf if short else judging.scatter(shares)[bins // 2 : bins].mean()
    if not ladder.measured and _has_sunk(ladder, shares):
        ladder.end = End.FALLING
    elif moved and ladder.doublings == _MOST_DOUBLINGS:
        if moved == ladder.moved:
            ladder.end = End.RISING if moved > 0 else End.FALLING
        else:  # a rare jump can look like a drift, but not twice running
            del ladder.tallies[-2 * half :]
    elif moved or scatter > _SCATTERS[ladder.doublings]:
        ladder.doublings += 1
    elif short:
        ladder.end = End.TOO_STEEP
    else:
        before = ladder.measured.copy()
        if takes_over:
            ladder.measured[-1] = before[-1]._replace(top=handover + window.width)
        ladder.measured.append(Measured(window, top, halves))
        if not leaps_are_met and _leaps(ladder):
            ladder.measured, ladder.end = before, End.LEAPS
        elif reading.is_far_enough(ladder):
            ladder.end = End.FAR_ENOUGH
        else:
            back = max(overlap(square_rise), min(round(leap / window.width), 5 * bins // 7))
            _move_up(ladder, shares, bins, min(back, bins - 4), step_rise, leaps_are_met)
    ladder.moved = moved


def _has_sunk(ladder: Ladder, shares: np.ndarray) -> bool:
    """Whether most of the first window's weight has gone below it."""
    return bool(shares[:, 1:].sum() <= judging.by_bin(ladder.tallies[0])[:, 1:].sum() / 3)


def _leaps(ladder: Ladder) -> bool:
    if len(ladder.measured) < 2:
        return False
    (rows,) = curve.mismatches(ladder.measured[-2:])
    return bool(abs(rows[0]) > max(_MISMATCH_SCORE * curve.error_of(rows), _MISMATCH_NATS))


def _move_up(
    ladder: Ladder, shares: np.ndarray, bins: int, back: int, step_rise: float, leaps_are_met: bool
) -> None:
    old = ladder.window
    floor = old.edge(bins - back)
    ladder.slope = judging.nats_a_bin(shares, bins - back, bins) / old.width
    # Where the last window was not read to its end, a wider one would be no better.
    widest = old.width * (2 if bins == BINS - CEILING_BINS else 1)
    slope = min(abs(ladder.slope), 2 / old.width)
    ladder.window = fitted(floor, floor, widest, slope, step_rise, leaps_are_met)
    ladder.tallies, ladder.refits, ladder.doublings = [], 0, 0
