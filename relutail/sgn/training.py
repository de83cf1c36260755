"""Training one of the paper's networks."""

import functools
import io
import zipfile
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial

from relutail import devices
from relutail.adapters.jax_model import JaxModel, Problem
from relutail.checks import InputError
from relutail.gate import optimizers
from relutail.sgn.datasets import Examples
from relutail.sgn.gradients import Advance
from relutail.sgn.networks import Network, initialise
from relutail.sgn.streams import Streams

_DIVERGED_LOSS = 1e6
# An accelerator's call. Its spare steps cost as much as live ones, so large batches get fewer.
_MOST_STEPS_A_CALL, _MOST_EXAMPLES_A_CALL = 50, 2**14
_EVALUATED_AT_ONCE = 250


class _State(NamedTuple):
    params: Any
    statistics: Any  # BatchNorm's running means and variances
    memory: Any  # the optimiser's. It comes last, and plain SGD's is empty, as in old checkpoints


def _optimizer(optimizer: Any, lr: float, momentum: float, clip: float | None) -> Any:
    """`optimizer` is as the user gave it. The gradient is clipped before it gets there."""
    plain = optimizer in (None, "sgd")
    if not plain:
        if momentum:
            raise InputError("Give momentum or an optimizer, not both: put the momentum inside it.")
        optimizers.check_runs(optimizer, lr, 2)
    made = optax.sgd(lr, momentum or None) if plain else optimizers.build(optimizer, lr)
    return made if clip is None else optax.chain(optax.clip_by_global_norm(clip), made)


class Trainer:
    """A network in training. Its state depends only on the arguments and the step."""

    def __init__(
        self,
        model: str,
        batch_norm: bool,
        examples: Examples,
        b: int,
        lr: float,
        seed: int,
        optimizer: Any = None,
        momentum: float = 0,
        clip: float | None = None,
    ) -> None:
        shape, rng = examples.inputs.shape[1:], Streams(seed).stream("weights")
        network = Network(model, examples.classes, batch_norm)
        self.step = 0
        optimizer = _optimizer(optimizer, lr, momentum, clip)
        params, statistics = initialise(network, shape, rng)
        one_replica = jax.tree.map(lambda leaf: np.asarray(leaf)[None], params)
        memory = optimizers.first_memory(optimizer, one_replica, seed, slice(0, 1))
        self._state = _State(params, statistics, jax.tree.map(lambda leaf: leaf[0], memory))
        self._data = jax.device_put((examples.inputs, examples.labels))
        self._b, self._seed = b, seed
        # Made once: a probe compiles again for each new function that it is given.
        self._losses = {
            training: functools.partial(_mean_loss, network, training) for training in (False, True)
        }
        self._score = jax.jit(functools.partial(_score, network))
        # A CPU takes one step a call, since XLA runs convolutions slowly inside a loop there.
        self._scanned = devices.on_accelerator()
        update = functools.partial(_updates if self._scanned else _update, network, optimizer)
        self._update = jax.jit(update, compiler_options=devices.REPEATABLE_SUMS)
        a_call = max(1, min(_MOST_STEPS_A_CALL, _MOST_EXAMPLES_A_CALL // b))
        self._steps_a_call = a_call if self._scanned else 1

    def model(self, training_mode: bool) -> JaxModel:
        """The loss as it stands, with BatchNorm on each batch's statistics or on running ones."""
        loss = Partial(self._losses[training_mode], self._state.statistics)
        return JaxModel(Problem(loss, self._state.params, self._data))

    def train_until(self, last: int, advance: Advance) -> int | None:
        """Take steps up to number `last`. Gives the step at which the loss diverged, if it did.

        `advance` is called between steps, and may take a checkpoint.
        """
        while self.step < last:
            steps = range(self.step, min(last, self.step + self._steps_a_call))
            losses = self._take(steps)
            self.step = steps.stop
            for step, loss in zip(steps, losses, strict=True):
                if self.has_diverged(loss):
                    return step
            advance(len(steps) * self._b)
        return None

    def _take(self, steps: range) -> Sequence[float]:
        """Take one call's steps, and give their losses."""
        if self._scanned:
            chosen = np.zeros((self._steps_a_call, self._b), np.int32)
            chosen[: len(steps)] = [self._minibatch(step) for step in steps]
            live = np.arange(len(chosen)) < len(steps)
            self._state, losses = self._update(self._state, self._data, chosen, live)
            return jax.device_get(losses)[: len(steps)]
        self._state, loss = self._update(self._state, self._data, self._minibatch(steps[0]))
        return [float(loss)]

    def _minibatch(self, step: int) -> np.ndarray:
        rng = Streams(self._seed, step).stream("training")
        return rng.integers(len(self._data[1]), size=self._b, dtype=np.int32)

    @staticmethod
    def has_diverged(loss: float) -> bool:
        return not loss <= _DIVERGED_LOSS

    def evaluate(self) -> tuple[float, float]:
        """The loss and accuracy on all the training examples, with BatchNorm frozen."""
        n = len(self._data[1])
        size = min(n, _EVALUATED_AT_ONCE)
        pieces = [
            self._score(self._state, self._data, np.arange(start, start + size, dtype=np.int32) % n)
            for start in range(0, n, size)
        ]
        loss, accuracy = np.hstack(jax.device_get(pieces))[:, :n].mean(axis=1, dtype=np.float64)
        return float(loss), float(accuracy)

    def checkpoint(self, run: str) -> bytes:
        """The state as an `.npz` file, marked with the run that it belongs to."""
        file = io.BytesIO()
        np.savez(file, *jax.tree.leaves(self._state), step=self.step, run=run)
        return file.getvalue()

    def restore(self, checkpoint: bytes, run: str, latest: int) -> None:
        """Take up the checkpoint if it is whole, this run's, and from no later than `latest`.

        Passing it over loses only time, since training again reaches the same state.
        """
        leaves, structure = jax.tree.flatten(self._state)
        try:
            with np.load(io.BytesIO(checkpoint)) as saved:
                if saved["run"] == run and (step := int(saved["step"])) <= latest:
                    arrays = jax.device_put([saved[f"arr_{i}"] for i in range(len(leaves))])
                    self._state, self.step = jax.tree.unflatten(structure, arrays), step
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            return


def _forward(
    network: Network,
    training: bool,
    statistics: Any,
    params: Any,
    batch: tuple[jax.Array, jax.Array],
) -> tuple[jax.Array, jax.Array, Any]:
    """Each example's cross-entropy and logits, and the running statistics afterwards."""
    inputs, labels = batch
    variables = {"params": params, "batch_stats": statistics}
    logits, after = network.apply(variables, inputs, training, mutable="batch_stats")
    # Indexing by the labels has a scatter for its gradient, which some GPU compilers make a loop.
    losses = optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, logits.shape[-1]))
    return losses, logits, after["batch_stats"]


