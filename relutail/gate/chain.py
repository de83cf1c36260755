"""A cell's own step, on any engine, as a Markov chain whose level is log ‖e‖."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from relutail.ensemble.rounds import Chain
from relutail.ensemble.run import SLOTS
from relutail.gate import blocks, optimizers, plan
from relutail.gate.engines import direct, draws, reduced, scaling, stretch, update
from relutail.gate.engines.clock import Clock
from relutail.gate.engines.draws import Stream
from relutail.gate.engines.program import Program
from relutail.gate.input_sample import SAMPLE
from relutail.gate.options import Cell
from relutail.gate.sharp_batches import SharpBatches
from relutail.gate.tasks import Parameters

FIRST_SLOT = np.uint32(2**31)  # slots draw as replicas whose numbers no plain replica has
_NEVER = np.iinfo(np.int32).max


class Given(NamedTuple):
    """The chain's data."""

    parameters: Parameters
    sharp: SharpBatches | None = None  # batches to draw more often than their law has them
    directions: Any = None  # a basis, if the level is the norm of only a part of the error


def chain_of(cell: Cell, tilted: bool = False) -> Chain:
    """A chain is `tilted` if it is to be given sharp batches."""
    (group,) = plan.groups_for([cell])
    program = replace(group.program, in_step=False)  # an entrant's state is from the past
    if program.attempts is not None:  # a stretch is never repeated, so failure must not occur
        program = replace(program, attempts=2 * program.attempts)
    step, options = _Step(program, group.shape.tiles), tuple(blocks.WIDEST_VECTORS.items())
    return Chain(step, _level, program.in_float64, options, level_takes_data=True, tilted=tilted)


def parameters_of(cell: Cell, teacher_norm: float) -> Parameters:
    return blocks.parameters([cell], np.arange(1), np.full((1, 1), teacher_norm))


@dataclass(frozen=True)
class _Step:
    """One step of every slot. Cells with equal programs give equal steps, and compile once."""

    program: Program
    tiles: int

    def __call__(self, given: Given, state: Any, slots: Array, number: Array) -> Any:
        p = given.parameters
        teachers = jnp.broadcast_to(p.teacher_norm, (1, len(slots)))
        p = Parameters(**vars(p) | {"replica": FIRST_SLOT + slots[None], "teacher_norm": teachers})
        if self.program.optimizer is not None:
            state = state._replace(opt_state=optimizers.rekeyed(state.opt_state, slots, number))
        if given.sharp is not None:
            return self._tilted(given.sharp, p, state, slots // SLOTS, number)
        clock = Clock(number, number, number + 1, window_opens=_NEVER, cells=1)
        state = stretch.replicas_last(self.program, jax.tree.map(lambda leaf: leaf[None], state))
        moved, _ = stretch.strider(self.program, self.tiles)(p, state, number[None], clock)
        return jax.tree.map(lambda leaf: leaf[0], stretch.replicas_first(self.program, moved))

    def _tilted(
        self, sharp: SharpBatches, p: Parameters, state: Any, ensembles: Array, number: Array
    ) -> tuple[Any, Array]:
        program, shape = self.program, (self.program.b, self.program.d)
        p = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (1, len(ensembles)))[0], p)
        words = draws.bits(p.key, number, Stream.SHARP_BATCHES)
        is_sharp, batch, log_weight = draws.stored(lambda: sharp.choose(ensembles, words), number)
        keys = p.seed, jnp.where(is_sharp, SAMPLE, p.replica)
        draw = jax.vmap(partial(direct.inputs, program.inputs, shape))
        z = draws.stored(lambda: draw(keys, jnp.where(is_sharp, batch, number)), number)
        step = partial(direct.step, program, number=number, averaging=jnp.bool_(False))
        fresh = jax.vmap(sharp.log_weight_of_fresh)(z)
        return jax.vmap(step)(p, state, z), jnp.where(is_sharp, log_weight, fresh)


def _level(given: Given, state: Any) -> Array:
    if given.directions is not None:
        square = ((state.error @ given.directions) ** 2).sum(axis=-1)
    else:
        square, _ = (update if isinstance(state, update.State) else reduced).observe(state)
    return scaling.log_norm(square, state.exponent)
