"""One probe: sample the noise at each batch size and test it."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from relutail import checks
from relutail.sgn.gradients import (
    Advance,
    Gradients,
    Problem,
    draw_minibatches,
    per_example_table,
    real_minibatches,
    resample,
)
from relutail.sgn.normality import MAX_VALUES, MIN_VALUES, normality
from relutail.sgn.options import MAX_BATCH
from relutail.sgn.sketch import COORDINATES, Sketch, draw_sketch
from relutail.tails.block_sum import block_sum

METHODS = ("per-example", "minibatch")
BY_BATCH_SIZE = "shapiro_p", "anderson_accept", "flat_alpha", "flat_alpha_control"
_MAX_DIRECTIONS = 10_000
_MAX_TABLE_ENTRIES = 2**29  # 2 GiB
# Gradients that differ by less than this share of their size differ by float32 round-off.
_ROUND_OFF = 1e-5
_FEWEST_SCALARS = 100

NOT_FINITE = "Not tested: the gradients are not finite."
CONSTANT = "Not tested: the gradients are constant, to within round-off."
NO_KURTOSIS = "No kurtosis: an example has no gradient apart from its batch."


@dataclass(frozen=True)
class Protocol:
    """How the noise is sampled."""

    sizes: tuple[int, ...]
    minibatches: int
    directions: int
    method: str

    @classmethod
    def checked(
        cls, name: str, sizes: Any, minibatches: Any, directions: Any, method: Any
    ) -> "Protocol":
        """`name` is what the caller knows `sizes` as."""
        return cls(
            tuple(checks.whole(name, size, 1, MAX_BATCH) for size in checks.listed(name, sizes)),
            checks.whole("minibatches", minibatches, MIN_VALUES, MAX_VALUES),
            checks.whole("directions", directions, 1, _MAX_DIRECTIONS),
            checks.choice("method", method, METHODS),
        )

    def ascending(self) -> "Protocol":
        return replace(self, sizes=tuple(sorted(set(self.sizes))))

    def check_examples(self, n: int) -> None:
        most = _MAX_TABLE_ENTRIES // (self.directions + COORDINATES)
        if not 2 <= n <= most:
            raise checks.InputError(
                f"A probe of {self.directions:,} directions takes from 2 to {most:,} examples, "
                f"not {n:,}." + (" Use fewer examples." if n > most else "")
            )


@dataclass(frozen=True, repr=False)
class Probe:
    """What a probe found. NaN stands for undefined, and `notes` says why.

    `b` and the four fields after it are arrays if a list of batch sizes was asked for.
    """

    b: Any
    shapiro_p: Any  # the mean p-value over directions
    anderson_accept: Any  # the share of directions accepted at 5%
    flat_alpha: Any  # the block-sum index of the noise's coordinates, pooled
    flat_alpha_control: Any  # the same of Gaussian noise with these coordinates' variances
    kurtosis: float  # one example's excess kurtosis: the median over directions
    gaussian_b: float  # the batch size from which that predicts Gaussian noise
    control_shapiro_p: float
    control_anderson_accept: float
    method: str
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        columns = (np.atleast_1d(getattr(self, name)) for name in ("b", *BY_BATCH_SIZE))
        rows = zip(*columns, strict=True)
        lines = [
            f"Gradient noise, by the {self.method} method",
            "       b  shapiro_p  anderson_accept  flat_alpha  flat_alpha_control",
            *("{:8d} {:10.2f} {:16.2f} {:11.2f} {:19.2f}".format(*row) for row in rows),
            f"Gaussian {self.control_shapiro_p:10.2f} {self.control_anderson_accept:16.2f}",
        ]
        if math.isfinite(self.kurtosis):
            lines.append(
                f"Kurtosis {self.kurtosis:z.1f} predicts Gaussian noise "
                f"from b = {self.gaussian_b:,.0f}."
            )
        return "\n".join([*lines, *self.notes])


class _Tested(NamedTuple):
    shapiro_p: float = math.nan
    anderson_accept: float = math.nan
    flat_alpha: float = math.nan
    flat_alpha_control: float = math.nan
    fault: str = ""


class Streams(NamedTuple):
    """A stream of random numbers for each purpose, so that none depends on what else was drawn."""

    seed: int
    step: int = 0

    def stream(self, purpose: str, b: int = 0) -> np.random.Generator:
        return np.random.default_rng([self.seed, self.step, b, *purpose.encode()])


def sketch_for(params: Any, directions: int, streams: Streams) -> Sketch:
    shapes = [leaf.shape for leaf in jax.tree.leaves(params)]
    return draw_sketch(shapes, directions, streams.stream("directions"))


def run_protocol(
    problem: Problem,
    sketch: Sketch,
    protocol: Protocol,
    streams: Streams,
    separable: bool,
    advance: Advance = lambda _: None,
) -> Probe:
    """Probe the noise. Only a `separable` loss, a mean over examples, has a per-example table."""
    kurtosis, fault = math.nan, NO_KURTOSIS
    if separable:
        table = per_example_table(problem, sketch, protocol.directions, advance)
        table, fault, kurtosis = _examine(table)

    def test_size(b: int) -> _Tested:
        rng = streams.stream("minibatches", b)
        groups = draw_minibatches(rng, problem.examples, b, protocol.minibatches)
        if protocol.method == "minibatch":
            sample = real_minibatches(problem, sketch, protocol.directions, groups, advance)
        elif fault:
            return _Tested()
        else:
            sample = resample(table, groups)
        return _test(sample, streams.stream("flatten", b))

    tested = [test_size(b) for b in protocol.sizes]
    notes = [fault] if fault else []
    for b, one in zip(protocol.sizes, tested, strict=True):
        if one.fault not in ("", fault):
            notes.append(f"{one.fault.removesuffix('.')} (b = {b}).")
    shape = protocol.minibatches, protocol.directions
    control = normality(streams.stream("control").standard_normal(shape, np.float32))
    return Probe(
        b=np.array(protocol.sizes),
        **{name: np.array([getattr(one, name) for one in tested]) for name in BY_BATCH_SIZE},
        kurtosis=kurtosis,
        gaussian_b=gaussian_batch_size(kurtosis, protocol.minibatches),
        control_shapiro_p=control.shapiro_p,
        control_anderson_accept=control.anderson_accept,
        method=protocol.method,
        notes=tuple(notes),
    )


def gaussian_batch_size(kurtosis: float, minibatches: int) -> float:
    """The b at which a minibatch's kurtosis, κ/b, falls to half of its sampling error √(24/n)."""
    return float(np.maximum(1, np.ceil(abs(kurtosis) / math.sqrt(6 / minibatches))))