def _mean_loss(
    network: Network, training: bool, statistics: Any, params: Any, batch: Any, _key: Any = None
) -> jax.Array:
    return _forward(network, training, statistics, params, batch)[0].mean()


def _update(
    network: Network, optimizer: Any, state: _State, data: Any, chosen: jax.Array
) -> tuple[_State, jax.Array]:
    def mean_loss(params: Any) -> tuple[jax.Array, Any]:
        batch = data[0][chosen], data[1][chosen]
        losses, _, statistics = _forward(network, True, state.statistics, params, batch)
        return losses.mean(), statistics

    (loss, statistics), gradient = jax.value_and_grad(mean_loss, has_aux=True)(state.params)
    updates, memory = optimizers.update(optimizer, gradient, state.memory, state.params)
    return _State(optax.apply_updates(state.params, updates), statistics, memory), loss


def _updates(
    network: Network,
    optimizer: Any,
    state: _State,
    data: Any,
    chosen: jax.Array,
    live: jax.Array,
) -> tuple[_State, jax.Array]:
    """A step for each `live` row of `chosen`. A mask, unlike a branch, never stops the host."""

    def step(state: _State, row: tuple[jax.Array, jax.Array]) -> tuple[_State, jax.Array]:
        moved, loss = _update(network, optimizer, state, data, row[0])
        return jax.tree.map(functools.partial(jnp.where, row[1]), moved, state), loss

    return jax.lax.scan(step, state, (chosen, live))


def _score(network: Network, state: _State, data: Any, chosen: jax.Array) -> jax.Array:
    inputs, labels = data[0][chosen], data[1][chosen]
    losses, logits, _ = _forward(network, False, state.statistics, state.params, (inputs, labels))
    return jnp.stack([losses, (logits.argmax(axis=1) == labels).astype(losses.dtype)])
