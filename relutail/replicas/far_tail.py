"""A model's far tail: its own step as the chain of a weighted ensemble, and its gradient's norm
as the level. The distance from the start would not do, since flat directions never settle."""

import math
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np
from jax import Array

from relutail.ensemble.ladder import End
from relutail.ensemble.reading import FarTail, read_up_to_overflow
from relutail.ensemble.rounds import Chain
from relutail.ensemble.run import Climb, Snapshot
from relutail.ensemble.windows import PLAIN
from relutail.gate import optimizers
from relutail.gate.far_tail import FIRST_SLOT, REACH_OF_OWN_CODE
from relutail.replicas import round_off
from relutail.replicas.dynamics import COMPILER_OPTIONS, Dynamics, Given, State, each, observe
from relutail.replicas.training import Training

_LEAP = 4.0  # e-folds: twice what one sharp example may raise the level by


class ModelClimb(Climb):
    """It starts from where these `rows` of the plain replicas ended."""

    def __init__(self, trained: Training, rows: np.ndarray, snapshot: Snapshot | None) -> None:
        self._trained, setup = trained, trained.setup
        # A power of two divides the slots, or `lax.map` would compile a second copy for the rest.
        moves = _Moves(setup.dynamics, 2 ** int(math.log2(setup.plan.widest)))
        x64, options = jax.config.jax_enable_x64, tuple(COMPILER_OPTIONS.items())  # type: ignore[attr-defined]
        own_code = not isinstance(setup.run.optimizer, str)
        super().__init__(
            Chain(moves, _Level(moves.width), x64, options, level_takes_data=True),
            setup.given,
            jax.tree.map(lambda leaf: leaf[rows], trained.kept.state),
            seed=setup.run.seed,
            most_steps=setup.plan.far_steps,
            beyond=math.log(REACH_OF_OWN_CODE) if own_code else -math.inf,
            leap=_LEAP if setup.plan.rare_examples else 0.0,
            slots=setup.plan.far_slots,
            snapshot=snapshot if snapshot and "climbing" in snapshot else None,
        )

    def snapshot(self) -> Snapshot:
        return self._trained.snapshot() | super().snapshot() | {"climbing": np.array(True)}

    def finish(self) -> FarTail:
        found = super().finish()
        return read_up_to_overflow(self.ladder) if self.ladder.end is End.OVERFLOWED else found

    def _take_stretch(self, cores: Executor) -> None:
        """With no noise, the plain steps that come first would settle on round-off, and its tail
        would pass for the model's."""
        if self.ladder.window != PLAIN:
            return super()._take_stretch(cores)
        before, began = jax.tree.leaves(self._population.states().weights), self.ladder.steps
        super()._take_stretch(cores)
        after = jax.tree.leaves(self._population.states().weights)
        starts = jax.tree.leaves(self._trained.setup.starts.weights)
        with np.errstate(all="ignore"):  # a slot may have overflowed
            moved = sum(round_off.squares(a - b) for a, b in zip(after, before, strict=True))
        finest = sum(round_off.resolution(a, s[:1]) for a, s in zip(after, starts, strict=True))
        stalled = round_off.has_stalled(moved, finest, self.ladder.steps - began)
        if stalled.mean() > round_off.MOST_STALLED and self.ladder.end is not End.OVERFLOWED:
            self.ladder.end = End.ROUND_OFF


@dataclass(frozen=True)
class _Moves:
    dynamics: Dynamics
    width: int

    def __call__(self, given: Given, state: State, slots: Array, number: Array) -> State:
        def step(state: State, replica: Array) -> State:
            return self.dynamics.step(given, state, replica, number)

        state = state._replace(memory=optimizers.rekeyed(state.memory, slots, number))
        return each(step, self.width, state, FIRST_SLOT + slots)


@dataclass(frozen=True)
class _Level:
    width: int

    def __call__(self, given: Given, state: State) -> Array:
        return each(partial(observe, given), self.width, state).log_gradient_norm
