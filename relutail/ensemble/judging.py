"""What one window's weights say: how far they can be trusted, and whether they have settled."""

import math

import numpy as np

from relutail.ensemble.windows import BINS, CEILING_BINS, CELLS_A_BIN

# Between the log of the ensembles' mean weight and the mean of their logs. Where it is wider, a few
# heavy slots carry the mean, and rarer ones that were never seen may outweigh them.
_WIDEST_GAP = 1.0
_MOVED_SCORE, _MOVED_NATS = 5.0, 0.05


def by_bin(log_mass: np.ndarray) -> np.ndarray:
    """Each bin's share of its ensemble's weight, from logarithms by cell on the last axis."""
    mass = np.exp(log_mass.astype(float) - log_mass.max(axis=-1, keepdims=True))
    mass = mass.reshape(*mass.shape[:-1], BINS, CELLS_A_BIN).sum(axis=-1)
    return mass / mass.sum(axis=-1, keepdims=True)


def readable_bins(shares: np.ndarray) -> int:
    """The number of bins, from the floor, on whose weight the ensembles agree."""
    mean = shares.mean(axis=0)
    with np.errstate(divide="ignore"):
        unsure = ~(np.log(mean) < _WIDEST_GAP + np.log(shares).mean(axis=0))
    unsure[: mean.argmax()] = False
    unsure[BINS - CEILING_BINS :] = True
    return int(unsure.argmax())


def nats_a_bin(shares: np.ndarray, first: int, stop: int) -> float:
    """How fast the weight falls over these bins."""
    bins = np.arange(first, stop)
    logs = np.log(np.maximum(shares.mean(axis=0)[bins], 1e-300))
    return float(-np.polyfit(bins, logs, 1)[0])


def movement(earlier: np.ndarray, later: np.ndarray, stop: int) -> int:
    """+1 if the weight in the first `stop` bins has clearly moved up, −1 if down, and else 0."""
    both = (earlier + later)[:, :stop]
    change = np.divide(2 * (later - earlier)[:, :stop], both, np.zeros_like(both), where=both > 0)
    change = change[:, stop // 2 :].mean(axis=1) - change[:, : stop // 4 + 1].mean(axis=1)
    error = change.std(ddof=1) / math.sqrt(len(change))
    clear = abs(change.mean()) > max(_MOVED_SCORE * error, _MOVED_NATS)
    return int(np.sign(change.mean())) * bool(clear)
