"""The slow part of a series: pieces of parabolas, with jumps between them, after a warm-up.

What tells a trend from a long excursion is that an excursion is one of many. So a piece must be
long, and must explain far more than the series' own memory would by chance. Stationary series then
keep all of their excursions, in which their tail lies.
"""

from dataclasses import dataclass

import numpy as np
from numpy.polynomial import Polynomial

_BLOCKS, _SMALLEST_BLOCK = 200, 5
_SHORTEST_PIECE = 1 / 20  # of the series
_LONGEST_WARM_UP = 1 / 3
_MEMORY_SCALE = 1 / 40  # of the series: chance is measured over stretches this long
# Prices, in units of a block's long-run variance.
_PER_PIECE, _PER_DEGREE, _PER_WARM_UP, _PER_BLOCK_LEFT_OUT = 28, 9, 14, 3
_MOST_PULL = 3.0  # standard deviations: a block further out counts as if it were there
_ROUNDS = 8
_CLEAR_JUMP = 4  # standard deviations
_LEAST_NOISE = 1e-7


@dataclass(frozen=True)
class Piece:
    start: int
    stop: int
    curve: Polynomial


@dataclass(frozen=True)
class Trend:
    """The pieces follow one another to the end. What lies before the first is the warm-up."""

    pieces: tuple[Piece, ...]
    noise: float  # the long-run standard deviation of one block

    @property
    def start(self) -> int:
        return self.pieces[0].start

    @property
    def is_flat(self) -> bool:
        return len(self.pieces) == 1 and self.pieces[0].curve.degree() == 0

    def values(self) -> np.ndarray:
        """At every place; through the warm-up, it stays at its first value."""
        parts = [piece.curve(np.arange(piece.start, piece.stop)) for piece in self.pieces]
        return np.concatenate([np.full(self.start, parts[0][0]), *parts])

    def jumps(self) -> list[int]:
        """Where it changes at once, as at a step of a schedule."""
        return [
            after.start
            for before, after in zip(self.pieces, self.pieces[1:], strict=False)
            if abs(after.curve(after.start) - before.curve(after.start)) > _CLEAR_JUMP * self.noise
        ]


def of_level(values: np.ndarray) -> Trend:
    """The trend of the median."""
    edges = block_edges(len(values))
    trend = _fit(np.array([np.median(block) for block in np.split(values, edges[1:-1])]), edges)
    return _sharpened(trend, values, edges[1])


def of_spread(deviations: np.ndarray) -> Trend:
    """The trend of the log of the deviations' usual size."""
    edges = block_edges(len(deviations))
    sizes = np.abs(deviations)
    usual = np.array([np.quantile(block, 0.6) for block in np.split(sizes, edges[1:-1])])
    least = max(float(np.median(usual)) * 1e-3, 1e-15)
    trend = _fit(np.log(np.maximum(usual, least)), edges)
    return _sharpened(trend, np.log(np.maximum(sizes, least)), edges[1])


