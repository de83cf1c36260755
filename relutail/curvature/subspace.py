"""Choosing the directions: double their number until the critical step size stops moving.

H's top eigenvectors are not enough. The variance often becomes infinite through a few examples,
whose own directions count for little in the mean. So half of the new directions are those into
which the examples throw the critical covariance, and half those into which H does.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from relutail.curvature.second_moment import SecondMoment, Setting, squared_norms
from relutail.curvature.sketch import SCOUTS, Projected, Sketch
from relutail.theory import scalar
from relutail.theory.critical import Critical, square_root
from relutail.theory.roots import WithError, mean_error

_FIRST, _ENOUGH = 16, 128
_SETTLED = 0.002  # a relative change of the critical step size, below which the doubling ends
_SOLVED = 1e-4  # the eigensolver's relative error
_MOST_DENSE_WORK = 2**33  # examples × directions³, for Hessians of high rank
_KICKS_TO_A_VECTOR = 16
_JACKKNIFE = 8  # groups of probes, each of which is left out in turn


class Subspace(NamedTuple):
    moment: SecondMoment
    criticals: dict[int, Critical]  # for each batch size
    earlier: dict[int, float]  # the critical step sizes with half as many directions
    sharpest_outside: float = 0.0  # the most curvature that one example has in the bath
    sampling: dict[int, float] | None = None  # relative, where the examples are thinned or random

    @property
    def is_exact(self) -> bool:
        return not (self.moment.bath or self.sampling)

    def lr_infinite_variance(self, b: int) -> WithError:
        """Its error has the last doubling's change and the scatter of the probes. The bath is an
        average, so two errors also reach the limit that its sharpest example could set alone."""
        lr = self.criticals[b].lr
        found = WithError(lr, _SOLVED * lr).widened(lr * (self.sampling or {}).get(b, 0))
        if not self.moment.bath:
            return found
        groups = np.arange(self.moment.projected.across.shape[1]) % _JACKKNIFE
        without = np.array([self.moment.critical(b, groups != k).lr for k in range(_JACKKNIFE)])
        scatter = (_JACKKNIFE - 1) * mean_error(without)
        found = found.widened(self.earlier[b] - lr, scatter, max(lr - self._lowest_limit(b), 0) / 2)
        return found.widened(lr * self._misplaced(b) / 2)

    def _misplaced(self, b: int) -> float:
        """A doubling can change little and yet leave a bias: the variance that the directions throw
        into the bath is spread evenly there, and in truth it gathers where it feeds back. That is
        taken to double its effect at most. It is the bath's share of the critical energy, times
        the directions' share, since a bath that holds nearly all feeds itself."""
        critical, bath = self.criticals[b], self.moment.bath
        assert bath
        outside = critical.bath * bath.trace
        share = outside / (outside + critical.shape.diagonal() @ self.moment.curvatures)
        return float(share * (1 - share))

    def _lowest_limit(self, b: int) -> float:
        """If that example has its direction to itself, so that no other damps it."""
        bath, (beta, decay, _) = self.moment.bath, self.moment.setting
        assert bath
        own = self.sharpest_outside / self.moment.projected.examples
        alone = scalar.lr_infinite_variance(
            own + decay + 1e-30, own * self.sharpest_outside / b, beta
        )
        return 1 / (1 / alone + bath.trace / bath.size / (2 * (1 + beta)))

    def with_sampling_error(self, groups: np.ndarray) -> tuple["Subspace", float]:
        """From the scatter between `groups` of draws; and the sharpness's relative error."""
        projected, setting = self.moment.projected, self.moment.setting
        each = [SecondMoment(projected.on_examples(groups == k), setting) for k in set(groups)]
        logs = np.log([[one.critical(b).lr for b in self.criticals] for one in each])
        errors = dict(zip(self.criticals, map(mean_error, logs.T), strict=True))
        sharpness = mean_error(np.log([one.curvatures[-1] for one in each]))
        return self._replace(sampling=errors), sharpness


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
        if not moment.bath:
            break
        settled = all(abs(lr / criticals[b].lr - 1) < _SETTLED for b, lr in earlier.items())
        too_dear = moment.is_dense and len(moment.projected.inside) * wanted**3 > _MOST_DENSE_WORK
        if wanted > most or (count >= _ENOUGH and settled) or (earlier and too_dear):
            break
        earlier = {b: critical.lr for b, critical in criticals.items()}
        ends = [criticals[b] for b in {min(sizes), max(sizes)}]
        new = _proposals(sketch, moment, ends, wanted - count, rng)
        if not len(new):
            subspace = subspace._replace(earlier=earlier)
            break
        del moment, subspace  # they hold the sketch's table, which is about to be replaced
        sketch.add(new)
        # No last round is so small that its change would say nothing.
        wanted = 2 * wanted if wanted == most or 3 * wanted <= most else most

    modes = moment.modes
    errors = {b: sketch.thinning_error(modes @ one.shape @ modes.T) for b, one in criticals.items()}
    return subspace._replace(
        sampling=errors if any(errors.values()) else None,
        sharpest_outside=sketch.sharpest_outside(rng) if moment.bath else 0.0,
    )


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
    known = sketch.directions

    def kicks(places: np.ndarray) -> np.ndarray:
        found = []
        for group in np.array_split(places, -(-len(places) // _KICKS_TO_A_VECTOR)):
            spread = rng.standard_normal(known.shape[1], np.float32) * np.float32(bath**0.5)
            along = np.float32(rng.standard_normal(len(root)) @ root) - known @ spread
            first = _unit(sketch.kicks(group, spread + along @ known))
            # A second product brings out the sharpest part of what each example has outside.
            found.append(sketch.kicks(group, _unit(first - first @ known.T @ known).sum(axis=0)))
        return _unit(np.concatenate(found))

    order = np.argsort(-_leaks(sketch.projected(on_scouts=True), root, bath))
    new = _new_directions(kicks(order[: -(-count // 2)]), known, count)
    images = sketch.images(root, (bath / SCOUTS) ** 0.5)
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
