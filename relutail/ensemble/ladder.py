"""The climb, as decided on the host: where the next window lies, and when one has been measured."""

import math
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from relutail.ensemble import judging
from relutail.ensemble.windows import BINS, PLAIN, Measured, Window

ROUNDS_A_STRETCH = 64
STRETCHES_TO_SPREAD = 2  # over a new window, after which the slots are weighed by its slope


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
    ROUND_OFF = 8  # nothing else moves it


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
    moved: int = 0  # which way the weight had moved, if any, when a window was last judged
    goal: float = math.inf  # the level that a power law must reach
    steps: int = 0
    end: End = End.NOT_YET

    def halves(self, stretches: int) -> np.ndarray:
        """The window's last two runs of this many stretches."""
        recent = self.tallies[-2 * stretches :]
        return np.stack([_log_sum(recent[:stretches]), _log_sum(recent[stretches:])])

    def shares(self, stretches: int, first: int = 0) -> np.ndarray:
        """(ensembles, BINS): `judging.by_bin` over the last stretches."""
        return judging.by_bin(_log_sum(self.tallies[-stretches:]), first)

    def log_usual(self) -> np.ndarray:
        """Each bin's weight lately. It only steers the slots, so the ensembles may share it."""
        if len(self.tallies) <= STRETCHES_TO_SPREAD:
            return np.full(BINS, -np.inf, np.float32)
        with np.errstate(divide="ignore"):
            recent = self.shares((len(self.tallies) - STRETCHES_TO_SPREAD + 1) // 2)
            return np.log(recent.mean(axis=0)).astype(np.float32)

    def arrays(self) -> dict[str, np.ndarray]:
        parts = {
            name: [getattr(one, name) for one in self.measured] for name in Measured._fields
        } | {"window": [self.window, *(one.window for one in self.measured)]}
        own = {name: v for name, v in vars(self).items() if name not in ("measured", "window")}
        return {name: np.array(value) for name, value in (own | parts).items()}

    @classmethod
    def from_arrays(cls, saved: dict[str, np.ndarray]) -> "Ladder":
        window, *others = (Window(a, b, int(c), d, e) for a, b, c, d, e in saved["window"].tolist())
        numbers = "slope", "refits", "doublings", "moved", "goal", "steps"
        return cls(
            measured=list(map(Measured, others, saved["top"].tolist(), saved["log_mass"])),
            window=window,
            tallies=list(saved["tallies"]),
            medians=saved["medians"].tolist(),
            end=End(int(saved["end"])),
            **{name: saved[name].item() for name in numbers},
        )


def _log_sum(tallies: list[np.ndarray]) -> np.ndarray:
    """A window's weights span far less than float64 does."""
    with np.errstate(divide="ignore"):
        return np.log(np.exp(np.array(tallies, float)).sum(axis=0))
