"""One replica's step, and what is watched of it. `vmap` and the loops go outside."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from relutail.devices import REPEATABLE_SUMS
from relutail.gate import optimizers
from relutail.gate.blocks import WIDEST_VECTORS
from relutail.gate.engines.draws import stored, threefry
from relutail.replicas.tilt import Tilt

_SAMPLER, _LOSS, _ROWS = range(3)  # a step's streams of random numbers
PROBE_REPLICA = 2**31 - 1  # the probe draws as a replica that no run has
# A user's gradient may have scatters, as an embedding's does. Before JAX 0.10.2 a GPU repeats their
# sums only in a loop with a launch for each term. Its faster way must stay off there: it mixed up
# the replicas of a batched scatter (https://github.com/openxla/xla/pull/34870).
COMPILER_OPTIONS = WIDEST_VECTORS | (REPEATABLE_SUMS if jax.__version_info__ >= (0, 10, 2) else {})


class Given(NamedTuple):
    """What all replicas share. It is data to a compiled program."""

    loss: Partial  # of the trained arrays, a batch and a key
    data: Any  # None if there is a sampler
    probe: Any  # fixed batches, on a first axis
    shares: Any  # of the data that each of them stands for
    lr: Any
    seed: Any


class State(NamedTuple):
    weights: Any
    memory: Any  # the optimiser's
    own: dict[int, Any]  # the frozen arrays that differ between replicas, by their place


class Seen(NamedTuple):
    log_gradient_norm: Any  # on the probe
    log_weight_norm: Any
    loss: Any  # of all the data, as the probe's shares estimate it
    gone: Any  # the share of the weights in arrays whose gradient is exactly 0


@dataclass(frozen=True)
class Dynamics:
    """How a replica moves. Equal ones share their compiled programs."""

    b: int
    sampler: Callable | None = field(compare=False)
    optimizer: Callable | None = field(compare=False)  # from `Given.lr`; None for plain steps
    # Of the two above, which need not be hashable and may close over values that change.
    identity: tuple = ()

    def step(self, given: Given, state: State, replica: Array, number: Array) -> State:
        """Its draws depend on the seed and on these two numbers alone."""
        return self._moved(given, state, self.batch(given, replica, number), replica, number)

    def tilted_step(
        self, given: Given, tilt: Tilt, state: State, replica: Array, number: Array
    ) -> tuple[State, Array]:
        """A step on a batch from `tilt`, and the logarithm of its weight."""
        words = stored(lambda: _words(given.seed, replica, number, 1 + self.b), number)
        rows = stored(lambda: tilt.rows(words[0], words[1:]), number)
        log_weight = tilt.log_weight(rows)
        return self._moved(given, state, _examples(given, rows), replica, number), log_weight

    def _moved(
        self, given: Given, state: State, batch: Any, replica: Array, number: Array
    ) -> State:
        key = _key(given.seed, replica, number, _LOSS)
        gradient = jax.grad(loss_of(given, state))(state.weights, batch, key)
        if self.optimizer is None:
            change, memory = jax.tree.map(lambda g: -given.lr.astype(g.dtype) * g, gradient), ()
        else:
            made = self.optimizer(given.lr)
            change, memory = optimizers.update(made, gradient, state.memory, state.weights)
        weights = jax.tree.map(lambda w, c: w + c.astype(w.dtype), state.weights, change)
        return State(weights, memory, state.own)

    def batch(self, given: Given, replica: Array, number: Array) -> Any:
        if self.sampler is not None:
            drawn = self.sampler(_key(given.seed, replica, number, _SAMPLER), self.b)
            return jax.tree.map(jnp.asarray, drawn)
        examples = np.uint32(len(jax.tree.leaves(given.data)[0]))

        def draw_rows() -> Array:
            return (_words(given.seed, replica, number, self.b) % examples).astype(jnp.int32)

        return _examples(given, stored(draw_rows, number))


def observe(given: Given, state: State) -> Seen:
    loss, batches = loss_of(given, state), len(jax.tree.leaves(given.probe)[0])
    numbers = jnp.arange(batches, dtype=jnp.int32)

    def on_one(weights: Any, batch: Any, number: Array) -> Array:
        return loss(weights, batch, _key(given.seed, jnp.uint32(PROBE_REPLICA), number, _LOSS))

    def on_all(weights: Any) -> tuple[Array, Array]:
        losses = jax.vmap(on_one, (None, 0, 0))(weights, given.probe, numbers)
        return losses.mean(), (losses.astype(jnp.float32) * given.shares).sum()

    gradient, value = jax.grad(on_all, has_aux=True)(state.weights)
    leaves = jax.tree.leaves(gradient)
    size = sum(leaf.size for leaf in leaves)
    gone = sum((abs(leaf).max() == 0) * np.float32(leaf.size / size) for leaf in leaves)
    return Seen(_log_norm(gradient), _log_norm(state.weights), value, gone)


def each(function: Callable, width: int, *arguments: Any) -> Any:
    """`function` of every replica's `arguments`, `width` of them at a time."""
    if len(jax.tree.leaves(arguments)[0]) <= width:
        return jax.vmap(function)(*arguments)
    return lax.map(lambda own: function(*own), arguments, batch_size=width)


def loss_of(given: Given, state: State) -> Partial:
    (shared,) = given.loss.args
    return Partial(given.loss.func, [state.own.get(at, one) for at, one in enumerate(shared)])


def _words(seed: Array, replica: Array, number: Array, count: int) -> Array:
    counters = _ROWS + jnp.arange(-(-count // 2), dtype=jnp.uint32)
    return jnp.concatenate(threefry((seed, replica), number.astype(jnp.uint32), counters))[:count]


def _examples(given: Given, rows: Array) -> Any:
    return jax.tree.map(lambda array: array.at[rows].get(mode="promise_in_bounds"), given.data)


def _key(seed: Array, replica: Array, number: Array, stream: int) -> Array:
    def bits() -> Array:
        words = threefry((seed, replica), number.astype(jnp.uint32), jnp.uint32(stream))
        return jnp.stack(words)

    return jax.random.wrap_key_data(stored(bits, number), impl="threefry2x32")


def _log_norm(tree: Any) -> Array:
    """Scaled first, since float32's squares overflow from 1e19 and vanish below 1e-19."""
    leaves = jax.tree.leaves(tree)
    largest = jnp.max(jnp.stack([abs(leaf).max() for leaf in leaves]))
    scale = jnp.clip(largest, 1e-30, 0.25 / jnp.finfo(largest.dtype).tiny)
    square = sum(jnp.sum((leaf / scale) ** 2) for leaf in leaves)
    return (jnp.log(scale) + 0.5 * jnp.log(square)).astype(jnp.float32)
