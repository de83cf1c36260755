"""A model's far tail: its own step as the chain of a weighted ensemble, and its gradient's norm
as the level. The distance from the start would not do, since flat directions never settle."""

import math
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from relutail.ensemble.ladder import End
from relutail.ensemble.reading import FarTail, read, read_up_to_overflow
from relutail.ensemble.rounds import Chain
from relutail.ensemble.run import SLOTS, Climb, Snapshot
from relutail.ensemble.windows import PLAIN
from relutail.gate import optimizers
from relutail.gate.chain import FIRST_SLOT
from relutail.gate.far_tail import REACH_OF_OWN_CODE
from relutail.replicas import round_off
from relutail.replicas.dynamics import COMPILER_OPTIONS, Dynamics, Given, State, each, observe
from relutail.replicas.scalar_walk import ScalarWalk
from relutail.replicas.setup import Setup
from relutail.replicas.tilt import Tilt
from relutail.replicas.training import Training

_LEAP = 4.0  # e-folds: twice what one sharp example may raise the level by
_MOST_LAWS = 3
_TILTED_SHARE = 0.08  # of the strides. More would shake the bins' weights: see `reweighed`
_OFTEN_ENOUGH = 0.01  # a stride, for a bin's few slots to meet such batches unaided
_MOVES_A_STRIDE = 0.5  # of a walk's own time: the pace for which the windows are laid out
_LONG_STRIDE = 16
_STRIDES_A_CLIMB = 4096  # about the fewest that it takes
_END_OF_BIAS_CORRECTIONS = 10_000  # steps. Adam's are no schedule, and die away as the climb begins
_SCHEDULED = (
    "The optimizer's step still changes with time, as under a schedule, so there is no stationary "
    "law. Raise steps to where it is constant, or give a constant lr."
)
_TOO_SLOW = (
    "The heaviest tail lies along a direction that batches seldom move. To follow it takes over "
    "{:,} steps, and far_steps is {:,}."
)


class Course(NamedTuple):
    """How the ensemble is to meet the batches that make the tail."""

    stride: int  # steps that it takes as one, so that a seldom moved direction keeps up
    slots: int  # in each ensemble
    most_steps: int
    has_leaps: bool  # whether rare batches make the tail
    tilt: Tilt | None


def course_for(setup: Setup, walks: list[ScalarWalk]) -> Course:
    """`walks` has the heaviest-tailed first."""
    heavy = [one for one in walks if one.index < math.inf and one.index <= 1 + 2 * walks[0].index]
    wanted = _MOVES_A_STRIDE * heavy[0].steps_to_move() if heavy else 1
    stride = 2 ** int(math.log2(np.clip(wanted, 1, 2**40)))
    tilt = None
    rare = [one for one in heavy if stride * one.chance_of_leaps() < _OFTEN_ENOUGH]
    if rare and setup.has_single_examples:
        tilt = Tilt.of([one.tilt() for one in rare[:_MOST_LAWS]], _TILTED_SHARE / stride)
    run, plan = setup.run, setup.plan
    # Long strides are dear, and few slots suffice where no batch that matters is rare.
    slots = run.far_slots or (SLOTS // 2 if stride >= _LONG_STRIDE and not rare else SLOTS)
    return Course(stride, slots, run.far_steps or plan.far_steps(slots, stride), bool(rare), tilt)


def obstacle(trained: Training, course: Course) -> FarTail | None:
    """What stands for the result, if a climb could not settle."""
    run = trained.setup.run
    if trained.setup.dynamics.optimizer is not None:
        made = optimizers.build(run.optimizer, run.lr)
        first = run.steps if trained.is_scheduled else max(run.steps, _END_OF_BIAS_CORRECTIONS)
        weights = jax.tree.map(lambda leaf: leaf[0], trained.kept.state.weights)
        if optimizers.changes_with_time(made, run.lr, weights, first):
            return FarTail("inconclusive", _SCHEDULED, 0, stationary=False)
    needed = course.stride * _STRIDES_A_CLIMB
    if course.stride > 1 and needed > 2 * course.most_steps:
        return FarTail("inconclusive", _TOO_SLOW.format(needed, course.most_steps), 0)
    return None


class ModelClimb(Climb):
    """It starts from where these `rows` of the plain replicas ended."""

    def __init__(
        self, trained: Training, rows: np.ndarray, course: Course, snapshot: Snapshot | None
    ) -> None:
        self._trained, setup = trained, trained.setup
        self._stride = course.stride
        self._has_known_leaps = course.tilt is not None and not setup.loss_draws
        # A power of two divides the slots, or `lax.map` would compile a second copy for the rest.
        moves = _Moves(setup.dynamics, 2 ** int(math.log2(setup.plan.widest)), course.stride)
        x64, options = jax.config.jax_enable_x64, tuple(COMPILER_OPTIONS.items())  # type: ignore[attr-defined]
        own_code = not isinstance(setup.run.optimizer, str)
        super().__init__(
            Chain(
                moves,
                _Level(moves.width),
                x64,
                options,
                level_takes_data=True,
                tilted=course.tilt is not None,
            ),
            (setup.given, course.tilt),
            jax.tree.map(lambda leaf: leaf[rows], trained.kept.state),
            seed=setup.run.seed,
            most_steps=course.most_steps // course.stride,
            beyond=math.log(REACH_OF_OWN_CODE) if own_code else -math.inf,
            leap=_LEAP if course.has_leaps else 0.0,
            leaps_are_met=self._has_known_leaps,
            slots=course.slots,
            snapshot=snapshot if snapshot and "climbing" in snapshot else None,
        )

    def snapshot(self) -> Snapshot:
        return self._trained.snapshot() | super().snapshot() | {"climbing": np.array(True)}

    def finish(self) -> FarTail:
        found = super().finish()
        if self._has_known_leaps and self.ladder.end is End.TOO_STEEP:
            # Leaps of one length can spoil a window, which does not undo a power law below it.
            below = read(replace(self.ladder, end=End.OUT_OF_STEPS))
            return found if below.alpha is None else below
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
        stalled = round_off.has_stalled(moved, finest, (self.ladder.steps - began) * self._stride)
        if stalled.mean() > round_off.MOST_STALLED and self.ladder.end is not End.OVERFLOWED:
            self.ladder.end = End.ROUND_OFF


@dataclass(frozen=True)
class _Moves:
    dynamics: Dynamics
    width: int
    stride: int

    def __call__(
        self, data: tuple[Given, Tilt | None], state: State, slots: Array, stride: Array
    ) -> State | tuple[State, Array]:
        given, tilt = data

        def take_stride(state: State, replica: Array) -> tuple[State, Array]:
            def take_step(place: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
                (state, total), number = carry, stride * self.stride + jnp.int32(place)
                if tilt is None:
                    return self.dynamics.step(given, state, replica, number), total
                state, log_weight = self.dynamics.tilted_step(given, tilt, state, replica, number)
                return state, total + log_weight

            return lax.fori_loop(0, self.stride, take_step, (state, jnp.float32(0)))

        state = state._replace(memory=optimizers.rekeyed(state.memory, slots, stride))
        moved = each(take_stride, self.width, state, FIRST_SLOT + slots)
        return moved[0] if tilt is None else moved


@dataclass(frozen=True)
class _Level:
    width: int

    def __call__(self, data: tuple[Given, Tilt | None], state: State) -> Array:
        return each(partial(observe, data[0]), self.width, state).log_gradient_norm
