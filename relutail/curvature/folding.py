"""A model small enough for particles.

It keeps the directions that matter most. All the others are projected at random on a few more,
which keeps each example's curvature there, and so the tie between its noise and its damping.
"""

import numpy as np

from relutail.curvature.second_moment import SecondMoment
from relutail.curvature.sketch import Projected
from relutail.theory.critical import Critical

_MOST_FOLDED = 0.25  # with more than this share left over, twice as many directions are kept


def directions_needed(moment: SecondMoment, critical: Critical, usual: int) -> int:
    """The `usual` number, or twice as many where the curvature is spread evenly, or where that
    is the whole model and saves folding it."""
    if not moment.bath and len(moment.values) <= 2 * usual:
        return 2 * usual
    importance, beyond = _importance(moment, critical)
    left_over = beyond + np.linalg.eigvalsh(importance)[::-1][usual * 3 // 4 :].sum()
    return 2 * usual if left_over > _MOST_FOLDED else usual


def folded(
    moment: SecondMoment, critical: Critical, most: int, rng: np.random.Generator
) -> SecondMoment:
    """In `most` directions. A model that has no more than that is returned as it is."""
    if not moment.bath and len(moment.values) <= most:
        return moment
    shares, vectors = (part[..., ::-1] for part in np.linalg.eigh(_importance(moment, critical)[0]))
    kept, folds = min(len(shares), most * 3 // 4), most // 4
    rest = len(shares) - kept
    mixes = np.linalg.qr(rng.standard_normal((max(rest, folds), folds)))[0][:rest]
    mixes *= max(rest / folds, 1) ** 0.5
    basis = np.float32(moment.modes @ np.hstack([vectors[:, :kept], vectors[:, kept:] @ mixes]))
    inside, across, outside, count = moment.projected
    small = basis.T @ (inside @ basis)
    if moment.bath:
        m = min(folds, across.shape[1])
        cross, own = across[:, :m] @ basis / m**0.5, slice(kept, kept + m)
        small[:, own] += cross
        small[:, :, own] += cross.swapaxes(1, 2)
        small[:, own, own] += outside[:, :m, :m] / m
    # Folding sharpens. The folds must not become the sharpest directions themselves.
    sharpest = np.linalg.eigvalsh(moment.projected.mean(small[:, kept:, kept:]))[-1]
    if (excess := 2 * sharpest / moment.values[-1]) > 1:
        small[:, kept:] /= excess**0.5
        small[:, :, kept:] /= excess**0.5
    return SecondMoment(Projected.exactly(small, count), moment.setting)


def _importance(moment: SecondMoment, critical: Critical) -> tuple[np.ndarray, float]:
    """Half H and half the critical noise, as shares: on the modes, and in the bath."""
    noise, bath = moment.noise(critical.shape), moment.bath
    parts = [(np.diag(moment.values.clip(0)), bath.trace if bath else 0.0)]
    thrown = np.vdot(bath.leak, critical.shape) + critical.bath * bath.noise if bath else 0.0
    noise = noise + critical.bath * bath.leak if bath else noise
    if noise.trace() + thrown > 1e-4 * critical.shape.diagonal() @ moment.values**2:
        parts.append((noise, float(thrown)))
    totals = [len(parts) * (inside.trace() + beyond) for inside, beyond in parts]
    inside, beyond = (
        sum(part[i] / total for part, total in zip(parts, totals, strict=True)) for i in (0, 1)
    )
    return np.asarray(inside), float(beyond)
