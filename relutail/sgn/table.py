"""The table of every example's gradient, and the proof that minibatches may be made from it."""

import math
from typing import NamedTuple

import numpy as np

from relutail.sgn import causes
from relutail.sgn.gradients import Collector, Sample
from relutail.sgn.round_off import RoundOff
from relutail.sgn.sources.source import Source, even_share, sums_of
from relutail.sgn.streams import Batches, Streams

_FEWEST, _MOST, _BATCH_BYTES = 8, 64, 2**30  # of a batch that is checked
_NOISIEST = 8
# The misfit allowed, as a share of a batch's noise: over all the batches, and in any one.
_OVERALL, _IN_ONE = 0.01, 0.1


class _Misfit(NamedTuple):
    """Squared lengths, as (batches, parts): the whole gradient first, then any leaves."""

    error: np.ndarray
    noise: np.ndarray
    size: np.ndarray


class Tabulator:
    def __init__(self, source: Source, collector: Collector, streams: Streams) -> None:
        self._source, self._collector, self._model = source, collector, source.model
        self._streams, n = streams, source.model.examples
        self._seeds = streams.seeds("examples", n)

    def table(self) -> Sample:
        """For a loss that is known to be a mean over examples."""
        return self._examples(np.arange(self._model.examples), self._batches(self._cover()).mean)

    def proven_table(self) -> Sample:
        """The table, or else `NotAMean`. Every example is in a real batch that is checked."""
        model = self._model
        try:
            cover = self._cover()
            rows = cover.rows[0]
            one, many = (model.randomness(np.full(count, rows[0])) for count in (1, len(rows)))
            apart = self._examples(rows)
        except Exception as error:  # the user's code may fail in any way
            raise causes.of_failure(model, error) from error
        if many.outside or many.draws != len(rows) * one.draws:
            raise causes.shared_draws(many)
        random = many.draws and not many.fixed
        return self._proven_by_swaps(cover) if random else self._proven_by_means(cover, apart)

    def round_off(self) -> RoundOff:
        """At the size of the batches that are checked, whose program is compiled already."""
        return RoundOff.measured(self._source, self._streams, self._cover().rows.shape[1])

    def _proven_by_means(self, cover: Batches, first_apart: Sample) -> Sample:
        """A batch's gradient must be the mean of its rows of the table."""

        def check(together: Sample, apart: Sample, places: np.ndarray) -> None:
            whole, each = self._parts(together), self._parts(apart)
            errors, noises = [], []
            for batch, rows in enumerate(places):
                own = [part[rows] for part in each]
                errors.append(
                    [_square(a.mean(0) - t[batch]) for a, t in zip(own, whole, strict=True)]
                )
                noises.append([_square(a - a.mean(0)).mean() / len(rows) for a in own])
            size = np.transpose([_square(part) for part in whole])
            if (
                worst := self._worst(_Misfit(np.array(errors), np.array(noises), size))
            ) is not None:
                raise self._diagnosed(cover.rows[worst])

        # One batch first, so that most refusals come at once.
        first = Batches(cover.rows[:1], cover.seeds[:1])
        with np.errstate(invalid="ignore"):
            check(self._batches(first), first_apart, np.arange(first.rows.size)[None])
            together = self._batches(cover)
            table = self._examples(np.arange(self._model.examples), together.mean)
            check(together, table, cover.rows)
        return table

    def _proven_by_swaps(self, cover: Batches) -> Sample:
        """With dropout, an example alone never has the mask that it had in a batch. But under one
        seed, two batches that swap halves must keep the sum of their gradients."""

        def check(pairs: np.ndarray, seeds: np.ndarray) -> Sample:
            count, _, size = pairs.shape
            swapped = np.concatenate([pairs[..., : size // 2], pairs[:, ::-1, size // 2 :]], axis=2)
            before, after = (
                self._batches(Batches(rows.reshape(-1, size), seeds[:count].repeat(2)))
                for rows in (pairs, swapped)
            )
            squares = [
                [
                    _square(x[::2] + x[1::2] - y[::2] - y[1::2]),
                    _square(x[::2] - x[1::2]),
                    _square(x[::2]),
                ]
                for x, y in zip(self._parts(before), self._parts(after), strict=True)
            ]
            if (worst := self._worst(_Misfit(*np.transpose(squares, (1, 2, 0))))) is not None:
                raise causes.of_swap(self._model, pairs[worst], swapped[worst])
            return before

        n, (count, size) = self._model.examples, cover.rows.shape
        pairs = np.resize(cover.rows, (math.ceil(count / 2), 2, size))
        with np.errstate(invalid="ignore"):
            check(pairs[:1], cover.seeds)
            together = check(pairs, cover.seeds)
            table = self._examples(np.arange(n), together.mean)
            # An example that weighs less in a batch than alone would barely show above.
            noisiest = np.argsort(-_square(table.distances))[:_NOISIEST]
            copies = np.stack([noisiest, pairs.ravel()[: len(noisiest)]], axis=1).astype(np.int32)
            check(copies[..., None].repeat(size, axis=2), self._seeds)
        batches, examples = (_square(self._parts(one)[0]).mean() for one in (together, table))
        if np.isfinite(batches) and not np.isfinite(examples):
            raise causes.not_finite_alone(self._model)
        if batches > 2 * examples:  # which a mean cannot be
            raise causes.a_sum()
        return table

    def _worst(self, misfit: _Misfit) -> int | None:
        """The batch that fits worst, if the misfit is more than round-off can explain."""
        # Nothing can be learnt from a batch that is not finite, and the probe will report it.
        finite = np.flatnonzero(np.isfinite(misfit.size[:, 0]))
        if not len(finite):
            return None
        error, noise, size = (part[finite] for part in misfit)
        epsilon = self._model.epsilon
        # Round-off also flips a share of the ReLUs, which moves a gradient by that share's root.
        overall, in_one = _OVERALL + math.sqrt(epsilon), _IN_ONE + 2 * math.sqrt(epsilon)
        floor = max(1e-5, 2 * epsilon) ** 2 * (size + noise[:, :1])
        allowed = in_one**2 * np.maximum(noise, noise.mean(axis=0)) + floor
        fits = (error.sum(axis=0) <= (overall**2 * noise + floor).sum(axis=0)).all()
        if fits and (error <= allowed)[:, 0].all():
            return None
        return int(finite[np.argmax(np.nan_to_num(error[:, 0], nan=np.inf))])

    def _diagnosed(self, rows: np.ndarray) -> causes.NotAMean:
        (together,) = sums_of(self._source.batches([Batches(rows[None], self._seeds[:1])]))
        apart = sums_of(self._source.examples(rows, self._seeds[rows]))
        return causes.of_misfit(self._model, rows, together, apart, self.round_off)

    def _cover(self) -> Batches:
        """Random batches of one size, which between them hold every example."""
        n, fitting = self._model.examples, _BATCH_BYTES // max(1, self._model.example_bytes())
        fitting = self._model.batch_size(fitting)
        size = max(2, even_share(n, max(2, min(max(_FEWEST, n // 16), _MOST, fitting))))
        order = self._streams.stream("cover").permutation(n).astype(np.int32)
        rows = np.resize(order, (math.ceil(n / size), size))
        return Batches(rows, self._streams.seeds("cover", len(rows)))

    def _batches(self, batches: Batches) -> Sample:
        return self._collector.collect(self._source.batches([batches]), batches.rows.shape[1])

    def _examples(self, rows: np.ndarray, centre: np.ndarray | None = None) -> Sample:
        blocks = self._source.examples(rows.astype(np.int32), self._seeds[rows])
        return self._collector.collect(blocks, 1, centre)

    def _parts(self, sample: Sample) -> list[np.ndarray]:
        whole, by_leaf, _ = sample.gradients
        leaves = np.hsplit(by_leaf, len(self._model.shapes)) if by_leaf.size else []
        return [whole, *leaves]


def _square(rows: np.ndarray) -> np.ndarray:
    """The mean square along the last axis. Of projections, that is the squared length."""
    return np.einsum("...i,...i", rows, rows, dtype=np.float64) / rows.shape[-1]
