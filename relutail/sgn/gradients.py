"""The two ways to sample gradient noise. Given the same minibatches, they agree."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from relutail import devices
from relutail.sgn.factors import factored_gradient
from relutail.sgn.sketch import Sketch, apply_sketch

# The block-sum index is taken from this many minibatches: more would not sharpen it.
FLATTENED_MINIBATCHES = 256
# Work is cut into pieces that stay in a CPU's cache, or that fill an accelerator.
_CPU_PIECE_BYTES = 2**24
_ACCELERATOR_PIECE_BYTES = 2**30
_ACCELERATOR_EXAMPLES_A_CALL = 2**16  # in real minibatches, taken one after another
_IMAGINED_BATCH = 4096  # never computed; large, so that the weights count for little

# Told how many more examples have been sent through backpropagation.
Advance = Callable[[float], None]


class Gradients(NamedTuple):
    """Sketched gradients, one a row."""

    projections: jax.Array  # (gradients, directions)
    coordinates: jax.Array  # (gradients, coordinates)


class Problem(NamedTuple):
    """A loss at fixed parameters. `Partial` lets it carry arrays through `jit` as arguments."""

    loss: Partial
    params: Any
    data: Any

    @property
    def examples(self) -> int:
        return len(jax.tree.leaves(self.data)[0])

    def batch(self, indices: jax.Array | np.ndarray) -> Any:
        return jax.tree.map(lambda array: array[indices], self.data)


def per_example_table(
    problem: Problem, sketch: Sketch, directions: int, advance: Advance
) -> Gradients:
    """Every example's gradient."""
    n, size = problem.examples, _piece_size(problem, sketch)
    table = _empty_table(n, sketch, directions)
    for start in range(0, n, size):
        table = _fill(table, problem, sketch, min(start, n - size), size)
        advance(min(size, n - start))
    return table


def is_mean_over_examples(problem: Problem, sketch: Sketch, directions: int) -> bool:
    """Whether the first few examples' gradients average to their batch's, as the table needs."""
    size = _piece_size(problem, sketch)
    table = _fill(_empty_table(problem.examples, sketch, directions), problem, sketch, 0, size)
    few = np.arange(min(size, 8), dtype=np.int32)
    apart = np.asarray(table.projections[: len(few)], np.float64)
    together = np.asarray(batch_gradient(problem, sketch, few, directions).projections)
    if not np.isfinite(together).all():
        return True  # nothing can be learnt here, and the probe will report the gradient itself
    # Loose enough for a model that computes in bfloat16.
    tolerance = 0.02 * np.linalg.norm(apart, axis=1).mean()
    return bool(np.isfinite(tolerance) and np.linalg.norm(apart.mean(0) - together) <= tolerance)


