"""A cell's row."""

import math
from dataclasses import asdict
from typing import Any

import numpy as np

from relutail.diagnosis.curves import curves
from relutail.diagnosis.tail import Tail, find_tail
from relutail.gate.replicas import Replicas
from relutail.gate.tasks import TASKS
from relutail.notes import Note
from relutail.tails.block_sum import BlockSum, block_sum
from relutail.theory.prediction import Prediction, predict_cell

_DIVERGED_GROWTH = 1e6
_MOST_DIVERGED = 0.01
_FINEST_LR = 1e-5


def diagnose(replicas: Replicas) -> tuple[dict[str, Any], list[Note], dict[str, np.ndarray]]:
    """The cell's fields, its notes, and its convergence curves."""
    cell, curve = replicas.cell, curves(replicas)
    first, last = replicas.log_norm[:, 0], replicas.log_norm[:, -1]
    limit = math.log(_DIVERGED_GROWTH) + np.maximum(first, math.log(max(cell.noise, 1)))
    diverged = int(np.count_nonzero(~(last <= limit)))
    theory = predict_cell(cell, with_step_sizes=False)

    values: dict[str, Any] = {name: curve[name][-1] for name in curve.keys() - {"step"}}
    values |= {"engine": cell.engine, "diverged": diverged, "alpha_theory": theory.alpha}
    if diverged > _MOST_DIVERGED * cell.replicas:
        values |= Tail("inconclusive", "The run diverged.")._asdict()
        notes = [Note("Over 1% of the replicas diverged, so there is no α. Lower lr.", "warning")]
    else:
        paper, (tail, warnings) = _paper_estimate(replicas), find_tail(replicas, theory)
        values |= asdict(paper) | tail._asdict()
        warnings += _run_warnings(replicas, curve, diverged)
        notes = [Note(text, "warning") for text in warnings] + list(map(Note, _remarks(paper)))
    if not TASKS[cell.task].has_teacher:
        notes.append(Note("The mixture has no teacher, so log10_error is null.", "absent"))
    if not TASKS[cell.task].gated and cell.algorithm != "sgd":
        notes.append(Note("Regression has no gate, so every algorithm is plain SGD."))
    if cell.optimizer is not None and not callable(cell.optimizer):
        notes.append(Note("The optimizer came with its own step size, so lr was not used."))
    return values, notes + _theory_notes(theory), curve


def _paper_estimate(replicas: Replicas) -> BlockSum:
    average, scale, cell = replicas.average, replicas.average_scale, replicas.cell
    finite = replicas.log_norm[:, -1] < np.inf
    if not finite.all():
        average, scale = average[finite], scale[finite]
    return block_sum(average, min(cell.k1, len(average) // 2), seed=cell.seed, log_scale=scale)


def _remarks(paper: BlockSum) -> list[str]:
    if math.isnan(paper.alpha):
        return [
            "The block sums give no α: a replica's error is exactly 0, or the sums do not grow."
        ]
    if not (paper.alpha_centred > paper.alpha + 0.05 and paper.alpha_centred > paper.alpha_high):
        return []
    if paper.alpha_centred > 1.9:
        return [
            "Drift, not a heavy tail, explains this α: the replicas share a mean, and without it "
            "α is about 2, as for a Gaussian."
        ]
    return ["Drift explains part of this α: the replicas share a mean, and without it α is higher."]


def _run_warnings(replicas: Replicas, curve: dict[str, np.ndarray], diverged: int) -> list[str]:
    cell, warnings = replicas.cell, []
    if diverged:
        overflowed = np.count_nonzero(~(replicas.log_norm[:, -1] < np.inf))
        warnings.append(
            f"{diverged:,} of {cell.replicas:,} replicas diverged. "
            + (
                f"{overflowed:,} overflowed and had to be left out, which raises α. "
                * bool(overflowed)
            )
            + "The finite ones stay in the sample and pull α down: they are the tail itself."
        )
    if "regression_risk" in curve:
        risk = curve["regression_risk"]
        earlier = risk[np.searchsorted(curve["step"], 0.75 * cell.steps) - 1]
        if earlier > 1.05 * risk[-1]:
            warnings.append("The run has not converged: its risk is still falling. Raise steps.")
    elif not TASKS[cell.task].noisy and curve["log10_error"][-1] > curve["log10_error"][0] - 2:
        warnings.append("The run has not converged: its error is above 1% of the first.")
    if cell.optimizer is not None and np.min(replicas.log_norm[:, -1]) < -340:
        warnings.append("The error is below 1e-148, where an optimizer's float64 may underflow.")
    if cell.lr < _FINEST_LR:
        warnings.append("Steps this small are near float32's resolution, and round-off may show.")
    return warnings


def _theory_notes(theory: Prediction) -> list[Note]:
    if TASKS[theory.task].noisy:
        return list(map(Note, theory.notes))
    return [
        Note("Without label noise theory predicts no index, so alpha_theory is null.", "absent")
    ]
