"""Cells in which round-off, and not the recursion, would decide the figures."""

import math

import numpy as np

from relutail.gate.replicas import Replicas
from relutail.gate.tasks import RULES, TASKS

# As a share of the error: about eight of float32's last digits. At 1e-7 the rate of convergence is
# off by up to 1%, and at 1e-8 most of each step is lost.
_FINEST_STEP = 1e-6
_LOG_LEAST_ERROR = -340  # its square is near the least float64


def has_underflowed(replicas: Replicas) -> bool:
    """Whether an optimiser, which is given the true gradient, may have seen 0 in its place."""
    return replicas.cell.uses_optax and bool(np.min(replicas.log_norm[:, -1]) < _LOG_LEAST_ERROR)


def lost_to_round_off(replicas: Replicas) -> str | None:
    """The cause and the remedy, if the cell is such a one."""
    cell = replicas.cell
    if has_underflowed(replicas):
        return "The error fell below 1e-148, where an optimizer's float64 underflows. Lower steps."
    wipes = cell.lr * cell.weight_decay == 1 and not (cell.momentum or cell.uses_optax)
    if wipes and TASKS[cell.task].gated and RULES[cell.algorithm].gate == "prediction":
        return (
            "At lr × weight_decay = 1 a batch with no open gate sets w to 0, which SGD can leave "
            "only by round-off. Change either."
        )
    # A clipped step is a smaller share of a large error.
    clipped = math.log(cell.clip or math.inf) - float(np.median(replicas.log_norm[:, 0]))
    if cell.lr * (1 if cell.uses_optax else math.exp(min(clipped, 0))) < _FINEST_STEP:
        return "Steps this small are lost in float32's round-off of the error. Raise lr."
    return None
