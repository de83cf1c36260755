"""How many of a series' values are worth one independent value, at each height in its tail.

An estimate of the local index over a band of heights is a sum, with one term for each value. Summed
over long windows of time, the terms vary more than independent ones would: that is the inflation.
Only ranks enter, so it holds whatever the law.
"""

from dataclasses import dataclass

import numpy as np

_BAND = 3.0  # in depth, which is −log(share of values above)
_LOWEST_DEPTH, _DEPTH_STEP = 0.05, 0.7  # of the bands' lower edges
_FEWEST_CLUSTERS = 100  # in a band, for its inflation to be measured
_BLOCKS = 2000  # of time; a window is a run of them
_NARROWEST, _WIDEST = 1 / 100, 1 / 12  # window, as a share of the series
_WINDOW_OVER_MEMORY = 8


@dataclass(frozen=True)
class Clusters:
    shares: tuple[float, ...]  # of all values, that lie above each height; ascending
    inflations: tuple[float, ...]

    def inflation(self, share: np.ndarray | float) -> np.ndarray:
        """Above the highest band that could be measured, it is taken to stay as there."""
        log_share = np.log(np.maximum(share, self.shares[0]))
        return np.exp(np.interp(log_share, np.log(self.shares), np.log(self.inflations)))


INDEPENDENT = Clusters((1.0,), (1.0,))


def measure(values: np.ndarray) -> Clusters:
    """`values` are in time order. Those above 0 are the sample."""
    size = np.count_nonzero(values > 0)
    # Ties fall at random: in time order, they would make clusters of their own.
    shuffled = np.random.default_rng(0).permutation(len(values))
    times = shuffled[np.argsort(-values[shuffled])[:size]]
    blocks = min(_BLOCKS, len(values))
    block = times * blocks // len(values)
    depth = -np.log((np.arange(size) + 0.5) / size)

    shares: list[float] = []
    inflations: list[float] = []
    for edge in np.arange(_LOWEST_DEPTH, depth[0], _DEPTH_STEP):
        count = np.count_nonzero(depth > edge)
        excess = depth[:count] - edge
        # Hill's score, with the values above the band censored. Its mean is 0.
        terms = np.minimum(excess, _BAND) - (excess < _BAND)
        window = _window(np.bincount(block[: min(count, size // 2)], minlength=blocks), len(values))
        sums = np.bincount(block[:count], terms, blocks)
        inflation = max(_long_run_square(sums, window) / (terms @ terms), 1.0)
        if shares and count < _FEWEST_CLUSTERS * max(inflation, inflations[-1]):
            break
        shares.append(float(np.exp(-edge - 1)))
        inflations.append(inflation)
    return Clusters(tuple(shares[::-1]), tuple(inflations[::-1]))


def _window(counts: np.ndarray, length: int) -> int:
    """A number of blocks that is long against the memory of these counts of high values."""
    blocks, total = len(counts), counts.sum()
    independent = total * (1 - total / length)
    window = max(round(blocks * _NARROWEST), 1)
    while window < blocks * _WIDEST:
        memory = _long_run_square(counts, window) / independent
        if window * length / blocks >= _WINDOW_OVER_MEMORY * memory:
            break
        window = window * 4 // 3 + 1
    return window


def _long_run_square(sums: np.ndarray, window: int) -> float:
    """The variance of the total, from every run of `window` blocks (Bartlett's estimate)."""
    runs = np.convolve(sums - sums.mean(), np.ones(window))
    return float(runs @ runs / window / (1 - window / len(sums)))