def _piece_size(problem: Problem, sketch: Sketch) -> int:
    budget = _ACCELERATOR_PIECE_BYTES if devices.on_accelerator() else _CPU_PIECE_BYTES
    folds = sum(signs.nbytes // len(signs) for signs in sketch.signs)
    # Below 8 examples a piece, the time goes on reading the weights.
    most = max(8, budget // (2 * (example_bytes(problem) + folds) + 4 * sketch.spectrum.nbytes))
    return _even_share(problem.examples, most)


def _even_share(total: int, most: int) -> int:
    """The size of the fewest equal parts of `total` that are no larger than `most`."""
    return math.ceil(total / math.ceil(total / most))


def _empty_table(n: int, sketch: Sketch, directions: int) -> Gradients:
    widths = directions, sum(picks.size for picks in sketch.picks)
    return Gradients(*(jnp.zeros((n, width), jnp.float32) for width in widths))


@functools.partial(jax.jit, static_argnames="size", donate_argnames="table")
def _fill(table: Gradients, problem: Problem, sketch: Sketch, start: int, size: int) -> Gradients:
    def row(example: Any) -> tuple[jax.Array, jax.Array]:
        gradient = factored_gradient(problem.loss, problem.params, example)
        return apply_sketch(sketch, gradient, table.projections.shape[1])

    examples = jax.tree.map(
        lambda array: lax.dynamic_slice_in_dim(array, start, size)[:, None], problem.data
    )
    parts = zip(table, jax.vmap(row)(examples), strict=True)
    return Gradients(*(lax.dynamic_update_slice_in_dim(old, new, start, 0) for old, new in parts))


def example_bytes(problem: Problem) -> int:
    """The memory that backpropagation holds for each example in a batch, roughly."""
    saved = jax.tree.leaves(_pullback.eval_shape(problem))
    return sum(array.size * array.dtype.itemsize for array in saved) // _IMAGINED_BATCH


@jax.jit
def _pullback(problem: Problem) -> Any:
    batch = problem.batch(jnp.zeros(_IMAGINED_BATCH, jnp.int32))
    return jax.vjp(lambda params: problem.loss(params, batch), problem.params)[1]


def draw_minibatches(rng: np.random.Generator, n: int, b: int, count: int) -> Iterator[np.ndarray]:
    """Which examples make each minibatch, with replacement, in groups that fit in memory."""
    group = max(1, 2**26 // max(n, b))
    for first in range(0, count, group):
        yield rng.integers(n, size=(min(group, count - first), b), dtype=np.int32)


def resample(table: Gradients, groups: Iterable[np.ndarray]) -> Gradients:
    """Minibatch gradients, as means of the table's rows."""
    means, wanted = [], FLATTENED_MINIBATCHES
    for chosen in groups:
        # When few rows are wanted, a CPU fetches them faster than it multiplies by counts that are
        # mostly 0. An accelerator would pay launches for each of the b rows.
        fetch = not devices.on_accelerator() and 32 * chosen.shape[1] < len(table.projections)
        means.append(_means(table, chosen, min(wanted, len(chosen)), fetch))
        wanted = max(0, wanted - len(chosen))
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *means)


@functools.partial(jax.jit, static_argnames=("flattened", "fetch"))
def _means(table: Gradients, chosen: jax.Array, flattened: int, fetch: bool) -> Gradients:
    n = len(table.projections)
    size, b = chosen.shape
    if fetch:

        def add(sums: Gradients, rows: jax.Array) -> tuple[Gradients, None]:
            fetched = Gradients(table.projections[rows], table.coordinates[rows[:flattened]])
            return jax.tree.map(jnp.add, sums, fetched), None

        zeros = Gradients(
            jnp.zeros((size, table.projections.shape[1]), jnp.float32),
            jnp.zeros((flattened, table.coordinates.shape[1]), jnp.float32),
        )
        sums, _ = lax.scan(add, zeros, chosen.T)
    else:
        counts = jax.vmap(lambda rows: jnp.zeros(n, jnp.float32).at[rows].add(1))(chosen)
        sums = Gradients(counts @ table.projections, counts[:flattened] @ table.coordinates)
    return Gradients(sums.projections / b, sums.coordinates / b)


def real_minibatches(
    problem: Problem,
    sketch: Sketch,
    directions: int,
    groups: Iterable[np.ndarray],
    advance: Advance,
) -> Gradients:
    """Minibatch gradients, each by its own backpropagation: the paper's literal protocol."""
    # A CPU takes one a call, since XLA runs convolutions slowly inside a loop there.
    stacked = devices.on_accelerator()
    gradient = _batch_gradients if stacked else batch_gradient
    calls = _stacks(groups) if stacked else ((row, 1) for group in groups for row in group)
    found, count = [], 0
    for chosen, live in calls:
        found.append(gradient(problem, sketch, chosen, directions))
        advance(live * chosen.shape[-1])
        count += live
    projections, coordinates = map(np.vstack, zip(*jax.device_get(found), strict=True))
    return jax.device_put(
        Gradients(projections[:count], coordinates[: min(count, FLATTENED_MINIBATCHES)])  # type: ignore[arg-type]
    )


def _stacks(groups: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, int]]:
    """Minibatches in stacks of one shape, each with its count. The last is filled with repeats."""
    groups = iter(groups)
    first = next(groups)
    count, b = first.shape
    size = _even_share(count, max(1, _ACCELERATOR_EXAMPLES_A_CALL // b))
    rows = itertools.chain(first, itertools.chain.from_iterable(groups))
    while stack := list(itertools.islice(rows, size)):
        yield np.resize(stack, (size, b)), len(stack)


@functools.partial(jax.jit, static_argnames="directions")
def _batch_gradients(
    problem: Problem, sketch: Sketch, stack: jax.Array, directions: int
) -> Gradients:
    # In turn: `vmap` would hold a whole gradient for each, and not every loss can be batched.
    return lax.map(lambda indices: batch_gradient(problem, sketch, indices, directions), stack)


@functools.partial(jax.jit, static_argnames="directions")
def batch_gradient(
    problem: Problem, sketch: Sketch, indices: jax.Array, directions: int
) -> Gradients:
    """The sketched gradient of one batch."""
    gradient = jax.grad(problem.loss)(problem.params, problem.batch(indices))
    return Gradients(*apply_sketch(sketch, jax.tree.leaves(gradient), directions))
