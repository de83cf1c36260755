"""A cell's own step, on any engine, as a Markov chain whose level is log ‖e‖."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from relutail.ensemble.rounds import Chain
from relutail.gate import blocks, optimizers, plan
from relutail.gate.engines import reduced, scaling, stretch, update
from relutail.gate.engines.clock import Clock
from relutail.gate.engines.program import Program
from relutail.gate.options import Cell
from relutail.gate.tasks import Parameters

FIRST_SLOT = np.uint32(2**31)  # slots draw as replicas whose numbers no plain replica has
_NEVER = np.iinfo(np.int32).max


def chain_of(cell: Cell) -> Chain:
    (group,) = plan.groups_for([cell])
    program = replace(group.program, in_step=False)  # an entrant's state is from the past
    if program.attempts is not None:  # a stretch is never repeated, so failure must not occur
        program = replace(program, attempts=2 * program.attempts)
    options = tuple(blocks.WIDEST_VECTORS.items())
    return Chain(_Step(program, group.shape.tiles), _level, program.in_float64, options)


def data_of(cell: Cell, teacher_norm: float) -> Parameters:
    """What the chain's step takes as its `data`."""
    return blocks.parameters([cell], np.arange(1), np.full((1, 1), teacher_norm))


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
