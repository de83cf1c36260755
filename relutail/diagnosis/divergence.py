"""Which replicas have diverged, as against gone far out in a very heavy tail."""

import math
from typing import NamedTuple

import numpy as np

from relutail.diagnosis.tail import TREND_SCORE, Tail, late_trend, rests_at_the_teacher
from relutail.gate.replicas import Replicas
from relutail.notes import Note
from relutail.theory.prediction import Prediction

GROWTH, MOST_DIVERGED = 1e6, 0.01
DIVERGED = Tail("inconclusive", "The run diverged.")
NO_ALPHA = Note("Over 1% of the replicas diverged, so there is no α. Lower lr.", "warning")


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