def block_edges(length: int) -> np.ndarray:
    count = max(min(_BLOCKS, length // _SMALLEST_BLOCK), 1)
    return np.linspace(0, length, count + 1).round().astype(int)


def _fit(blocks: np.ndarray, edges: np.ndarray) -> Trend:
    """Cut into pieces, fit each robustly, and repeat with the outlying blocks pulled in."""
    times = (edges[:-1] + edges[1:] - 1) / 2
    shape = [(0, len(blocks), 0)]
    for _ in range(_ROUNDS):
        curves = [_robust_curve(times[a:b], blocks[a:b], degree) for a, b, degree in shape]
        first = shape[0][0]
        fitted = np.concatenate(
            [np.full(first, curves[0](times[first]))]
            + [curve(times[a:b]) for curve, (a, b, _) in zip(curves, shape, strict=True)]
        )
        rest = blocks - fitted
        limit = _MOST_PULL * _deviation(rest[first:])
        pulled = np.clip(rest, -limit, limit)
        noise = _long_run_deviation(pulled[first:])
        pulled[:first] = rest[:first]
        previous, shape = shape, _cheapest_pieces((fitted + pulled) / noise)
        if shape == previous:
            break
    pieces = (
        Piece(int(edges[a]), int(edges[b]), curve)
        for curve, (a, b, _) in zip(curves, previous, strict=True)
    )
    return Trend(tuple(pieces), noise)


def _deviation(rest: np.ndarray) -> float:
    """A standard deviation that a fifth of the values cannot move."""
    return max(float(np.quantile(np.abs(rest), 0.8)) / 1.28, _LEAST_NOISE)


def _long_run_deviation(rest: np.ndarray) -> float:
    """From second differences of long stretches, which see the memory but hardly a trend."""
    found = _LEAST_NOISE
    for span in {1, max(round(len(rest) * _MEMORY_SCALE), 1)}:
        kernel = np.repeat([1, -2, 1], span) / np.sqrt(6 * span)
        if len(rest) > len(kernel):
            bends = np.convolve(rest, kernel, "valid")
            limit = _MOST_PULL * _deviation(bends)
            found = max(found, float(np.sqrt(np.mean(np.clip(bends, -limit, limit) ** 2))))
    return found


def _robust_curve(times: np.ndarray, blocks: np.ndarray, degree: int) -> Polynomial:
    """Huber's regression."""
    domain = times[0] - 0.5, times[-1] + 0.5
    powers = np.vander(np.interp(times, domain, (-1, 1)), degree + 1, increasing=True)
    weight = np.ones(len(times))
    for _ in range(6):
        weighted = powers.T * weight
        coefficients = np.linalg.solve(weighted @ powers, weighted @ blocks)
        rest = np.abs(blocks - powers @ coefficients)
        limit = 2 * float(np.median(rest)) + _LEAST_NOISE
        weight = limit / np.maximum(rest, limit)
    return Polynomial(coefficients, domain)


def _cheapest_pieces(blocks: np.ndarray) -> list[tuple[int, int, int]]:
    """Each piece's first block, end and degree, by dynamic programming over where it starts."""
    count = len(blocks)
    shortest = min(max(round(count * _SHORTEST_PIECE), 4), count)
    price, degree = _piece_prices(blocks)
    best = np.full(count + 1, np.inf)  # the price of all before each block
    warm_up = np.arange(min(int(count * _LONGEST_WARM_UP), count - shortest) + 1)
    best[warm_up] = (warm_up > 0) * _PER_WARM_UP + _PER_BLOCK_LEFT_OUT * warm_up
    starts: dict[int, int] = {}
    for stop in range(shortest, count + 1):
        totals = best[: stop - shortest + 1] + price[: stop - shortest + 1, stop - 1] + _PER_PIECE
        if totals.min() < best[stop]:
            starts[stop], best[stop] = int(totals.argmin()), totals.min()
    shape, stop = [], count
    while stop in starts:
        shape.append((starts[stop], stop, int(degree[starts[stop], stop - 1])))
        stop = starts[stop]
    return shape[::-1]


def _piece_prices(blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each first and last block, the least sum of squares plus prices, and its degree.

    Each degree takes off the square of a projection on a discrete Legendre polynomial.
    """
    offset = np.subtract.outer(-np.arange(len(blocks)), -np.arange(len(blocks))).astype(float)
    y = np.where(offset >= 0, blocks - blocks[:, None], 0)
    total, first, second, square = (np.cumsum(y * by, axis=1) for by in (1, offset, offset**2, y))
    n = np.maximum(offset + 1, 3)
    slope = first - (n - 1) / 2 * total
    bend = second - (n - 1) * first + (n - 1) * (n - 2) / 6 * total
    gains = [
        total**2 / n,
        slope**2 * 12 / (n * (n**2 - 1)) - _PER_DEGREE,
        bend**2 * 180 / (n * (n**2 - 1) * (n**2 - 4)) - _PER_DEGREE,
    ]
    prices = square - np.cumsum(gains, axis=0)
    return prices.min(axis=0), prices.argmin(axis=0)


def _sharpened(trend: Trend, values: np.ndarray, block: int) -> Trend:
    """With each joint moved from the edge of a block to the very place."""
    pieces = list(trend.pieces)
    for place, (before, after) in enumerate(zip(trend.pieces, trend.pieces[1:], strict=False)):
        near = np.arange(after.start - block, after.start + block)
        worse = np.abs(values[near] - before.curve(near)) - np.abs(values[near] - after.curve(near))
        joint = int(near[0] + np.argmin(np.append(0, np.cumsum(worse))))
        pieces[place] = Piece(pieces[place].start, joint, before.curve)
        pieces[place + 1] = Piece(joint, after.stop, after.curve)
    return Trend(tuple(pieces), trend.noise)
