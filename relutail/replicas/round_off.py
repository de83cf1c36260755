"""Whether replicas still move by more than their floats' round-off."""

from typing import Any

import numpy as np

MOST_STALLED = 0.1  # of the replicas, above which nothing is measured
# In units of the resolution: how far round-off shakes weights that a minimum holds, and the step
# of the random walk that it makes in a flat direction.
SHAKING, _WALKING = 100, 4


def squares(rows: np.ndarray) -> np.ndarray:
    """Each replica's squared norm, in float64."""
    flat = rows.reshape(len(rows), -1)
    return np.einsum("ij,ij->i", flat, flat, dtype=float)


def resolution(weights: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Squared. The start's size counts too: weights that near 0 are usually added to others."""
    return np.maximum(squares(weights), squares(start)) * float(np.finfo(weights.dtype).eps) ** 2


def has_stalled(moved: Any, resolution: Any, steps: int) -> np.ndarray:
    """For each replica, from its squared move over these steps."""
    return moved <= (SHAKING**2 + steps * _WALKING**2) * resolution
