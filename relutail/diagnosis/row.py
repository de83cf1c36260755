"""A cell's row."""

import math
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from relutail.diagnosis.curves import curves
from relutail.diagnosis.divergence import (
    DIVERGED,
    diverged_warning,
    divergence,
    far_out_remark,
    strays,
)
from relutail.diagnosis.drift import drift_remarks
from relutail.diagnosis.far_tail import far_verdict, vouched_for
from relutail.diagnosis.rare_draws import allowing_for_rare_draws
from relutail.diagnosis.round_off import has_underflowed, lost_to_round_off
from relutail.diagnosis.survival import Curve, survival_of
from relutail.diagnosis.tail import (
    Tail,
    find_tail,
    has_settled,
    judged_errors,
    rests_at_the_teacher,
    without_stationary_law,
)
from relutail.gate.optimizers import is_ready_made
from relutail.gate.options import Cell
from relutail.gate.replicas import Replicas
from relutail.gate.tasks import TASKS
from relutail.notes import Note
from relutail.tails.block_sum import BlockSum, block_sum
from relutail.theory.prediction import Prediction, predict_cell

UNSETTLED = (
    "The plain replicas had not reached stationarity. That bears on their curve and on the "
    "block-sum α, and not on the far tail. Raise steps."
)


class Diagnosis(NamedTuple):
    values: dict[str, Any]
    notes: list[Note]
    curve: dict[str, np.ndarray]  # of convergence
    survival: dict[str, Curve]


def diagnose(replicas: Replicas) -> Diagnosis:
    cell, curve = replicas.cell, curves(replicas)
    theory = predict_cell(cell, with_step_sizes=False)
    diverged, far_out = strays(replicas, theory)
    far = None

    values: dict[str, Any] = {name: curve[name][-1] for name in curve.keys() - {"step"}}
    values |= {"engine": cell.engine, "diverged": diverged, "alpha_theory": theory.alpha}
    if why := divergence(replicas, theory, diverged):
        values |= DIVERGED._asdict()
        notes = [why]
    elif lost := lost_to_round_off(replicas):
        values |= Tail("inconclusive", lost)._asdict()
        values |= {"log10_error": math.nan} if has_underflowed(replicas) else {}
        notes = [Note(f"There is no α. {lost}", "warning")]
    else:
        paper, warnings = _paper_estimate(replicas), list[str]()
        values |= asdict(paper)
        if replicas.far is None:
            tail, warnings = find_tail(replicas, theory)
            values |= allowing_for_rare_draws(tail, cell, theory)._asdict()
        elif TASKS[cell.task].noisy and not has_settled(replicas):
            warnings.append(UNSETTLED)
        warnings += _run_warnings(replicas, curve, diverged)
        remarks = drift_remarks(paper, cell.replicas, cell.k1) + _run_remarks(cell, far_out)
        notes = [Note(text, "warning") for text in warnings] + list(map(Note, remarks))
        if replicas.far is not None:
            far = vouched_for(replicas, theory)
            fields, said = far_verdict(far, cell.clip is not None)
            values, notes = values | fields, notes + said
            if known := without_stationary_law(cell):
                values |= known._asdict()
    if not TASKS[cell.task].has_teacher:
        notes.append(Note("The mixture has no teacher, so log10_error is null.", "absent"))
    if not TASKS[cell.task].gated and cell.algorithm != "sgd":
        notes.append(Note("Regression has no gate, so every algorithm is plain SGD."))
    if is_ready_made(cell.optimizer):
        notes.append(Note("The optimizer came with its own step size, so lr was not used."))
    survival = survival_of(judged_errors(replicas), far)
    return Diagnosis(values, notes + _theory_notes(theory), curve, survival)


def _paper_estimate(replicas: Replicas) -> BlockSum:
    average, scale, cell = replicas.average, replicas.average_scale, replicas.cell
    finite = replicas.log_norm[:, -1] < np.inf
    if not finite.all():
        average, scale = average[finite], scale[finite]
    return block_sum(average, min(cell.k1, len(average) // 2), seed=cell.seed, log_scale=scale)


def _run_remarks(cell: Cell, far_out: int) -> list[str]:
    remarks = []
    if far_out:
        remarks.append(far_out_remark(far_out, cell.replicas))
    if cell.weight_decay and TASKS[cell.task].has_teacher:
        remarks.append(
            "Weight decay holds the weights short of the teacher. The error is still w − w*, so "
            "it and the block-sum α include that offset."
        )
    return remarks


def _run_warnings(replicas: Replicas, curve: dict[str, np.ndarray], diverged: int) -> list[str]:
    cell, warnings = replicas.cell, []
    if diverged:
        overflowed = np.count_nonzero(~(replicas.log_norm[:, -1] < np.inf))
        warnings.append(diverged_warning(diverged, int(overflowed), cell.replicas))
    if "regression_risk" in curve:
        risk = curve["regression_risk"]
        earlier = risk[np.searchsorted(curve["step"], 0.75 * cell.steps) - 1]
        if earlier > 1.05 * risk[-1]:
            warnings.append("The run has not converged: its risk is still falling. Raise steps.")
    elif TASKS[cell.task].noisy:
        pass  # `find_tail` tests it for stationarity
    elif not rests_at_the_teacher(cell):
        if not has_settled(replicas):
            warnings.append("The run has not converged: its error is still moving. Raise steps.")
    elif curve["log10_error"][-1] > curve["log10_error"][0] - 2:
        warnings.append("The run has not converged: its error is above 1% of the first.")
    return warnings


def _theory_notes(theory: Prediction) -> list[Note]:
    if TASKS[theory.task].noisy:
        return list(map(Note, theory.notes))
    return [
        Note("Without label noise theory predicts no index, so alpha_theory is null.", "absent")
    ]
