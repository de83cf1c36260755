"""One probe: sample the noise at each batch size and test it."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from relutail import checks
from relutail.sgn import causes, figures
from relutail.sgn.figures import Examined, Tested
from relutail.sgn.folding import folding_variance
from relutail.sgn.gradients import FLATTENED_MINIBATCHES, Collector, Sample, resample
from relutail.sgn.normality import MAX_VALUES, MIN_VALUES, normality
from relutail.sgn.options import MAX_BATCH
from relutail.sgn.population import Rows, population_scale
from relutail.sgn.record import BY_BATCH_SIZE, Probe
from relutail.sgn.round_off import MAY_BE_ROUND_OFF, RoundOff
from relutail.sgn.sketch import COORDINATES, Sketch, draw_sketch
from relutail.sgn.sources.source import Block
from relutail.sgn.streams import Batches, Streams

METHODS = ("per-example", "minibatch")
_MAX_DIRECTIONS = 10_000
_MAX_TABLE_ENTRIES = 2**29  # 2 GiB
_FEWEST_OWN_DIRECTIONS = 32
_FAINT = 1e-12  # a share of the variance that float32's round-off can make
_HIDDEN_KURTOSIS, _TIMES_THE_WHOLE = 10, 3

NO_KURTOSIS = "No kurtosis: an example has no gradient apart from its batch."
_FAINT_LAYER = (
    "This layer's noise is under a millionth of the whole, and may be only round-off, as for a "
    "bias that a softmax or a normalisation cancels."
)


@dataclass(frozen=True)
class Protocol:
    """How the noise is sampled."""

    sizes: tuple[int, ...]
    minibatches: int
    directions: int
    method: str
    by_layer: bool = False

    @classmethod
    def checked(
        cls,
        name: str,
        sizes: Any,
        minibatches: Any,
        directions: Any,
        method: Any,
        by_layer: Any = False,
    ) -> "Protocol":
        """`name` is what the caller knows `sizes` as."""
        return cls(
            tuple(checks.whole(name, size, 1, MAX_BATCH) for size in checks.listed(name, sizes)),
            checks.whole("minibatches", minibatches, MIN_VALUES, MAX_VALUES),
            checks.whole("directions", directions, 1, _MAX_DIRECTIONS),
            checks.choice("method", method, METHODS),
            checks.switch("by_layer", by_layer),
        )

    def ascending(self) -> "Protocol":
        return replace(self, sizes=tuple(sorted(set(self.sizes))))

    def own_directions(self, leaves: int) -> int:
        """For each leaf. Together they have half as many as the whole, to bound their cost."""
        fewest = min(self.directions, _FEWEST_OWN_DIRECTIONS)
        return max(fewest, self.directions // (2 * leaves)) if self.by_layer else 0

    def most_examples(self, leaves: int = 1) -> int:
        width = self.directions + leaves * self.own_directions(leaves) + COORDINATES
        return _MAX_TABLE_ENTRIES // width

    def check_examples(self, n: int, leaves: int = 1) -> None:
        most = self.most_examples(leaves)
        if not 2 <= n <= most:
            raise checks.InputError(
                f"A probe of {self.directions:,} directions takes from 2 to {most:,} examples, "
                f"not {n:,}." + (" Use fewer examples." if n > most else "")
            )

    def sketch(
        self, shapes: Sequence[tuple[int, ...]], streams: Streams, dense_errors: bool = False
    ) -> Sketch:
        own = self.own_directions(len(shapes))
        return draw_sketch(shapes, self.directions, streams.stream("directions"), own, dense_errors)


@dataclass(frozen=True)
class Noise:
    """What a probe samples from."""

    paths: Sequence[str]
    examples: int
    table: Sample | None  # every example's gradient, if the loss is a mean over examples
    batches: Callable[[Iterator[Batches]], Iterator[Block]] | None = None  # real ones
    notes: Sequence[str] = ()
    no_table: str = NO_KURTOSIS  # the note if there is none
    round_off: RoundOff | None = None


def run_protocol(noise: Noise, collector: Collector, protocol: Protocol, streams: Streams) -> Probe:
    """A *part* is the whole gradient, which comes first, or one of its leaves."""
    sketch, table, leaves = collector.sketch, noise.table, len(noise.paths)
    picks = [len(one.picks) for one in sketch.folds] if protocol.by_layer else []
    parts = [slice(None), *(slice(leaf, leaf + 1) for leaf in range(len(picks)))]
    examined = [Examined(noise.no_table)] * len(parts)
    if table:
        centred, examined = figures.examine(table.gradients, len(picks))
        variance, signal = figures.variances(table, sketch.widths)
        measured: tuple[Sample, int | None] = table, None

    tested = []
    for b in protocol.sizes:
        groups = streams.minibatches(noise.examples, b, protocol.minibatches)
        if protocol.method == "minibatch" and noise.batches:
            real = collector.collect(noise.batches(groups), b)
            few = real.gradients.coordinates[:FLATTENED_MINIBATCHES]
            sample = real.gradients._replace(coordinates=few)
            if not table and b == max(protocol.sizes):
                variance, signal = _from_minibatches(real, sketch, b)
                measured = real, b
        else:
            sample = resample(centred, groups)
        found = figures.test(sample, picks, streams.stream("flatten", b))
        # Round-off in the table is no longer small beside a mean, once that has been taken off.
        faults = [one.fault and protocol.method == "per-example" for one in examined]
        tested.append([Tested() if bad else one for one, bad in zip(found, faults, strict=True)])

    lengths = figures.variances(measured[0], sketch.widths)
    shape = protocol.minibatches, protocol.directions
    draws = streams.stream("control").standard_normal(shape, np.float32)
    widths = {protocol.directions, protocol.own_directions(leaves)} - {0}
    controls = {width: normality(draws[:, :width]) for width in widths}

    def rows_of(place: int, part: slice) -> Rows:
        (sample, size), (spread, length) = measured, lengths
        whole, by_leaf, _ = sample.gradients
        return Rows(
            np.hsplit(by_leaf, leaves)[place - 1] if place else whole,
            (sample.distances[:, part] ** 2).sum(axis=1),
            float(spread[part].sum()),
            float(length[part].sum()),
            sum(folding_variance(sketch.folds[part], one[part]) for one in lengths),
            noise.examples,
            size,
        )

    def probe_of(place: int, part: slice) -> Probe:
        (fault, kurtosis, *_), own = examined[place], [row[place] for row in tested]
        notes = [fault] if fault else []
        for b, one in zip(protocol.sizes, own, strict=True):
            if one.fault not in ("", fault):
                notes.append(f"{one.fault.removesuffix('.')} (b = {b}).")
        varies = not fault if table else not own[int(np.argmax(protocol.sizes))].fault
        share = float(variance[part].sum() / variance.sum()) if varies else math.nan
        control = controls[protocol.own_directions(leaves) if place else protocol.directions]
        found: dict[str, Any] = {n: np.array([getattr(t, n) for t in own]) for n in BY_BATCH_SIZE}
        if table and varies:
            found |= figures.of_examples(table.distances[:, part])
        if varies:
            found["noise_scale"] = _noise_scale(variance[part], signal[part], bool(table), protocol)
            found |= population_scale(rows_of(place, part))._asdict()
        return Probe(
            b=np.array(protocol.sizes),
            **found,
            kurtosis=kurtosis,
            gaussian_b=figures.gaussian_batch_size(examined[place], protocol.minibatches),
            control_shapiro_p=control.shapiro_p,
            control_anderson_accept=control.anderson_accept,
            method=protocol.method,
            notes=(*notes, *[_FAINT_LAYER] * (share < _FAINT)),
            noise_share=share,
        )

    with np.errstate(invalid="ignore", divide="ignore"):
        whole, *layers = (probe_of(*pair) for pair in enumerate(parts))
        hidden = _hidden(noise.paths, table, variance, whole, layers) if table else []
    rounded = noise.round_off.notes(float(variance.sum())) if noise.round_off else []
    return replace(
        whole,
        notes=(*whole.notes, *rounded, *hidden, *noise.notes),
        layers=dict(zip(noise.paths, layers, strict=False)),
    )


def warn_of(notes: Iterable[str], stacklevel: int) -> None:
    """Raise those of a probe's notes that make its figures unsafe, or say that it has none."""
    unsafe = figures.NOT_FINITE, figures.CONSTANT, MAY_BE_ROUND_OFF, causes.FIXED_DRAWS
    for note in dict.fromkeys(notes):
        # A note may go on to name a batch size, in place of its full stop.
        if note.startswith(tuple(text.removesuffix(".") for text in unsafe)):
            warnings.warn(note, stacklevel=stacklevel + 1)


