"""What the user passed, reduced to sorted magnitudes. Order, sign and unit are forgotten here."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from relutail.checks import InputError

TAILS = ("both", "right", "left")
FEWEST_VALUES, FEWEST_CUTS = 30, 5
MAX_VALUES = 100_000_000
# Values this close, in log, are one value: a change of unit must not make or break a tie.
_SAME = 1e-11


@dataclass(frozen=True)
class Sample:
    rows: np.ndarray  # (n,) or (n, d), finite, as given
    tail: str
    dropped: int  # rows that held a NaN
    magnitudes: np.ndarray  # positive and descending: the chosen tail, without zeros
    clipped: int  # how many of them lie at or beyond a pile-up at a maximum

    @cached_property
    def logs(self) -> np.ndarray:
        """log(magnitude / largest magnitude)."""
        logs = np.log(self.magnitudes)
        return logs - logs[:1]

    @cached_property
    def cuts(self) -> np.ndarray:
        """Every k that splits no tie: the k largest all exceed the rest. Ascending."""
        cuts = np.flatnonzero(self.logs[:-1] - self.logs[1:] > _SAME) + 1
        return cuts[cuts >= self.clipped]

    def tied(self, k: np.ndarray | int) -> np.ndarray:
        """Whether the value that follows the k largest is repeated."""
        after = np.minimum(k + 1, len(self.logs) - 1)
        return (after > k) & (self.logs[k] - self.logs[after] <= _SAME)

    def coarseness(self, k: np.ndarray) -> np.ndarray:
        """The log gap under the k largest where it is due to rounding, and otherwise 0."""
        return self.tied(k) * (self.logs[k - 1] - self.logs[k])

    def threshold(self, k: np.ndarray | int) -> np.ndarray:
        """The threshold under the k largest, for k among `cuts`: the next value.

        If that value is tied, it stands for an interval that was rounded to it, and the threshold
        is the upper end of that interval.
        """
        above, below = self.magnitudes[k - 1], self.magnitudes[k]
        return np.where(self.tied(k), below + (above - below) / 2, below)

    def log_threshold(self, k: np.ndarray) -> np.ndarray:
        """The same, in the units of `logs`."""
        return np.log(self.threshold(k)) - np.log(self.magnitudes[:1])

    @cached_property
    def step(self) -> float | None:
        """The largest step of which all magnitudes are multiples, the least at most 10⁶ of it."""
        if len(self.cuts) == 0:
            return None
        least = self.magnitudes[-1]
        # A larger ratio has too few digits left to show a remainder.
        ratios = self.magnitudes[self.magnitudes / 1e8 < least][::-1] / least
        steps = 1
        while True:
            multiples = ratios * steps
            off_grid = np.abs(multiples - np.round(multiples)) > 1e-13 * multiples
            if not off_grid.any():
                return float(least / steps) if ratios[-1] > 1 + _SAME else None
            first = Fraction(multiples[np.argmax(off_grid)]).limit_denominator(10**6 // steps)
            if first.denominator == 1:
                return None
            steps *= first.denominator


def prepare(x: Any, tail: str) -> Sample:
    """Check `x`, drop its missing rows and sort the magnitudes in the chosen tail."""
    given = _as_floats(x)
    missing = np.isnan(given) if given.ndim == 1 else np.isnan(given).any(axis=1)
    rows = given[~missing]  # a copy, so that later changes to `x` change nothing here
    if len(rows) == 0:
        raise InputError("There are no numbers in the data, so there is nothing to estimate.")
    if rows.ndim == 2:
        if tail != "both":
            raise InputError(f"Vectors have no {tail} tail, only norms. Leave tail out.")
        magnitudes, limit = _norms(rows), math.inf
    else:
        magnitudes, limit = _one_or_both_tails(rows, tail)
    magnitudes = np.sort(magnitudes[magnitudes > 0])[::-1].copy()
    limit = min(limit, _pile_up(magnitudes))
    clipped = int(np.count_nonzero(magnitudes >= limit * (1 - _SAME)))
    return Sample(rows, tail, int(missing.sum()), magnitudes, clipped)


def _as_floats(x: Any) -> np.ndarray:
    try:
        if hasattr(x, "to_numpy") and hasattr(x, "isna"):  # pandas has more gaps than NaN
            x = np.where(x.isna(), None, x) if x.isna().any(axis=None) else x.to_numpy()
        array = np.asarray(x)
    except (TypeError, ValueError) as error:
        raise InputError("The data must be numbers, or vectors of one length.") from error
    if array.size > MAX_VALUES:
        raise InputError(f"The limit is {MAX_VALUES:,} numbers, not {array.size:,}. Pass a part.")
    if array.ndim not in (1, 2):
        raise InputError(
            "The data must be an array of n numbers or of n vectors, with shape (n,) or (n, d); "
            f"not {type(x).__name__} with shape {array.shape}."
        )
    text = array.dtype.kind == "O" and any(isinstance(v, str | bytes) for v in array.flat)
    if text or not (array.dtype.kind == "O" or np.can_cast(array.dtype, np.longdouble)):
        held = "text" if text or array.dtype.kind in "SUT" else array.dtype.name
        raise InputError(f"The data must be real numbers, not {held}.")
    try:
        array = array.astype(np.float64, copy=False)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"The data must be real numbers that fit float64: {error}.") from error
    if np.ma.isMaskedArray(x):
        array = np.where(np.ma.getmaskarray(x), np.nan, array)
    if np.isinf(array).any():
        first = np.argwhere(np.isinf(array))[0, 0]
        raise InputError(
            f"The value at index {first:,} is infinite. Remove or correct it: "
            "to drop it silently would cut the tail."
        )
    return array[:, 0] if array.shape[1:] == (1,) else array


def _norms(rows: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore", under="ignore"):
        norms = np.sqrt(np.einsum("ij,ij->i", rows, rows))
        extreme = ~((norms > 1e-140) & (norms < 1e140))
        norms[extreme] = np.hypot.reduce(rows[extreme], axis=1, initial=0.0)
    if np.isinf(norms).any():
        raise InputError("A vector's norm is too large for float64. Rescale the data.")
    return norms


def _one_or_both_tails(values: np.ndarray, tail: str) -> tuple[np.ndarray, float]:
    """The magnitudes, and the level from which a pile-up on one side alone hides them."""
    if tail != "both":
        side = values if tail == "right" else -values
        if not (side > 0).any():
            raise InputError(
                f"No value is {'above' if tail == 'right' else 'below'} 0, "
                f"so there is no {tail} tail. Choose another tail."
            )
        return side, math.inf
    if not values.min() < 0 < values.max():
        return np.abs(values), math.inf
    ordered = np.sort(values)
    right, left = ordered[ordered > 0][::-1], -ordered[ordered < 0]
    return np.abs(ordered), min(_pile_up(right), _pile_up(left))


def _pile_up(descending: np.ndarray) -> float:
    """The largest value, if it is repeated far more than the next few are; else infinity."""
    ends = [0]
    while len(ends) < 5 and ends[-1] < len(descending):
        floor = descending[ends[-1]] * (1 - _SAME)
        ends.append(len(descending) - int(np.searchsorted(descending[::-1], floor)))
    counts = np.diff(ends)
    if len(counts) < 4:
        return math.inf
    usual = counts[1:].mean()
    # Whole numbers tie by chance, even at the top; measurements do not.
    enough = 3 if usual == 1 else usual + 4 * math.sqrt(usual)
    return float(descending[0]) if counts[0] >= max(enough, 1.5 * usual) else math.inf
