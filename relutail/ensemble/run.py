"""Independent weighted ensembles that climb a chain's tail, in stretches that can be saved."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from relutail.ensemble import rounds
from relutail.ensemble.ladder import ROUNDS_A_STRETCH, End, Ladder
from relutail.ensemble.reading import FarTail, read
from relutail.ensemble.rounds import Chain, Population, Tally
from relutail.ensemble.steering import steer
from relutail.ensemble.windows import BINS, PLAIN

Snapshot = dict[str, np.ndarray]
ENSEMBLES, SLOTS = 8, 256
_ENTRANTS = 8  # distinct states with which each ensemble re-enters a window


class Climb:
    """One measurement of a chain's far tail.

    `start` holds any number of the chain's states, best near its stationary law. The climb takes
    about `most_steps` at most, in each of `ENSEMBLES` × `slots` slots. It calls a tail a power law
    only after following it for eight decades, and past the level `beyond`.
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
        slots: int = SLOTS,
        snapshot: Snapshot | None = None,
    ) -> None:
        self._chain, self._data, self._seed = chain, data, seed
        self._most_steps, self._beyond = most_steps, beyond
        rows = np.arange(ENSEMBLES * slots) % len(jax.tree.leaves(start)[0])
        state = _rows(start, rows)
        self._population = Population(state, np.full((ENSEMBLES, slots), -math.log(slots), "f4"))
        self._entrants, self.ladder = state, Ladder()
        if snapshot is not None:
            leaves, structure = jax.tree.flatten((self._population, self._entrants))
            saved = [snapshot[f"slots{place}"] for place in range(len(leaves))]
            self._population, self._entrants = structure.unflatten(saved)
            self.ladder = Ladder.from_arrays(snapshot)

    def stretches(self) -> Iterator[float]:
        """Climb, yielding the share that is done after each stretch. It ends at 1."""
        while not self.ladder.end:
            self._take_stretch()
            yield self._share_done()

    def finish(self, report: Callable[[float], None] = lambda _: None) -> FarTail:
        """Take the stretches that are left, giving `report` the share done, and read the result."""
        for share in self.stretches():
            report(share)
        return read(self.ladder)

    def snapshot(self) -> Snapshot:
        """All that it takes to carry on to the very same result."""
        leaves = jax.tree.leaves((self._population, self._entrants))
        return self.ladder.arrays() | {f"slots{i}": np.array(v) for i, v in enumerate(leaves)}

    def _take_stretch(self) -> None:
        ladder, window = self.ladder, self.ladder.window
        generator = np.random.default_rng([self._seed, ladder.steps])
        uniforms = generator.random((ROUNDS_A_STRETCH, ENSEMBLES, BINS), np.float32)
        self._population, tally = rounds.advance(
            self._chain,
            self._data,
            self._population,
            self._entrants,
            window,
            ladder.steps,
            uniforms,
        )
        ladder.steps += ROUNDS_A_STRETCH * window.period
        if tally.overflowed:
            ladder.end = End.OVERFLOWED
            return
        steer(ladder, tally.log_mass, float(tally.square_rise), tally.level, self._beyond)
        if not ladder.end and ladder.steps >= self._most_steps:
            ladder.end = End.OUT_OF_STEPS
        if ladder.end:
            return
        if ladder.window.floor != window.floor:
            self._choose_entrants(tally)
        if ladder.window != window:
            self._confine(tally)
        elif ladder.measured and len(ladder.tallies) == 2:
            self._weigh_as_expected(tally)

    def _choose_entrants(self, tally: Tally) -> None:
        """Each ensemble's own states that lie just above the new floor."""
        height = tally.level - self.ladder.window.floor
        nearest = np.lexsort((abs(height), height < 0))
        counts = np.clip((height >= 0).sum(axis=1, keepdims=True), 1, _ENTRANTS)
        chosen = np.take_along_axis(nearest, np.arange(height.shape[1]) % counts, axis=1)
        self._entrants = _rows(self._population.state, _flat(chosen))

    def _confine(self, tally: Tally) -> None:
        """Take the weight from slots outside the new window. Resampling then reuses them."""
        window = self.ladder.window
        outside = np.maximum(window.floor - np.maximum(tally.level, -1e30), tally.level - window.ceiling)
        kept = outside <= np.maximum(outside.min(axis=1, keepdims=True), 0)
        self._set_weights(np.where(kept, self._population.log_weight, -np.inf))

    def _weigh_as_expected(self, tally: Tally) -> None:
        """Slots spread over a window long before its weights do. A good guess saves that wait."""
        window = self.ladder.window
        bins = np.clip((tally.level - window.low) // window.width, 0, BINS - 1)
        sharing = (bins[:, :, None] == bins[:, None, :]).sum(axis=2)
        self._set_weights(-self.ladder.slope * window.width * bins - np.log(sharing))

    def _set_weights(self, log_weight: np.ndarray) -> None:
        log_weight = log_weight - np.logaddexp.reduce(log_weight, axis=1, keepdims=True)
        self._population = self._population._replace(log_weight=log_weight.astype(np.float32))

    def _share_done(self) -> float:
        ladder = self.ladder
        if ladder.end:
            return 1.0
        share = ladder.steps / self._most_steps
        if ladder.window != PLAIN and ladder.measured:
            low = ladder.measured[0].window.low
            share = max(share, 0.9 * min(1, (ladder.measured[-1].top - low) / (ladder.goal - low)))
        return share


def _rows(state: Any, rows: np.ndarray) -> Any:
    return jax.tree.map(lambda leaf: np.asarray(leaf)[rows], state)


def _flat(slots: np.ndarray) -> np.ndarray:
    return (slots + slots.shape[1] * np.arange(len(slots))[:, None]).ravel()
