"""A cell's verdict and fields, from its weighted ensemble. Theory has no say in them."""

from typing import Any

from relutail.diagnosis.tail import CLIPPED, Tail
from relutail.ensemble.reading import FarTail
from relutail.gate.options import Cell
from relutail.gate.tasks import TASKS
from relutail.notes import Note

_PLACES = (
    "log10_onset_level",
    "log10_onset_probability",
    "log10_cutoff_level",
    "log10_cutoff_probability",
    "log10_probability_bound",
)
_ONE_TEACHER = (
    "The far curve is for a teacher of the median norm, while each plain replica draws its own. "
    "That shifts the curve{}. Give teacher_norm to make the two alike."
)


def far_verdict(far: FarTail, clipped: bool = False) -> tuple[dict[str, Any], list[Note]]:
    tail = Tail(far.verdict, far.reason, far.alpha, far.alpha_low, far.alpha_high)
    notes = []
    if not far.stationary:
        notes.append(Note(f"There is no far tail to measure. {far.reason}", "warning"))
    elif far.verdict == "inconclusive" and clipped:
        tail = Tail(CLIPPED.verdict, f"{CLIPPED.reason} {far.reason}")
    elif far.verdict == "inconclusive":
        notes.append(Note(f"Even the far tail's ensemble cannot tell. {far.reason}", "warning"))
    return tail._asdict() | {name: getattr(far, name) for name in _PLACES}, notes


def far_fields(cell: Cell, far: FarTail) -> tuple[dict[str, Any], list[Note]]:
    fields, notes = far_verdict(far, cell.clip is not None)
    task = TASKS[cell.task]
    teacher_matters = task.has_teacher and (task.gated or cell.weight_decay)
    if teacher_matters and cell.teacher_norm is None and len(far.log10_level):
        index_too = cell.algorithm == "linear-update"
        notes.append(
            Note(_ONE_TEACHER.format(", and its index" if index_too else ", not its index"))
        )
    return fields, notes
