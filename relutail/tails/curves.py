"""Every grid point of every law, as a Gaussian prior on a sample's profile."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from relutail.tails.laws import LAWS, POWER_TAILED, Law

# The spread of a grid point's tangent, in cells: neighbours overlap into a smooth prior.
_CELL_SPREAD = 0.55
# Where α is free, it is near 2 within a factor of 10 or so. A rival's power is anything.
_USUAL_ALPHA, _ALPHA_SPREAD, _RIVAL_SPREAD = 2.0, 1.2, 2.0


@dataclass(frozen=True)
class Curves:
    """With u a standard normal pair, the log local index is `mean + u @ tangents`, and log α is
    `log_alpha + u @ alpha_tangents`."""

    law: np.ndarray  # (curves,) places in LAWS
    log_prior: np.ndarray  # (curves,)
    mean: np.ndarray  # (curves, bins)
    tangents: np.ndarray  # (curves, 2, bins)
    log_alpha: np.ndarray  # (curves,)
    alpha_tangents: np.ndarray  # (curves, 2)


@lru_cache(maxsize=8)
def over_bins(edges: tuple[float, ...]) -> Curves:
    """The curves over the bins between these depths. Untied samples of one size share them."""
    depth = np.array(edges)
    parts = [_of_law(law, place < len(POWER_TAILED), depth) for place, law in enumerate(LAWS)]
    counts = np.array([len(mean) for mean, _ in parts])
    mean, tangents = map(np.concatenate, zip(*parts, strict=True))
    law = np.repeat(np.arange(len(LAWS)), counts)
    log_prior = np.log([each.prior for each in LAWS] / counts)[law]
    return Curves(law, log_prior, mean[:, :-1], tangents[..., :-1], mean[:, -1], tangents[..., -1])


def _of_law(law: Law, power_tail: bool, depth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The means and tangents. log α rides along as one more bin, to get its own tangents."""
    shapes = [(-1, 1, 1), (1, -1, 1)]
    grids = [grid.reshape(shape) for grid, shape in zip(law.grids, shapes, strict=False)]
    run = -np.diff(np.array(law.log_quantile(depth, *grids), ndmin=3))
    mean = np.zeros((*run.shape[:2], len(depth)))
    mean[..., :-1] = np.log(-np.diff(depth) / np.maximum(run, 1e-300))
    if law.fixed_power and power_tail:
        mean[..., -1:] = np.log(grids[0])
    tangents = np.zeros((*mean.shape[:2], 2, len(depth)))
    for axis in range(len(grids)):
        tangents[:, :, axis] = _CELL_SPREAD * np.gradient(mean, axis=axis)
    if not law.fixed_power:
        mean += np.log(_USUAL_ALPHA)
        tangents[:, :, 1] = _ALPHA_SPREAD if power_tail else _RIVAL_SPREAD
    return mean.reshape(-1, len(depth)), tangents.reshape(-1, 2, len(depth))
