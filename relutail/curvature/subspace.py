"""Choosing the directions: double their number until the critical step size stops moving.

H's top eigenvectors are not enough. The variance often becomes infinite through a few examples,
whose own directions count for little in the mean. So half of the new directions are those into
which the examples throw the critical covariance, and half those into which H does.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from relutail.curvature.second_moment import (
    Critical,
    SecondMoment,
    Setting,
    square_root,
    squared_norms,
)
from relutail.curvature.sketch import Projected, Sketch
from relutail.theory.particles import WithError

_FIRST, _ENOUGH = 16, 128
_SETTLED, _THINNED = 0.002, 0.002
_MOST_DENSE_WORK = 2**33  # examples × directions³, for Hessians of high rank
_KICKS_TO_A_VECTOR = 16


class Subspace(NamedTuple):
    moment: SecondMoment
    criticals: dict[int, Critical]  # for each batch size
    earlier: dict[int, float]  # the critical step sizes with half as many directions
    least_error: float = 1e-4  # relative: the eigensolver's tolerance, or what thinning adds

    def lr_infinite_variance(self, b: int) -> WithError:
        """Its error joins the last doubling's change to the scatter of the probes."""
        lr = self.criticals[b].lr
        if not self.moment.bath:
            return WithError(lr, self.least_error * lr)
        one, other = (self.moment.critical(b, slice(i, None, 2)).lr for i in (0, 1))
        return WithError(
            lr, math.hypot(self.earlier[b] - lr, (one - other) / 2, self.least_error * lr)
        )


def takes_all(size: int, most: int) -> bool:
    return size <= min(most, _ENOUGH)


def whole_space(sketch: Sketch, size: int, setting: Setting, sizes: Sequence[int]) -> Subspace:
    sketch.add(np.eye(size))
    moment = SecondMoment(sketch.projected(), setting)
    return Subspace(moment, {b: moment.critical(b) for b in sizes}, {})


def grown(
    sketch: Sketch,
    leading: np.ndarray,
    setting: Setting,
    sizes: Sequence[int],
    most: int,
    rng: np.random.Generator,
) -> Subspace:
    """From a sketch that has its probes, and H's `leading` eigenvectors."""
    first = min(_FIRST, most // 2)
    sketch.add(_new_directions(leading[: first // 2], sketch.directions, first))
    wanted = first
    earlier: dict[int, float] = {}
    while True:
        moment = SecondMoment(sketch.projected(), setting)
        criticals = {b: moment.critical(b) for b in sizes}
        subspace, count = Subspace(moment, criticals, earlier), len(sketch.directions)
        if sketch.is_thinned:
            subspace = subspace._replace(least_error=_THINNED)
        if not moment.bath:
            return subspace
        settled = all(abs(lr / criticals[b].lr - 1) < _SETTLED for b, lr in earlier.items())
        too_dear = moment.is_dense and len(moment.projected.inside) * wanted**3 > _MOST_DENSE_WORK
        if wanted > most or (count >= _ENOUGH and settled) or (earlier and too_dear):
            return subspace
        earlier = {b: critical.lr for b, critical in criticals.items()}
        ends = [criticals[b] for b in {min(sizes), max(sizes)}]
        new = _proposals(sketch, moment, ends, wanted - count, rng)
        if not len(new):
            return subspace._replace(earlier=earlier)
        del moment, subspace  # they hold the sketch's table, which is about to be replaced
        sketch.add(new)
        # No last round is so small that its change would say nothing.
        wanted = 2 * wanted if wanted == most or 3 * wanted <= most else most


def _proposals(
    sketch: Sketch,
    moment: SecondMoment,
    ends: list[Critical],
    count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    assert moment.bath
    # Each end of the range of batch sizes counts alike, and so does an even spread.
    ends = [*ends, Critical(0, np.eye(len(moment.values)), 1.0)]
    energies = [
        abs(e.shape.diagonal() @ moment.curvatures) + e.bath * moment.bath.trace for e in ends
    ]
    shape = sum(end.shape / energy for end, energy in zip(ends, energies, strict=True))
    bath = sum(end.bath / energy for end, energy in zip(ends, energies, strict=True))
    root = square_root(np.asarray(shape)) @ moment.modes.T
    known, probes = sketch.directions, moment.projected.across.shape[1]

    def kicks(places: np.ndarray) -> np.ndarray:
        found = []
        for group in np.array_split(places, -(-len(places) // _KICKS_TO_A_VECTOR)):
            spread = rng.standard_normal(known.shape[1], np.float32) * np.float32(bath**0.5)
            along = np.float32(rng.standard_normal(len(root)) @ root) - known @ spread
            first = _unit(sketch.kicks(group, spread + along @ known))
            # A second product brings out the sharpest part of what each example has outside.
            found.append(sketch.kicks(group, _unit(first - first @ known.T @ known).sum(axis=0)))
        return _unit(np.concatenate(found))

    order = np.argsort(-_leaks(moment.projected, root, bath))
    new = _new_directions(kicks(order[: -(-count // 2)]), known, count)
    images = sketch.images(root, (bath / probes) ** 0.5)
    known = np.concatenate([known, new])
    return np.concatenate([new, _new_directions(images, known, count - len(new))])


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-30)


def _leaks(projected: Projected, root: np.ndarray, bath: float) -> np.ndarray:
    """The variance that each example throws out of the directions."""
    thrown = projected.across @ np.float32(root.T)
    return np.square(thrown).sum(axis=2).mean(axis=1) + bath * squared_norms(projected.outside)


def _new_directions(candidates: np.ndarray, known: np.ndarray, most: int) -> np.ndarray:
    """Up to `most` orthonormal directions, for the largest part of what `known` does not span."""
    floor = 1e-8 * np.square(candidates).sum(axis=1).max()  # below it lies round-off
    for _ in range(2):
        candidates = candidates - (candidates @ known.T) @ known
        values, vectors = np.linalg.eigh(np.float64(candidates @ candidates.T))
        top = np.flatnonzero(values > max(floor, 1e-5 * values.max(initial=0)))[::-1][:most]
        mixes = (vectors[:, top] / np.sqrt(values[top])).T
        candidates, floor = mixes.astype(known.dtype) @ candidates, 0.25
    return candidates
