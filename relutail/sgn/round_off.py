"""How much of the gradient noise hangs on the weights' last digits, as all does at an exact fit."""

import math
from typing import NamedTuple

import numpy as np

from relutail.sgn.sources.source import Source, sums_of
from relutail.sgn.streams import Batches, Streams

_NOTED = 0.5  # as a share of the noise's length
_SLACK = 4  # the change is measured once, and the loss rounds in more places than the weights

MAY_BE_ROUND_OFF = (
    "Much of this noise may be round-off, as at an exact fit: it changes by over half when each "
    "weight moves by its last digit. Probe in a wider float type to tell."
)


class RoundOff(NamedTuple):
    """Total variances, scaled to one example, from two batches."""

    change: float  # of what moves when each weight moves by its last digit
    noise: float

    @classmethod
    def measured(cls, source: Source, streams: Streams, b: int) -> "RoundOff":
        rows = streams.stream("round-off").integers(source.model.examples, size=(2, 1, b))
        pair = list(map(Batches, rows.astype(np.int32), streams.seeds("round-off", 2)[:, None]))

        def difference() -> np.ndarray:
            first, second = sums_of(source.checked_batches(pair))
            return first - second

        with np.errstate(invalid="ignore"):
            before = difference()
            with source.model.nudged():
                change = difference() - before
            return cls(b * float(change @ change) / 2, b * float(before @ before) / 2)

    def explains(self, misfit: np.ndarray, b: int) -> bool:
        """Whether a batch of this size could be so far from the mean of its examples."""
        return bool(b * (misfit @ misfit) <= _SLACK**2 * self.change)

    def notes(self, variance: float) -> list[str]:
        """`variance` is the whole sample's, since two batches may happen to be alike."""
        share = math.sqrt(self.change / max(self.noise, variance)) if variance > 0 else 0
        return [MAY_BE_ROUND_OFF] * (share > _NOTED)
