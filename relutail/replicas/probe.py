"""The fixed examples on which replicas are watched: a random half, and the sharpest.

Random examples alone would miss a rare feature, along which the weights may have a heavy tail or
diverge. So every example is tried once, and the probe takes those that the others cannot stand for.
"""

from contextlib import suppress
from typing import Any, NamedTuple

import jax
import numpy as np

from relutail.replicas.dynamics import Dynamics, Given, State
from relutail.replicas.options import Run
from relutail.replicas.plan import bytes_of
from relutail.replicas.pool import Pool, drawn_batches
from relutail.replicas.sharp import sharpest

# Of a sampler's examples, the pool holds a small share of as many as the replicas train on.
_TRAINED_FOR_EACH_POOLED, _MOST_POOLED, _MOST_POOLED_BYTES = 64, 2**17, 2**24


class Probe(NamedTuple):
    batches: Any  # on a first axis
    shares: np.ndarray  # of the data that each batch stands for
    sharp: np.ndarray  # the members of the pool that were taken for their sharpness


def shape_of(examples: int | None, run: Run) -> tuple[int, int]:
    """Its batches and their size: all the examples if they are few, and else batches of b, since
    a loss such as BatchNorm's is another function at another size."""
    if examples is None or examples > run.probe:
        return max(2, -(-run.probe // run.b)), run.b
    return (1, examples) if examples % run.b else (examples // run.b, run.b)


def pool_of(dynamics: Dynamics, given: Given, state: State, run: Run, like: Any, work: int) -> Pool:
    """`like` has a batch's shapes, and `work` is the bytes that its gradient takes."""
    b, examples = run.b, jax.device_get(given.data)
    if dynamics.sampler is None:
        count = len(jax.tree.leaves(examples)[0])
        rows = np.resize(np.random.default_rng(run.seed).permutation(count), (-(-count // b), b))
        batches = None
    else:
        trained = run.replicas * run.steps // _TRAINED_FOR_EACH_POOLED
        count = min(trained, _MOST_POOLED // b, _MOST_POOLED_BYTES // bytes_of(like))
        batches = drawn_batches(dynamics, given, max(count, shape_of(None, run)[0]))
        if all(leaf.shape[:1] == (b,) for leaf in jax.tree.leaves(like)):
            examples = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), batches)
    if examples is not None:
        singles = jax.tree.map(lambda leaf: leaf[:, None], examples)
        pool = Pool(given, singles, b, work // b + 3 * bytes_of(state.weights))
        with suppress(Exception):  # the loss may take only batches of b
            # On one example BatchNorm gives a constant, so no gradient reaches the layers before.
            if b == 1 or pool.gradients(_nudged(state), pool.pieces(1)[0]).reaches.all():
                return pool
    if batches is None:
        batches = jax.tree.map(lambda leaf: leaf[rows], examples)
    return Pool(given, batches, 1, work + 3 * bytes_of(state.weights))


def whole(data: Any, shape: tuple[int, int], seed: int) -> Probe:
    """All the examples."""
    rows = np.random.default_rng(seed).choice(np.prod(shape), shape, replace=False)
    batches = jax.tree.map(lambda array: array[rows], jax.device_get(data))
    return Probe(batches, np.full(shape[0], 1 / shape[0]), np.zeros(0, int))


def chosen(pool: Pool, state: State, batches: int, seed: int) -> Probe:
    """The sharpest members fill half of the batches, in turn. Each stands only for itself."""
    sharp = sharpest(pool, state, batches // 2 * pool.members_a_batch, seed)
    theirs = batches // 2 * bool(len(sharp))
    others = np.random.default_rng(seed).permutation(np.setdiff1d(np.arange(pool.size), sharp))
    parts = (others if len(others) else sharp, batches - theirs), (sharp, theirs)
    rows = np.vstack([np.resize(own, (count, pool.members_a_batch)) for own, count in parts])
    shares = [np.full(count, len(own) / max(count, 1)) for own, count in parts]
    return Probe(as_batches(pool, rows), np.concatenate(shares) / sum(map(np.sum, shares)), sharp)


def as_batches(pool: Pool, rows: np.ndarray) -> Any:
    """`rows` has the members of each batch."""
    if pool.members_a_batch == 1:
        return pool.take(rows[:, 0])
    return jax.tree.map(lambda leaf: leaf[:, :, 0], pool.take(rows))


def _nudged(state: State) -> State:
    """Away from weights of 0, behind which any gradient vanishes."""
    rng = np.random.default_rng(0)

    def nudged(leaf: Any) -> np.ndarray:
        return (np.asarray(leaf) + 0.01 * rng.normal(size=leaf.shape)).astype(leaf.dtype)

    return state._replace(weights=jax.tree.map(nudged, state.weights))
