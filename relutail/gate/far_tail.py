"""A cell's far tail: its engine's own step, as the chain of a weighted ensemble."""

import math

import numpy as np
from scipy import special

from relutail.ensemble.population import ENSEMBLES
from relutail.ensemble.run import SLOTS, Climb, Snapshot
from relutail.gate import plan
from relutail.gate.chain import FIRST_SLOT, chain_of, data_of
from relutail.gate.options import Cell
from relutail.gate.replicas import InTraining
from relutail.gate.tasks import TASKS

__all__ = ["FIRST_SLOT", "REACH_OF_OWN_CODE", "CellClimb", "teacher_norm", "work"]

# Norms that a power law must pass. The user's own optimiser may hide a clip.
_LEAST_REACH, REACH_OF_OWN_CODE, _CLIPS_TO_PASS = 1e8, 1e12, 1e3
_USUAL_SHARE = 0.02  # of the most steps, that a climb takes
_MOST_VALUES, _MOST_STEPS = 6e10, 1_000_000


class CellClimb(Climb):
    """The far tail of ‖e‖ in a cell, from where its plain replicas ended."""

    def __init__(self, trained: InTraining, snapshot: Snapshot | None = None) -> None:
        self.cell, self._trained = (cell := trained.cell), trained
        super().__init__(
            chain_of(cell),
            data_of(cell, teacher_norm(cell)),
            trained.state,
            seed=cell.seed,
            most_steps=most_steps(cell),
            beyond=math.log(_reach(cell)),
            snapshot=snapshot if snapshot and "climbing" in snapshot else None,
        )

    def snapshot(self) -> Snapshot:
        return self._trained.snapshot() | super().snapshot() | {"climbing": np.array(True)}


def work(cell: Cell) -> float:
    """A guess at the climb's work, in the units of `plan.work`. It serves only to show progress."""
    return cell.far_tail * _USUAL_SHARE * most_steps(cell) * _values_a_step(cell)


def teacher_norm(cell: Cell) -> float:
    """The norm that all slots' teachers share: the cell's own, or else the median.

    A teacher never changes, so resampling would leave each ensemble with just one, by chance.
    """
    if not TASKS[cell.task].has_teacher:
        return 0.0
    return cell.teacher_norm or math.sqrt(special.chdtri(cell.d, 0.5))


def most_steps(cell: Cell) -> int:
    """The bound on the effort: a fixed amount of work, but never fewer steps than the cell's."""
    return min(max(int(_MOST_VALUES / _values_a_step(cell)), cell.steps), _MOST_STEPS)


def _values_a_step(cell: Cell) -> float:
    return ENSEMBLES * SLOTS * plan.work(cell) / (cell.replicas * cell.steps)


def _reach(cell: Cell) -> float:
    own_code = cell.uses_optax and not isinstance(cell.optimizer, str)
    return max(REACH_OF_OWN_CODE if own_code else _LEAST_REACH, _CLIPS_TO_PASS * (cell.clip or 0))
