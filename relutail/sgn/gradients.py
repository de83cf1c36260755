"""Folded gradients, reduced to what is tested; and minibatches, as means of examples' rows."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from relutail import devices
from relutail.options import Progress
from relutail.sgn.sketch import Folded, Sketch, project
from relutail.sgn.sources.source import Block
from relutail.sgn.streams import Batches

# The block-sum index is taken from this many minibatches: more would not sharpen it.
FLATTENED_MINIBATCHES = 256

# Told how many more examples have been sent through backpropagation.
Advance = Callable[[float], None]


def counter(total: float, report: Progress) -> Advance:
    done = 0.0

    def advance(examples: float) -> None:
        nonlocal done
        done += examples
        report(min(done, total), total)

    return advance


class Gradients(NamedTuple):
    """Sketched gradients, one a row."""

    projections: Any  # (gradients, directions)
    by_leaf: Any  # (gradients, leaves × their own directions), or no columns
    coordinates: Any  # (gradients, coordinates)


class Sample(NamedTuple):
    gradients: Gradients
    distances: np.ndarray  # (gradients, leaves): each leaf's, from the centre
    centre: np.ndarray  # in folded sums
    mean: np.ndarray  # likewise


class Collector:
    """Makes samples under one sketch."""

    def __init__(self, sketch: Sketch, directions: int, advance: Advance = lambda _: None) -> None:
        self.sketch, self._advance = sketch, advance
        self._static = directions, tuple(sketch.widths)
        self._directions = jax.device_put((sketch.spectrum, sketch.own))

    def collect(
        self, blocks: Iterable[Block], examples_each: int, centre: np.ndarray | None = None
    ) -> Sample:
        """With no `centre`, the first gradient stands in: a large mean then costs no precision."""
        blocks = iter(blocks)
        first = next(blocks)
        centre = np.asarray(first.folded.sums)[0] if centre is None else centre.astype(np.float32)
        fixed, total = jax.device_put((centre, np.zeros_like(centre)))
        found, counts = [], []
        for folded, live in itertools.chain([first], blocks):
            rows, total = _reduce(self._directions, fixed, total, folded, live, *self._static)
            found.append(rows)
            counts.append(live)
            self._advance(live * examples_each)
        *gradients, distances = (
            np.concatenate([part[:live] for part, live in zip(parts, counts, strict=True)])
            for parts in zip(*jax.device_get(found), strict=True)
        )
        mean = centre + np.asarray(total, np.float64) / sum(counts)
        return Sample(Gradients(*gradients), distances.astype(np.float64), centre, mean)


@functools.partial(jax.jit, static_argnames=("directions", "widths"))
def _reduce(
    drawn: tuple,
    centre: jax.Array,
    total: jax.Array,
    folded: Folded,
    live: int,
    directions: int,
    widths: tuple[int, ...],
) -> tuple[tuple[jax.Array, ...], jax.Array]:
    def leaves(sums: jax.Array) -> list[jax.Array]:
        return jnp.split(sums, np.cumsum(widths)[:-1].tolist(), axis=1)

    def norms(values: jax.Array) -> jax.Array:
        # In units of the largest, so that squares stay in range.
        largest = jnp.abs(values).max(axis=1)
        scaled = values / jnp.where(largest > 0, largest, 1)[:, None]
        return largest * jnp.sqrt((scaled * scaled).sum(axis=1))

    (spectrum, own), sums = drawn, folded.sums
    projections = jax.vmap(lambda row: project(spectrum, row, directions))(sums)
    by_leaf = jnp.hstack([sums[:, :0], *map(jnp.matmul, leaves(sums), own)])
    distances = jnp.stack([norms(leaf) for leaf in leaves(sums - centre)], axis=1)
    counted = (jnp.arange(len(sums)) < live).astype(jnp.float32)
    return (projections, by_leaf, folded.coordinates, distances), total + counted @ (sums - centre)


def resample(table: Gradients, groups: Iterable[Batches]) -> Gradients:
    """Minibatch gradients, as means of the table's rows."""
    means, wanted = [], FLATTENED_MINIBATCHES
    for chosen, _ in groups:
        # When few rows are wanted, a CPU fetches them faster than it multiplies by counts that are
        # mostly 0. An accelerator would pay launches for each of the b rows.
        fetch = not devices.on_accelerator() and 32 * chosen.shape[1] < len(table.projections)
        means.append(_means(table, chosen, min(wanted, len(chosen)), fetch))
        wanted = max(0, wanted - len(chosen))
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *means)


@functools.partial(jax.jit, static_argnames=("flattened", "fetch"))
def _means(table: Gradients, chosen: jax.Array, flattened: int, fetch: bool) -> Gradients:
    size, b = chosen.shape

    def sums(values: jax.Array, count: int) -> jax.Array:
        if not fetch:
            return counts[:count] @ values
        zeros = jnp.zeros((count, values.shape[1]), jnp.float32)
        return lax.scan(lambda total, rows: (total + values[rows], None), zeros, chosen[:count].T)[
            0
        ]

    n = len(table.projections)
    counts = jax.vmap(lambda rows: jnp.zeros(n, jnp.float32).at[rows].add(1))(chosen)
    return Gradients(
        *(sums(*pair) / b for pair in zip(table, (size, size, flattened), strict=True))
    )
