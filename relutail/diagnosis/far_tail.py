"""A cell's verdict and fields, from its weighted ensemble."""

import math
from dataclasses import replace
from typing import Any

from relutail.diagnosis.bounds import checked_against, is_refuted, with_replicas_bound
from relutail.diagnosis.rare_draws import allowing_for_rare_draws, rare_draws_matter
from relutail.diagnosis.tail import CLIPPED, Tail, has_settled, judged_errors
from relutail.ensemble.population import ENSEMBLES
from relutail.ensemble.reading import FarTail
from relutail.ensemble.run import SLOTS
from relutail.gate.far_tail import has_one_direction, teacher_matters
from relutail.gate.inputs import may_have_rare_draws
from relutail.gate.options import Cell
from relutail.gate.replicas import Replicas
from relutail.notes import Note
from relutail.theory.prediction import Prediction

_PLACES = (
    "log10_onset_level",
    "log10_onset_probability",
    "log10_cutoff_level",
    "log10_cutoff_probability",
    "log10_probability_bound",
)


def far_verdict(far: FarTail, clipped: bool = False) -> tuple[dict[str, Any], list[Note]]:
    tail, notes = _tail_of(far), []
    if not far.stationary:
        notes.append(Note(f"There is no far tail to measure. {tail.reason}", "warning"))
    elif far.verdict == "inconclusive" and clipped:
        tail = Tail(CLIPPED.verdict, f"{CLIPPED.reason} {tail.reason}")
    elif far.verdict == "inconclusive":
        notes.append(Note(f"Even the far tail's ensemble cannot tell. {tail.reason}", "warning"))
    return tail._asdict() | {name: getattr(far, name) for name in _PLACES}, notes


def vouched_for(replicas: Replicas, theory: Prediction) -> FarTail:
    """The cell's far tail, less whatever may not hold for its own replicas."""
    cell, far = replicas.cell, replicas.far
    assert far is not None
    if not len(far.log10_level):
        return far
    if far.log10_cutoff_level is None or not cell.uses_optax:  # or the optimiser hides a clip
        far = _allowing_for_rare_draws(far, replicas, theory)
    if not len(far.log10_level):
        return far
    late = judged_errors(replicas)
    late = late[:, late.shape[1] // 2 :]
    scope = _scope(cell, replicas.still_directions)
    if not scope and has_settled(replicas):
        far = checked_against(far, late)
    if scope or may_have_rare_draws(cell.inputs) or is_refuted(far, late):
        far = with_replicas_bound(far, late)
    return replace(far, reason=f"{far.reason} The curve {' and '.join(scope)}.") if scope else far


def _tail_of(far: FarTail) -> Tail:
    return Tail(far.verdict, far.in_words, far.alpha, far.alpha_low, far.alpha_high)


def _allowing_for_rare_draws(far: FarTail, replicas: Replicas, theory: Prediction) -> FarTail:
    if not rare_draws_matter(cell := replicas.cell):
        return far
    tail = allowing_for_rare_draws(_tail_of(far), cell, theory, replicas.shared_sample)
    if tail.verdict != far.verdict:
        return FarTail(tail.verdict, tail.reason, far.steps)
    if far.verdict == "power-law":
        return replace(far, alpha_low=tail.alpha_tail_low, alpha_high=tail.alpha_tail_high)
    # One draw that the ensemble never made could lift any of the curve that is rarer than that.
    seen = far.log10_probability > -math.log10(ENSEMBLES * SLOTS * far.steps)
    return far.up_to(max(int(seen.sum()), 2))


def _scope(cell: Cell, still_directions: int) -> list[str]:
    """How the ensemble's law is narrower than that of the plain replicas."""
    scope = []
    if has_one_direction(cell):
        scope.append("is for one typical teacher")
    elif teacher_matters(cell) and cell.teacher_norm is None:
        scope.append("is for a teacher of the median norm")
    if still_directions:
        scope.append(f"leaves out the directions that the inputs hardly move ({still_directions})")
    return scope