def _from_minibatches(real: Sample, sketch: Sketch, b: int) -> tuple[np.ndarray, np.ndarray]:
    """One example's variance and the mean's squared length, as McCandlish et al. estimate them."""
    count = len(real.distances)
    variance, signal = figures.variances(real, sketch.widths)
    return b * variance * count / (count - 1), signal - variance / (count - 1)


def _noise_scale(
    variance: np.ndarray, signal: np.ndarray, exact: bool, protocol: Protocol
) -> float:
    scale = float(variance.sum() / signal.sum())
    # Minibatches resolve the mean only if it stands clear of their own error.
    return (
        scale if exact or 0 < scale < max(protocol.sizes) * protocol.minibatches / 4 else math.nan
    )


def _hidden(
    paths: Sequence[str], table: Sample, variance: np.ndarray, whole: Probe, layers: list[Probe]
) -> list[str]:
    """A note on the layers whose heavy noise the whole gradient does not show."""
    each = [layer.kurtosis for layer in layers] or figures.least_kurtosis(table.distances)
    kurtosis = np.where(variance > _FAINT * variance.sum(), each, 0)
    heavy = kurtosis > np.maximum(_HIDDEN_KURTOSIS, _TIMES_THE_WHOLE * whole.kurtosis)
    if not (count := int(heavy.sum())):
        return []
    others = f" and {count - 1:,} more" * (count > 1)
    where = "See layers." if layers else "relutail.sgn.probe(..., by_layer=True) tests each layer."
    heaviest = paths[int(np.argmax(np.where(heavy, kurtosis, 0)))]
    return [f"The noise is far heavier in {heaviest!r}{others} than in the whole gradient. {where}"]
