"""Independent weighted ensembles that climb a chain's tail, in stretches that can be saved."""

import math
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import numpy as np

from relutail import devices
from relutail.ensemble.ladder import ROUNDS_A_STRETCH, STRETCHES_TO_SPREAD, End, Ladder
from relutail.ensemble.population import ENSEMBLES, Population
from relutail.ensemble.reading import FarTail, read
from relutail.ensemble.rounds import Chain
from relutail.ensemble.steering import steer
from relutail.ensemble.windows import BINS

Snapshot = dict[str, np.ndarray]
SLOTS = 256  # in each ensemble


class Climb:
    """One measurement of a chain's far tail.

    `start` holds any number of the chain's states, best near its stationary law. The climb takes
    about `most_steps` at most, in each of `ENSEMBLES` × `slots` slots. It calls a tail a power law
    only after following it for eight decades, and past the level `beyond`. Windows overlap by
    `leap` where they can: give it if rare steps may rise much further than the usual ones. If those
    are known to be short and drawn often, `leaps_are_met`: windows that disagree then only widen
    the errors, and do not end the climb.
    """

    def __init__(
        self,
        chain: Chain,
        data: Any,
        start: Any,
        *,
        seed: int = 0,
        most_steps: int = 500_000,
        beyond: float = -math.inf,
        leap: float = 0.0,
        leaps_are_met: bool = False,
        slots: int = SLOTS,
        snapshot: Snapshot | None = None,
    ) -> None:
        self._seed, self._most_steps, self._beyond, self._leap = seed, most_steps, beyond, leap
        self._leaps_are_met = leaps_are_met
        self._population, self.ladder = Population(chain, data, start, slots), Ladder()
        if snapshot is not None:
            self._population.restore(snapshot)
            self.ladder = Ladder.from_arrays(snapshot)

    def stretches(self) -> Iterator[float]:
        """Climb, yielding the share that is done after each stretch. It ends at 1."""
        with ThreadPoolExecutor(devices.threads()) as cores:
            while not self.ladder.end:
                self._take_stretch(cores)
                yield self._share_done()

    def finish(self) -> FarTail:
        """Take any stretches that are left, and read the result."""
        for _ in self.stretches():
            pass
        return read(self.ladder)

    def snapshot(self) -> Snapshot:
        """All that it takes to carry on to the very same result."""
        return self.ladder.arrays() | self._population.arrays()

    def _take_stretch(self, cores: Executor) -> None:
        ladder, window = self.ladder, self.ladder.window
        generator = np.random.default_rng([self._seed, ladder.steps])
        uniforms = generator.random((ROUNDS_A_STRETCH, ENSEMBLES, BINS), np.float32)
        tally = self._population.advance(window, ladder.log_usual(), ladder.steps, uniforms, cores)
        ladder.steps += ROUNDS_A_STRETCH * window.period
        if tally.overflowed.any():
            ladder.end = End.OVERFLOWED
            return
        square_rise = float(tally.square_rise.mean())
        steer(
            ladder,
            tally.log_mass,
            square_rise,
            tally.level,
            self._beyond,
            self._leap,
            self._leaps_are_met,
        )
        if not ladder.end and ladder.steps >= self._most_steps:
            ladder.end = End.OUT_OF_STEPS
        if ladder.end:
            return
        if ladder.window.floor != window.floor:
            self._population.choose_entrants(tally, ladder.window)
        if ladder.window != window:
            self._population.confine(tally.level, ladder.window)
        elif ladder.measured and len(ladder.tallies) == STRETCHES_TO_SPREAD:
            self._population.weigh_by_slope(tally.level, window, ladder.slope)

    def _share_done(self) -> float:
        ladder = self.ladder
        if ladder.end:
            return 1.0
        share = ladder.steps / self._most_steps
        if ladder.measured:
            low = ladder.measured[0].window.low
            share = max(share, 0.9 * min(1, (ladder.measured[-1].top - low) / (ladder.goal - low)))
        return share
