"""A series without its warm-up and its trend: the part that has a tail to measure."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from relutail.tails import trend

_EXTREME = 0.003  # the share of values that are so high that they mark a transient
_DENSE = 0.25  # of a transient's values, at least, are that high
_SETTLED = 7  # values, most of which must be back at the trend
_LONGEST_TRANSIENT = 1 / 5  # of the series
_NARROW = 0.08  # of the level: noise that is smaller is measured from the level, and not from 0
_MOST_RISE, _MOST_SPREAD = 650, 25  # e-folds, so that float64 holds their quotient


@dataclass(frozen=True)
class Remainder:
    """Each array has an entry for every magnitude. The trend is `level` and `spread` together."""

    kept: np.ndarray  # False in the warm-up and in other transients
    level: np.ndarray  # the usual magnitude
    spread: np.ndarray  # the usual distance from it, as a share of it; 1 on average
    ratio: np.ndarray  # magnitude / level
    level_moves: bool
    spread_moves: bool
    jumps: tuple[int, ...]
    from_level: bool  # whether `values` are measured from the level, and not from 0

    @property
    def warm_up(self) -> int:
        return int(np.argmax(self.kept))

    @property
    def changes_values(self) -> bool:
        """False if `values` are the magnitudes, in another unit."""
        return self.level_moves or self.spread_moves or self.from_level

    @cached_property
    def values(self) -> np.ndarray:
        """A stationary series, in units of the level."""
        if self.spread_moves or self.from_level:
            return (self.ratio - 1) / self.spread + (not self.from_level)
        return self.ratio


def of(magnitudes: np.ndarray) -> Remainder:
    """`magnitudes` are above 0, and in time order."""
    logs = np.log(magnitudes)
    level_trend = trend.of_level(logs)
    level, start = np.clip(level_trend.values(), logs.min(), logs.max()), level_trend.start
    ratio = np.exp(np.minimum(logs - level, _MOST_RISE))

    spread_trend = trend.of_spread(ratio[start:] - 1)
    log_spread = np.pad(spread_trend.values(), (start, 0), "edge")
    spread = np.exp(np.clip(log_spread - np.median(log_spread), -_MOST_SPREAD, _MOST_SPREAD))
    jumps = level_trend.jumps()
    joints = [*jumps, *(start + jump for jump in spread_trend.jumps())]
    kept = _without_transients((ratio - 1) / spread, start + spread_trend.start, joints)
    return Remainder(
        *(kept, np.exp(level), spread, ratio),
        *(not level_trend.is_flat, not spread_trend.is_flat, tuple(jumps)),
        from_level=bool(
            np.median(log_spread) < np.log(_NARROW) and (start or not level_trend.is_flat)
        ),
    )


def _without_transients(height: np.ndarray, start: int, joints: list[int]) -> np.ndarray:
    """Leave out any high stretch at either end, or beside a jump. It never came, or never went."""
    kept = np.arange(len(height)) >= start
    extreme = np.quantile(height[start:], 1 - _EXTREME)
    longest = int(len(height) * _LONGEST_TRANSIENT)
    for edge in (start, *joints):
        kept[edge : edge + _transient(height[edge:][:longest], extreme)] = False
    for edge in (*joints, len(height)):
        kept[edge - _transient(height[:edge][::-1][:longest], extreme) : edge] = False
    return kept


def _transient(height: np.ndarray, extreme: float) -> int:
    """For how many values a series that starts at an extreme stays above its trend."""
    excess = np.cumsum((height > extreme) - _DENSE)
    if len(height) <= _SETTLED or excess.max() < 0:
        return 0
    high = int(np.argmax(excess)) + 1
    low = np.convolve(height <= 0, np.ones(_SETTLED))[_SETTLED - 1 :]  # among the next few
    return high + int(np.argmax(np.append(low[high:] > _SETTLED / 2, True)))
