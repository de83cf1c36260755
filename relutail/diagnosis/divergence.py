"""Which replicas have diverged, as against gone far out in a very heavy tail."""

import math
from typing import NamedTuple

import numpy as np

from relutail.diagnosis.tail import TREND_SCORE, Tail, late_trend, rests_at_the_teacher
from relutail.gate import optimizers
from relutail.gate.far_start import log_norms_from_far_out
from relutail.gate.replicas import Replicas
from relutail.notes import Note
from relutail.tails.dependent import trend_score
from relutail.theory.prediction import Prediction

GROWTH, MOST_DIVERGED = 1e6, 0.01
DIVERGED = Tail("diverged", "The run diverged.")
NO_ALPHA = Note("Over 1% of the replicas diverged, so there is no α. Lower lr.", "warning")
_GROWS = Note(
    "The run diverges, although few replicas have got far yet: far from the teacher, each step "
    "multiplies the error by more than 1 on average. So there is no α. Lower lr.",
    "warning",
)


class Strays(NamedTuple):
    """Counts of the replicas that ended beyond the bound."""

    diverged: int
    far_out: int  # in a stationary tail, from which they will come back


def strays(replicas: Replicas, theory: Prediction) -> Strays:
    cell, log_norm = replicas.cell, replicas.log_norm
    # Steps that would diverge hover, once clipped, at about the size of a clipped step.
    floor = max(cell.noise, 1, cell.lr * (cell.clip or 0))
    limit = math.log(GROWTH) + np.maximum(log_norm[:, :1], math.log(floor))
    beyond = ~(log_norm <= limit)
    count = int(np.count_nonzero(beyond[:, -1]))
    if not count or not _come_back(replicas, theory, beyond):
        return Strays(count, 0)
    overflowed = int(np.count_nonzero(~(log_norm[:, -1] < np.inf)))
    return Strays(overflowed, count - overflowed)


def divergence(replicas: Replicas, theory: Prediction, diverged: int) -> Note | None:
    """Why the verdict is `diverged`, if it is. `diverged` counts the replicas that have."""
    cell, far = replicas.cell, replicas.far
    if diverged > MOST_DIVERGED * cell.replicas:
        return NO_ALPHA
    if far is not None and far.verdict == DIVERGED.verdict:
        return _GROWS
    lyapunov, doubt = theory.lyapunov, TREND_SCORE * (theory.lyapunov_error or 0)
    if lyapunov is not None and abs(lyapunov) >= doubt:
        return _GROWS if lyapunov >= 0 else None
    if cell.uses_optax and optimizers.is_among(cell.optimizer, optimizers.BOUNDED_STEPS):
        return None
    rising = late_trend(replicas, 0.75) > TREND_SCORE or not (far is None or far.stationary)
    return _GROWS if (rising or diverged) and grows(log_norms_from_far_out(cell)) else None


def grows(log_norm: np.ndarray) -> bool:
    """Whether the mean of these (replicas, records) clearly rises, or any of them overflowed.

    Under a cycle of step sizes the mean swings up and down. So the last third of the run is
    compared with the third before it trough to trough, and peak to peak.
    """
    if np.mean(~(log_norm[:, -1] < np.inf)) > MOST_DIVERGED:
        return True
    log_norm = log_norm[np.isfinite(log_norm).all(axis=1)].astype(float)
    if min(log_norm.shape) < 3:
        return False
    _, *thirds = np.array_split(log_norm, 3, axis=1)
    for extreme in np.argmin, np.argmax:
        earlier, later = (third[:, extreme(third.mean(axis=0))] for third in thirds)
        if trend_score(np.column_stack([earlier, later])) <= TREND_SCORE:
            return False
    return True


def _come_back(replicas: Replicas, theory: Prediction, beyond: np.ndarray) -> bool:
    """A stationary tail with α well below 1 passes any bound, so the bound cannot decide alone."""
    if theory.lyapunov is not None:
        return theory.lyapunov + 2 * (theory.lyapunov_error or 0) < 0
    if rests_at_the_teacher(replicas.cell):
        return False  # nothing holds the error at one scale, so there is no stationary law
    return most_returned(beyond) and late_trend(replicas, 0.5) < TREND_SCORE


def most_returned(beyond: np.ndarray) -> bool:
    """Of the replicas that were ever beyond the bound, given as (replicas, records)."""
    return bool(np.count_nonzero(beyond.any(axis=1) & ~beyond[:, -1]) > beyond[:, -1].sum())


def diverged_warning(diverged: int, overflowed: int, replicas: int) -> str:
    return (
        f"{diverged:,} of {replicas:,} replicas diverged. "
        + f"{overflowed:,} overflowed and had to be left out, which raises α. " * bool(overflowed)
        + "The finite ones stay in the sample and pull α down: they are the tail itself."
    )


def far_out_remark(far_out: int, replicas: int) -> str:
    return (
        f"{far_out:,} of {replicas:,} replicas ended over a million times further out than they "
        "began. This run has a stationary law with a very heavy tail: they will come back, and "
        "they stay in the sample."
    )
