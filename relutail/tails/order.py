"""Whether the order of some values carries information: are they sorted, smooth, or a series?"""

import numpy as np

_FEWEST = 20
_KNOTS = 40
_STANDARD_ERRORS = 3.7
_BLOCK_COUNTS = (4, 16, 64, 256, 1024)
_MOST_TURNS = 20


def is_sorted(values: np.ndarray) -> bool:
    """Whether they only rise or only fall, and are too many to do so by chance."""
    if len(values) < _FEWEST or values[0] == values[-1]:
        return False
    earlier, later = values[:-1], values[1:]
    return bool((later >= earlier).all() or (later <= earlier).all())


def is_smooth(values: np.ndarray) -> bool:
    """Whether they follow a curve, with no noise about it."""
    rising = np.compress(values[1:] != values[:-1], values[1:] > values[:-1])
    turns = int(np.count_nonzero(rising[1:] != rising[:-1]))
    return len(rising) > 0 and turns <= min(_MOST_TURNS, len(rising) / _MOST_TURNS - 1)


def is_dependent(values: np.ndarray, descending: np.ndarray | None = None) -> bool:
    """Whether a shuffle would hardly ever leave neighbours, or stretches, so alike.

    Each test is of scores that depend on ranks alone, so its level holds for any law.
    `descending` are the same values, if they have been sorted already.
    """
    if len(values) < _FEWEST:
        return False
    knots, shares = _shares_above(np.sort(values)[::-1] if descending is None else descending)
    step = np.searchsorted(knots, values, side="right") - 1
    # The first score weighs all values alike, and the second the largest, which may cluster alone.
    return any(
        len(knots) > 1 and _strongest_pattern(score[step]) > _STANDARD_ERRORS
        for score in (shares, -np.log(shares))
    )


def _shares_above(descending: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A few values, with their ranks over n. They stand in for ranking all, which is slow."""
    n = len(descending)
    spaced = np.append(np.geomspace(1, n, _KNOTS), np.linspace(1, n, _KNOTS))
    ranks = np.unique(spaced.round().astype(int))[::-1]
    knots, first = np.unique(descending[ranks - 1], return_index=True)
    return knots, ranks[first] / (n + 1)


def _strongest_pattern(score: np.ndarray) -> float:
    """In standard errors: the likeness of neighbours, or the spread between blocks of any size."""
    n = len(score)
    z = score - score.mean()
    z /= np.sqrt(z @ z / n)
    # A skewed score gives these statistics a long right tail.
    skew = float(np.einsum("i,i,i", z, z, z) / n)
    found = [_normal_score(z[1:] @ z[:-1] / np.sqrt(n), skew**2 / np.sqrt(n))]
    for blocks in _BLOCK_COUNTS:
        if n >= 4 * blocks:
            edges = np.linspace(0, n, blocks + 1).round().astype(int)
            spread = np.sum(np.add.reduceat(z, edges[:-1]) ** 2 / np.diff(edges))
            freedom = blocks - 1
            skewness = np.sqrt(8 / freedom) + skew**2 * np.sqrt(2 * blocks) / n * 2
            found.append(_normal_score((spread - freedom) / np.sqrt(2 * freedom), skewness))
    return max(found)


def _normal_score(z: float, skewness: float) -> float:
    """Wilson and Hilferty's transform, for a statistic with mean 0 and variance 1."""
    skewness = max(skewness, 1e-6)
    return float(6 / skewness * (np.cbrt(1 + skewness * z / 2) - 1) + skewness / 6)
