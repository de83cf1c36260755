"""The climb, as decided on the host: where the next window lies, and when one has been measured."""

import math
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from relutail.ensemble import judging
from relutail.ensemble.windows import PLAIN, Measured, Window

ROUNDS_A_STRETCH = 64


class End(IntEnum):
    """Why the climb ended."""

    NOT_YET = 0
    FAR_ENOUGH = 1
    OUT_OF_STEPS = 2
    TOO_STEEP = 3  # no slot gets any higher
    LEAPS = 4  # the chain gets this high in one leap, which resampling cannot help
    RISING = 5
    FALLING = 6
    OVERFLOWED = 7


@dataclass
class Ladder:
    """All that the host knows of a climb. With the slots' states, it is enough to carry on."""

    measured: list[Measured] = field(default_factory=list)
    window: Window = PLAIN  # the one that is being measured
    tallies: list[np.ndarray] = field(default_factory=list)  # its log masses, stretch by stretch
    medians: list[float] = field(default_factory=list)  # of the plain steps that come first
    slope: float = 0.0  # expected in the window
    refits: int = 0
    doublings: int = 0
    goal: float = math.inf  # the level that a power law must reach
    steps: int = 0
    end: End = End.NOT_YET

    def halves(self, stretches: int) -> np.ndarray:
        """The window's last two runs of this many stretches."""
        recent = np.array(self.tallies[-2 * stretches :], float)
        return np.logaddexp.reduce(recent.reshape(2, stretches, *recent.shape[1:]), axis=1)

    def shares(self, stretches: int) -> np.ndarray:
        """(ensembles, BINS), over the last stretches."""
        return judging.by_bin(np.logaddexp.reduce(np.array(self.tallies[-stretches:], float)))

    def arrays(self) -> dict[str, np.ndarray]:
        parts = {
            name: [getattr(one, name) for one in self.measured] for name in Measured._fields
        } | {"window": [self.window, *(one.window for one in self.measured)]}
        own = {name: v for name, v in vars(self).items() if name not in ("measured", "window")}
        return {name: np.array(value) for name, value in (own | parts).items()}

    @classmethod
    def from_arrays(cls, saved: dict[str, np.ndarray]) -> "Ladder":
        window, *others = (Window(a, b, int(c), d, e) for a, b, c, d, e in saved["window"].tolist())
        return cls(
            measured=list(map(Measured, others, saved["top"].tolist(), saved["log_mass"])),
            window=window,
            tallies=list(saved["tallies"]),
            medians=saved["medians"].tolist(),
            end=End(int(saved["end"])),
            **{n: saved[n].item() for n in ("slope", "refits", "doublings", "goal", "steps")},
        )
