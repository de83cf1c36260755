"""The noise scale of the population that the examples were drawn from, with its interval.

It is S ÷ m, where S = tr Σ and m = ‖G‖² (McCandlish et al. 2018, arXiv 1812.06162, appendix A).
The mean ḡ of n examples is longer than G by their own noise, so m̂ = ‖ḡ‖² − Ŝ/n is the unbiased
estimate. As a quadratic form in the nearly Gaussian ḡ, it has the cumulants

    κ₂ = 4 GᵀΣG / n + 2 tr Σ² / n²,        κ₃ = 24 GᵀΣ²G / n² + 8 tr Σ³ / n³.

Its limits are the values of m at which m̂ would lie at a given quantile. They are joined to those
of S as in Zou and Donner (2008), *Construction of confidence limits about effect measures*.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

_INTERVAL = 0.025  # the chance that is left on each side
# A lower bound that stands alone must hold at four standard errors. So must the claim that G is
# not 0, which any upper bound makes.
_SURE = float(special.ndtr(-4))
_DRAWN = 256  # rows, from which the shape of Σ is measured


class Scale(NamedTuple):
    population_noise_scale: float | None  # None where the mean gradient cannot be told from 0
    population_noise_scale_low: float
    population_noise_scale_high: float | None  # None where that is in any doubt


class Rows(NamedTuple):
    """Gradients that each average `size` of the `examples`."""

    projections: np.ndarray  # (rows, directions)
    squares: np.ndarray  # (rows,): their squared distances from a centre that is near their mean
    spread: float  # their mean squared distance from the mean itself
    signal: float  # the squared length of the mean
    folding: float  # the relative variance that folding gives a ratio of two squared lengths
    examples: int
    size: int | None = None  # None if the rows are the examples themselves, each once


class _Shape(NamedTuple):
    """Of Σ ÷ tr Σ. A projection only ever makes these look larger, which widens the interval."""

    square_trace: float
    largest: float  # eigenvalue
    along_mean: float  # the variance in the direction of ḡ
    lean: float  # the correlation of a row's squared distance with its part along ḡ


def population_scale(rows: Rows) -> Scale:
    count, n = len(rows.squares), rows.examples
    spread = rows.spread * count / (count - 1)
    # The share of one row's covariance that their mean has: minibatches add noise of their own.
    share = 1 / count + (rows.size / (n - 1) if rows.size else 0)
    variance = spread * (rows.size * n / (n - 1) if rows.size else 1)
    # From here on, squared lengths are in units of the noise in the mean.
    unit, freedom = share * spread, min(count, n) - 1
    shape, signal = _shape_of(rows), rows.signal / unit - 1

    def score(chance: float) -> float:
        return float(-special.stdtrit(freedom, chance))

    def spread_errors(chance: float) -> tuple[float, float]:
        return _errors_of_log_mean(rows.squares, share * count, score(chance), chance)

    if signal <= _quantile(0, shape.largest, shape, score(_SURE)):
        # Nothing is known of the direction of G, so it is taken to be the noisiest.
        most = _limit(max(signal, 0), shape.largest, shape, -score(_SURE))
        down = math.hypot(spread_errors(_INTERVAL)[0], score(_INTERVAL) * math.sqrt(rows.folding))
        seen = signal > _quantile(0, shape.largest, shape, score(_INTERVAL))
        estimate = float(variance / (signal * unit)) if seen else None
        return Scale(estimate, float(variance / (most * unit) * math.exp(-down)), None)

    z, value = score(_INTERVAL), float(variance / (signal * unit))
    along = min(shape.largest, shape.along_mean * (signal + 1) / signal)
    less, more = (abs(math.log(_limit(signal, along, shape, s) / signal)) for s in (z, -z))
    # A heavy tail can fake a positive correlation, which would narrow the interval.
    opposed, (down, up) = max(-shape.lean, 0), spread_errors(_INTERVAL)

    def factor(one: float, other: float) -> float:
        return math.exp(
            math.sqrt(one**2 + other**2 + 2 * opposed * one * other + z**2 * rows.folding)
        )

    return Scale(value, value / factor(down, more), value * factor(up, less))


def _quantile(signal: float, along: float, shape: _Shape, score: float) -> float:
    """Of m̂, if m is `signal`, by Wilson and Hilferty's cube root. κ₃ is known only between two
    bounds, so each tail takes the one that makes it the longer."""
    linear, quadratic = 4 * signal * along, 2 * shape.square_trace
    variance = linear + quadratic
    if score > 0:
        third = (6 * linear + 4 * quadratic) * shape.largest
    else:
        third = 6 * linear * along + 4 * quadratic * shape.square_trace
    skew = max(third / variance**1.5, 1e-6)
    cube = max(1 + skew * score / 6 - skew**2 / 36, 0) ** 3
    return signal + math.sqrt(variance) * 2 / skew * (cube - 1)


def _limit(seen: float, along: float, shape: _Shape, score: float) -> float:
    """The m at whose quantile for `score` the estimate `seen` lies."""

    def excess(signal: float) -> float:
        return _quantile(signal, along, shape, score) - seen

    high = seen + 1
    while excess(high) < 0:
        high *= 2
    return float(optimize.brentq(excess, 0, high))


def _errors_of_log_mean(
    squares: np.ndarray, inflation: float, score: float, chance: float
) -> tuple[float, float]:
    """How far log Ŝ may be too high, by the jackknife, and how far too low.

    A sample with a heavy tail usually lacks the rare examples that carry much of the mean. With
    probability `chance`, a share −log(chance)/n of the population is larger than all of the sample.
    """
    n, total = len(squares), squares.sum()
    others = np.log(np.maximum(1 - squares / total, np.finfo(np.float32).eps))
    error = score * math.sqrt(inflation * (n - 1) * others.var())
    top = np.sort(squares)[-1 - math.isqrt(n) :]
    # Past the largest, they are taken to go on growing as the top √n do.
    top = top[top > 0]
    growth = math.exp(np.log(top[1:] / top[0]).mean()) if len(top) > 1 else 1.0
    unseen = -math.log(chance) * max(growth * top[-1] / total - 1 / n, 0)
    return error, math.hypot(error, math.log1p(unseen))


def _shape_of(rows: Rows) -> _Shape:
    """From the angles between rows that are drawn in proportion to their squared distances, so
    that a few large ones count for as much as they do in Σ."""
    count, weights = len(rows.squares), rows.squares / rows.squares.sum()
    order = np.argsort(weights, kind="stable")
    if count > _DRAWN:
        drawn = np.searchsorted(np.cumsum(weights[order]), (np.arange(_DRAWN) + 0.5) / _DRAWN)
        drawn, times = np.unique(drawn, return_counts=True)
        order, weights = order[drawn], times / _DRAWN
    else:
        weights = weights[order]
    mean = rows.projections.mean(axis=0, dtype=np.float64)
    noise = rows.projections[order] - mean
    directions = _unit(noise)
    # A row's own share of ḡ says nothing of G, nor does its angle with itself of Σ.
    towards = (directions * _unit(mean - noise / (count - 1))).sum(axis=1)
    pairs = np.sqrt(np.outer(weights, weights))
    np.fill_diagonal(pairs, 0)
    if not pairs.any():
        return _Shape(1.0, 1.0, 1.0, -1.0)
    gram = pairs * (directions @ directions.T) / np.linalg.norm(pairs)
    square_trace = max(float((gram**2).sum()), 1 / rows.projections.shape[1])
    largest = max(float(np.linalg.eigvalsh(gram)[-1]), square_trace)
    along, sizes = float(weights @ towards**2), rows.squares / rows.squares.mean()
    covariance = float(weights @ (np.sqrt(sizes[order]) * towards))
    lean = covariance / math.sqrt(along * sizes.var()) if along * sizes.var() > 0 else 0.0
    return _Shape(square_trace, largest, along, float(np.clip(lean, -1, 1)))


def _unit(vectors: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors / np.where(lengths > 0, lengths, 1)
