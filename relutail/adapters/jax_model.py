"""The adapter for JAX: pytrees, and NNX and Equinox modules."""

import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from relutail.adapters import data as data_checks
from relutail.adapters import jax_trace
from relutail.adapters.jax_loss import bind
from relutail.adapters.jax_parts import names_of, on_one_device
from relutail.adapters.model import Model, Randomness
from relutail.checks import InputError

_IMAGINED_BATCH = 4096  # never computed; large, so that the weights count for little


class Problem(NamedTuple):
    """All that a compiled function needs of a model, as one pytree."""

    loss: Partial  # of the trained parameters, a batch and a key
    params: Any
    data: Any

    def batch(self, rows: jax.Array | np.ndarray) -> Any:
        return jax.tree.map(lambda array: array[rows], self.data)

    def at(self, params: Any, rows: jax.Array | np.ndarray, seed: Any) -> jax.Array:
        return self.loss(params, self.batch(rows), jax.random.key(seed))


class JaxModel(Model):
    def __init__(
        self, problem: Problem, paths: Sequence[str] | None = None, repeatable: bool = True
    ) -> None:
        self.problem, self._repeatable = problem, repeatable
        leaves = jax.tree.leaves_with_path(problem.params)
        self.paths = paths or names_of([path for path, _ in leaves])
        self.shapes = [leaf.shape for _, leaf in leaves]
        self.examples = len(jax.tree.leaves(problem.data)[0])
        self.epsilon = float(np.finfo(np.float32).eps)

    @classmethod
    def of(cls, loss: Any, params: Any, data: Any, size: int) -> "JaxModel":
        """The user's model, tried on a batch of this size."""
        arrays = as_arrays(data)
        batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *x.shape[1:]), x.dtype), arrays)
        try:
            bound = bind(loss, params, batch)
        except InputError:
            raise
        except Exception as error:  # the user's code may fail in any way
            raise data_checks.failed_on_a_batch(error, size, data) from error
        model = cls(Problem(bound.loss, bound.trained, arrays), bound.paths, bound.repeatable)
        model.epsilon = jax_trace.coarsest_epsilon(model._traced(size))
        model.batch_norm_remedy = _batch_norm_remedy(params)
        return model

    def randomness(self, rows: np.ndarray) -> Randomness:
        jaxpr = self._traced(len(rows)).jaxpr
        count = len(jaxpr.invars)  # they end with the data's arrays, the rows and the seed
        seeded, _ = jax_trace.draws(jaxpr, [i == count - 1 for i in range(count)])
        varying = 2 + len(jax.tree.leaves(self.problem.data))
        _, fixed = jax_trace.draws(jaxpr, [i >= count - varying for i in range(count)])
        return Randomness(seeded, fixed=bool(fixed) or not self._repeatable)

    def example_bytes(self) -> int:
        saved = jax.tree.leaves(_pullback.eval_shape(self.problem))
        return sum(array.size * array.dtype.itemsize for array in saved) // _IMAGINED_BATCH

    @contextmanager
    def nudged(self) -> Iterator[None]:
        problem = self.problem
        self.problem = problem._replace(params=_nudged(problem.params))
        try:
            yield
        finally:
            self.problem = problem

    def loss_and_gradient(self, rows: np.ndarray, seed: int) -> tuple[float, list[jax.Array]]:
        value, gradient = _value_and_gradient(self.problem, rows, np.uint32(seed))
        return float(value), jax.tree.leaves(gradient)

    def example_gradients(self, rows: np.ndarray, seed: int) -> list[jax.Array]:
        return jax.tree.leaves(_example_gradients(self.problem, rows, np.uint32(seed)))

    def hessian_products(self, rows: np.ndarray, vectors: np.ndarray, seed: int) -> np.ndarray:
        return np.stack([_hessian_product(self.problem, rows, np.uint32(seed), v) for v in vectors])

    def flat(self, leaves: Sequence[jax.Array]) -> np.ndarray:
        return np.asarray(_flat(leaves))

    def _traced(self, size: int) -> Any:
        return _value.trace(self.problem, np.zeros(size, np.int32), np.uint32(0)).jaxpr


def as_arrays(data: Any) -> Any:
    """`data` as a pytree of JAX arrays with examples first."""
    data_checks.refuse_iterator(data)
    given = dict(data) if isinstance(data, Mapping) and jax.tree_util.all_leaves([data]) else data
    arrays = jax.tree.map(functools.partial(on_one_device, "data"), given)
    data_checks.count_examples([leaf.shape for leaf in jax.tree.leaves(arrays)], data)
    return arrays


def example_keys(seed: Any, rows: jax.Array) -> jax.Array:
    """A key for each example, which does not depend on how the work is cut."""
    return jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed), rows)


def _batch_norm_remedy(params: Any) -> str | None:
    nnx = sys.modules.get("flax.nnx")
    if nnx and isinstance(params, nnx.Module):
        for _, node in nnx.iter_graph(params):
            if isinstance(node, nnx.BatchNorm) and not node.use_running_average:
                return "call model.eval() first"
    return None


@jax.jit
def _nudged(params: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf * (1 + float(jnp.finfo(leaf.dtype).eps)), params)


@jax.jit
def _value(problem: Problem, rows: jax.Array, seed: jax.Array) -> jax.Array:
    return problem.at(problem.params, rows, seed)


@jax.jit
def _pullback(problem: Problem) -> Any:
    rows = jnp.zeros(_IMAGINED_BATCH, jnp.int32)
    return jax.vjp(lambda params: problem.at(params, rows, 0), problem.params)[1]


@jax.jit
def _value_and_gradient(problem: Problem, rows: jax.Array, seed: jax.Array) -> Any:
    return jax.value_and_grad(problem.at)(problem.params, rows, seed)


@jax.jit
def _example_gradients(problem: Problem, rows: jax.Array, seed: jax.Array) -> Any:
    gradients = jax.vmap(jax.grad(problem.loss), (None, 0, 0))
    return gradients(problem.params, problem.batch(rows[:, None]), example_keys(seed, rows))


@jax.jit
def _hessian_product(
    problem: Problem, rows: jax.Array, seed: jax.Array, vector: jax.Array
) -> jax.Array:
    # Backwards twice, since a layer with a `custom_vjp` has no forward derivative.
    def slope(params: Any) -> jax.Array:
        return _flat(jax.tree.leaves(jax.grad(problem.at)(params, rows, seed))) @ vector

    return _flat(jax.tree.leaves(jax.grad(slope)(problem.params)))


def _flat(leaves: Sequence[jax.Array]) -> jax.Array:
    wide = jnp.result_type(np.float32, *leaves)
    return jnp.concatenate([leaf.astype(wide).ravel() for leaf in leaves])
