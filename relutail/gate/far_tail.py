"""A cell's far tail: its engine's own step, as the chain of a weighted ensemble."""

import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import special

from relutail.ensemble.population import ENSEMBLES
from relutail.ensemble.rounds import Chain
from relutail.ensemble.run import SLOTS, Climb, Snapshot
from relutail.gate import blocks, optimizers, plan
from relutail.gate.engines import reduced, scaling, stretch, update
from relutail.gate.engines.clock import Clock
from relutail.gate.engines.program import Program
from relutail.gate.options import Cell
from relutail.gate.replicas import InTraining
from relutail.gate.tasks import TASKS, Parameters

FIRST_SLOT = np.uint32(2**31)  # slots draw as replicas whose numbers no plain replica has
# Norms that a power law must pass. The user's own optimiser may hide a clip.
_LEAST_REACH, REACH_OF_OWN_CODE, _CLIPS_TO_PASS = 1e8, 1e12, 1e3
_USUAL_SHARE = 0.02  # of the most steps, that a climb takes
_MOST_VALUES, _MOST_STEPS = 6e10, 1_000_000
_NEVER = np.iinfo(np.int32).max


class CellClimb(Climb):
    """The far tail of ‖e‖ in a cell, from where its plain replicas ended."""

    def __init__(self, trained: InTraining, snapshot: Snapshot | None = None) -> None:
        self.cell, self._trained = (cell := trained.cell), trained
        (group,) = plan.groups_for([cell])
        program = replace(group.program, in_step=False)  # an entrant's state is from the past
        if program.attempts is not None:  # a stretch is never repeated, so failure must not occur
            program = replace(program, attempts=2 * program.attempts)
        step, options = _Step(program, group.shape.tiles), tuple(blocks.WIDEST_VECTORS.items())
        super().__init__(
            Chain(step, _level, program.in_float64, options),
            blocks.parameters([cell], np.arange(1), np.full((1, 1), teacher_norm(cell))),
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


@dataclass(frozen=True)
class _Step:
    """One step of every slot. Cells with equal programs give equal steps, and compile once."""

    program: Program
    tiles: int

    def __call__(self, p: Parameters, state: Any, slots: Array, number: Array) -> Any:
        teachers = jnp.broadcast_to(p.teacher_norm, (1, len(slots)))
        p = Parameters(**vars(p) | {"replica": FIRST_SLOT + slots[None], "teacher_norm": teachers})
        if self.program.optimizer is not None:
            state = state._replace(opt_state=optimizers.rekeyed(state.opt_state, slots, number))
        clock = Clock(number, number, number + 1, window_opens=_NEVER, cells=1)
        state = stretch.replicas_last(self.program, jax.tree.map(lambda leaf: leaf[None], state))
        moved, _ = stretch.strider(self.program, self.tiles)(p, state, number[None], clock)
        return jax.tree.map(lambda leaf: leaf[0], stretch.replicas_first(self.program, moved))


def _level(state: Any) -> Array:
    square, _ = update.observe(state) if isinstance(state, update.State) else reduced.observe(state)
    return scaling.log_norm(square, state.exponent)