def _test(sample: Gradients, rng: np.random.Generator) -> _Tested:
    coordinates = np.array(sample.coordinates, np.float64)
    centred, fault, _ = _examine(sample)
    if fault:
        return _Tested(fault=fault)
    tests = normality(centred.projections)
    if math.isnan(tests.shapiro_p):
        return _Tested(fault=CONSTANT)
    # A coordinate that never varies, such as a dead unit's, has no logarithm.
    spread, centre = coordinates.std(axis=0), coordinates.mean(axis=0)
    varies = spread > _ROUND_OFF * np.abs(centre)
    scalars = (coordinates - centre)[:, varies]
    control = rng.standard_normal(scalars.shape, np.float32) * spread[varies]
    return _Tested(*tests, _flat_alpha(scalars, rng), _flat_alpha(control, rng))


def _flat_alpha(values: np.ndarray, rng: np.random.Generator) -> float:
    """The index of Şimşekli et al. (2019), who pool all coordinates as one list of scalars."""
    scalars = values[values != 0]
    if len(scalars) < _FEWEST_SCALARS:
        return math.nan
    return block_sum(scalars, orderings=1, seed=int(rng.integers(2**32))).alpha


def _examine(gradients: Gradients) -> tuple[Gradients, str, float]:
    """The gradients less their mean, what stops them being tested if anything, their kurtosis."""
    centred, moments = _centre(gradients)
    largest, mean, variance, fourth = (np.asarray(m, np.float64) for m in jax.device_get(moments))
    if not (np.isfinite(largest) and np.isfinite(mean).all()):
        return centred, NOT_FINITE, math.nan
    if not variance.sum() > _ROUND_OFF**2 * np.sum(mean**2):
        return centred, CONSTANT, math.nan
    varies = variance > 0
    return centred, "", float(np.median(fourth[varies] / variance[varies] ** 2) - 3)


@functools.partial(jax.jit, donate_argnames="gradients")
def _centre(gradients: Gradients) -> tuple[Gradients, tuple[jax.Array, ...]]:
    """Also gives the projections' moments, in units of the largest so that powers stay in range."""

    def column_means(values: jax.Array) -> jax.Array:
        return jnp.full(len(values), 1 / len(values), jnp.float32) @ values

    def less_mean(values: jax.Array) -> jax.Array:
        # Taking one row off first leaves exact zeros in a constant column.
        shifted = values - values[:1]
        return shifted - column_means(shifted)

    largest = jnp.abs(gradients.projections).max()
    unit = jnp.where(largest > 0, largest, 1)
    mean = column_means(gradients.projections) / unit
    centred = Gradients(*map(less_mean, gradients))
    squares = (centred.projections / unit) ** 2
    return centred, (largest, mean, column_means(squares), column_means(squares**2))
