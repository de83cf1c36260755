"""Windows, joined where they overlap into one density and one survival curve.

Every quantity has a row for all the ensembles, and then a row for all but each one: its error
is the jackknife's.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from relutail.ensemble.windows import CELLS, CELLS_A_BIN, Measured

_LINK = 0.25  # of an overlap: the part furthest from the upper window's floor
_LAST_BINS = 16  # whose slope carries the curve on past its end


class Density(NamedTuple):
    """The stationary weight between `edges`, up to a factor."""

    edges: np.ndarray
    log_mass: np.ndarray  # (rows, bins)
    log_below: np.ndarray  # (rows,): the weight below the first edge

    @property
    def centres(self) -> np.ndarray:
        return (self.edges[1:] + self.edges[:-1]) / 2

    def slope(self, low: float, high: float) -> np.ndarray:
        """The index between two levels, by least squares over three bins or more."""
        outside = np.maximum(low - self.centres, self.centres - high)
        used = outside <= max(0, np.sort(outside)[min(2, len(outside) - 1)])
        widths, centres = np.diff(self.edges)[used], self.centres[used]
        offsets = centres - np.average(centres, weights=widths)
        weights = -widths * offsets / np.dot(widths, offsets**2)
        logs = self.log_mass[:, used] - np.log(widths)
        # A wide bin's mean density exceeds that at its centre, and bins differ in width.
        half_fall = np.maximum(abs(np.dot(logs[0], weights)) * widths / 2, 1e-9)
        return (logs - half_fall - np.log(-np.expm1(-2 * half_fall) / (2 * half_fall))) @ weights

    def last_slope(self) -> np.ndarray:
        peak = int(np.argmax(self.log_mass[0] - np.log(np.diff(self.edges))))
        falling = len(self.edges) - 1 - peak
        bins = min(_LAST_BINS, falling // 2 if falling > 4 else _LAST_BINS, len(self.edges) - 1)
        return self.slope(self.edges[-1 - bins], self.edges[-1])

    def log_survival(self) -> np.ndarray:
        """At each edge. What lies past the last is reckoned from the slope there."""
        fall = np.maximum(self.last_slope() * (self.edges[-1] - self.edges[-2]), 1e-3)
        past = self.log_mass[:, -1] - np.log(np.expm1(fall))
        masses = np.column_stack([self.log_below, self.log_mass, past])
        above = np.logaddexp.accumulate(masses[:, ::-1], axis=1)[:, ::-1]
        return above[:, 1:] - above[:, :1]


def error_of(rows: np.ndarray) -> np.ndarray:
    """The standard error of the first row."""
    return np.sqrt((len(rows) - 2) * rows[1:].var(axis=0))


def unexplained(difference: np.ndarray) -> np.ndarray:
    """The part of a difference that one standard error does not explain."""
    return np.maximum(abs(difference[0]) - error_of(difference), 0)


def joined(ladder: Sequence[Measured], halves: slice = slice(None)) -> Density:
    """The density that a ladder of windows gives, over both halves of their rounds or just one."""
    first = ladder[0]
    edges = [np.array([first.window.edge(1)])]
    below = _log_masses(first, np.array([first.window.low, edges[0][0]]), halves)[:, 0]
    masses, shift = [], np.zeros((len(below), 1))
    for place, one in enumerate(ladder):
        if place:
            link = _overlap(ladder[place - 1], one, 1 - _LINK, 1)
            shift += _log_masses(ladder[place - 1], link, halves) - _log_masses(one, link, halves)
        start = edges[-1][-1]
        own = np.linspace(start, one.top, max(1, round((one.top - start) / one.window.width)) + 1)
        masses.append(_log_masses(one, own, halves) + shift)
        edges.append(own[1:])
    return Density(np.concatenate(edges), np.concatenate(masses, axis=1), below)


def mismatches(ladder: Sequence[Measured]) -> np.ndarray:
    """(links, rows): how many more nats each window falls than the one below, where they join.

    Far from its floor a window forgets it, and the two agree. They do not if the chain reaches
    these levels in one leap from below the floor.
    """

    def mismatch(lower: Measured, upper: Measured) -> np.ndarray:
        edges = _overlap(lower, upper, 1 - 2 * _LINK, 1 - _LINK, 1)
        return np.diff(_log_masses(lower, edges) - _log_masses(upper, edges))[:, 0]

    return np.array([mismatch(*pair) for pair in pairwise(ladder)])


def doubts(ladder: Sequence[Measured], levels: np.ndarray) -> np.ndarray:
    """By how many nats the floors may have bent the curve, from the first level to each."""
    if len(ladder) == 1:
        return np.zeros(len(levels))
    links = np.array([one.top for one in ladder[:-1]])[:, None]
    return unexplained(mismatches(ladder).T @ ((levels[0] < links) & (links <= levels)))


def _overlap(lower: Measured, upper: Measured, *shares: float) -> np.ndarray:
    return upper.window.low + np.array(shares) * (lower.top - upper.window.low)


def _log_masses(one: Measured, edges: np.ndarray, halves: slice = slice(None)) -> np.ndarray:
    """(rows, intervals): the window's weight between `edges`."""
    mass = np.exp(one.log_mass[halves].astype(float)).sum(axis=0)
    mass /= mass[:, one.window.first_compared * CELLS_A_BIN :].sum(axis=1, keepdims=True)
    rows = np.vstack([np.ones(len(mass)), 1 - np.eye(len(mass))]) @ mass
    above = np.log(np.maximum(np.cumsum(rows[:, ::-1], axis=1)[:, ::-1], math.ulp(0)))
    cells = one.window.low + np.arange(CELLS) * one.window.width / CELLS_A_BIN
    at_edges = np.exp([np.interp(edges, cells, row) for row in above])
    return np.log(np.maximum(-np.diff(at_edges), 1e-300))
