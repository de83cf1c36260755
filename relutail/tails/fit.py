"""What every estimator returns."""

import math
from dataclasses import dataclass

Z95 = 1.959964


@dataclass(frozen=True)
class Fit:
    """One method's α with its 95% interval. None is undefined; for `alpha_high`, unbounded."""

    alpha: float | None = None
    alpha_low: float | None = None
    alpha_high: float | None = None
    k: int | None = None  # how many of the largest magnitudes it used
    threshold: float | None = None  # the magnitude that they exceed
    note: str | None = None


class NotApplicable(Exception):
    """The method cannot be used on this sample. The message completes "It cannot be used: …"."""


def reciprocal(xi: float) -> float | None:
    """α from the extreme-value index ξ. There is no power tail where ξ ≤ 0."""
    return float(1 / xi) if 0 < xi < math.inf else None
