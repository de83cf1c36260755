"""The local index: the slope of the log-log survival curve between some forty ranks.

By Rényi's representation the slopes are independent, with a known noise, whatever the law. They
hold nearly all that the sample says about its tail, so nothing after this depends on its size.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from relutail.tails.sample import FEWEST_CUTS, FEWEST_VALUES, Sample

_SMALLEST_BIN = 3
_BIN_GROWTH = 0.33  # in the log-odds of the rank
_DEEPEST = 0.95
# No law fits to better than this, however large the sample.
_NOISE_FLOOR = 0.003


@dataclass(frozen=True)
class Profile:
    """Bins run from the largest values towards the body."""

    size: int  # the number of magnitudes
    ranks: np.ndarray  # (bins + 1,) the number of values above each edge
    log_index: np.ndarray  # (bins,) unbiased for the log of the local index
    variance: np.ndarray  # (bins,)
    coarseness: np.ndarray  # (bins,) the log gap between tied values at the lower edge, or 0

    @property
    def depth(self) -> np.ndarray:
        """The expected −log P(X > edge), at each edge."""
        return expected_depth(self.size, self.ranks)

    @property
    def log_odds(self) -> np.ndarray:
        """The log-odds of the share of values above the middle of each bin."""
        return -np.log(np.expm1((self.depth[:-1] + self.depth[1:]) / 2))

    @property
    def has_outliers(self) -> bool:
        """Whether the top bin is over 12 times as stretched as the next: chance never does that."""
        return bool(self.log_index[0] < np.median(self.log_index[1:4]) - 2.5)

    def covariance(self) -> np.ndarray:
        """The noise of `log_index` about a law's curve, read at the expected depths.

        Where the curve slopes, the error of the depths adds to the bins' own noise.
        """
        width = -np.diff(self.depth)
        below = np.triu(np.ones((len(width), len(width))), 1) + np.eye(len(width)) / 2
        slope = self._slope()
        mixing = np.eye(len(width)) - slope[:, None] * below * width
        deepest = special.polygamma(1, [self.ranks[-1] + 1, self.size + 1]) @ [1, -1]
        covariance = (mixing * self.variance) @ mixing.T + deepest * np.outer(slope, slope)
        # Small counts are not a continuous law rounded: the two differ by the square of the gap.
        return covariance + np.diag(_NOISE_FLOOR**2 + self.coarseness**4)

    def _slope(self) -> np.ndarray:
        """d log_index / d depth: the posterior mean of a smooth slope, whose integral is seen.

        It shrinks to 0 among the top few dozen values. A slope fitted to their noise would
        shrink their variance just when they stray.
        """
        at = self.log_odds
        size = 0.7 * self.ranks[1:] / (self.ranks[1:] + 30)
        prior = np.outer(size, size) * np.exp(-(np.subtract.outer(at, at) ** 2) / 12)
        integral = (np.tri(len(at)) - np.eye(len(at)) / 2) * np.gradient(at)
        any_level, roughness = 100, 0.003
        seen = integral @ prior @ integral.T + any_level + np.diag(self.variance + roughness)
        by_log_odds = prior @ integral.T @ np.linalg.solve(seen, self.log_index)
        return -np.clip(by_log_odds, -4, 4) * (1 + np.exp(at))


def expected_depth(size: int, ranks: np.ndarray) -> np.ndarray:
    return special.digamma(size + 1) - special.digamma(ranks + 1)


def measure(sample: Sample, k: int | None = None) -> Profile | None:
    """The profile of the `k` largest magnitudes, or of nearly all. No edge splits a tie.

    None if there are too few distinct values.
    """
    size = len(sample.magnitudes)
    if size - sample.clipped < FEWEST_VALUES or len(sample.cuts) == 0:
        return None
    deepest = _DEEPEST * size if k is None else k
    ranks = [0 if sample.cuts[0] == 1 else sample.cuts[0]]  # the largest value, unless it is tied
    while ranks[-1] < deepest:
        share = (ranks[-1] + 1) / (size + 1)
        wanted = size * special.expit(special.logit(share) + _BIN_GROWTH)
        place = np.searchsorted(sample.cuts, math.ceil(max(wanted, ranks[-1] + _SMALLEST_BIN)))
        if place == len(sample.cuts) or (k is not None and sample.cuts[place] > k):
            break
        ranks.append(sample.cuts[place])
    if len(ranks) <= FEWEST_CUTS:
        return None
    edges = np.array(ranks)
    rise = -np.diff(expected_depth(size, edges))
    run = -np.diff(np.where(edges == 0, 0.0, sample.log_threshold(np.maximum(edges, 1))))
    # The run is a weighted sum of exponentials: very nearly a gamma variable of this shape.
    shape = rise**2 / -np.diff(special.polygamma(1, edges + 1))
    log_index = np.log(rise / run) + special.digamma(shape) - np.log(shape)
    coarseness = np.minimum(sample.coarseness(edges[1:]), 1)
    return Profile(size, edges, log_index, special.polygamma(1, shape), coarseness)
