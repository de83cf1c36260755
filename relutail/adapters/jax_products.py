"""Hessian-vector products of a JAX model."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from relutail.adapters.jax_model import JaxModel, Problem, example_keys
from relutail.adapters.products import Derivatives, Products, chunks, even_size
from relutail.memory import check_device_memory

_SMALL_BATCH = 32


class JaxProducts(Products):
    def __init__(self, model: JaxModel, seed: int) -> None:
        super().__init__(model, seed, jax.default_backend() == "cpu")
        self._problem, self._key = model.problem, np.uint32(seed)
        self._weights = model.flat(jax.tree.leaves(model.problem.params))
        self.dtype = self._weights.dtype
        self._zero = self.put(np.zeros(self.size))
        self._usual_rows = even_size(model.examples, self._batch_rows)
        self._forward = True

    def weights(self) -> np.ndarray:
        return self._weights

    def batch(
        self, rows: np.ndarray, vector: np.ndarray | None, shift: np.ndarray | None = None
    ) -> Derivatives:
        # Two programs serve every batch size.
        size = self._usual_rows
        size = _SMALL_BATCH if len(rows) < size / 2 and size > 4 * _SMALL_BATCH else size
        vectors = [self._zero if v is None else self.put(v) for v in (vector, shift)]
        total: Any = None
        for part, count in chunks(rows, size):
            shares = ((np.arange(size) < count) / len(rows)).astype(self.dtype)
            found = self._run(_batch, part, shares, *vectors)
            total = found if total is None else _add(total, found)
        return Derivatives(float(total[0]), np.asarray(total[1]), np.asarray(total[2]))

    def each(self, rows: np.ndarray, vector: jax.Array) -> jax.Array:
        return self._run(_each, rows, vector)

    def check_room(self, needed: int, what: str, remedy: str) -> None:
        check_device_memory(needed, what, remedy)

    def put(self, array: np.ndarray) -> jax.Array:
        return jax.device_put(np.asarray(array, self.dtype))

    def project(self, products: Any, basis: Any, shares: Any) -> tuple[np.ndarray, np.ndarray]:
        return jax.device_get(_project(products, basis, shares))

    def _run(self, program: Callable, rows: np.ndarray, *arrays: Any) -> Any:
        if self._forward:
            try:
                return program(True, self._problem, rows, self._key, *arrays)
            except TypeError:  # a `custom_vjp` that calls itself has no forward derivative
                self._forward = False
        return program(False, self._problem, rows, self._key, *arrays)


@functools.partial(jax.jit, static_argnums=0)
def _batch(
    forward: bool,
    problem: Problem,
    rows: jax.Array,
    seed: jax.Array,
    shares: jax.Array,
    vector: jax.Array,
    shift: jax.Array,
) -> Any:
    def loss(params: Any) -> jax.Array:
        return shares @ jax.vmap(problem.loss, (None, 0, 0))(params, *_singles(problem, rows, seed))

    params = jax.tree.map(jnp.add, problem.params, _unflat(shift, problem.params))
    return _derivatives(forward, loss, params, vector)


@functools.partial(jax.jit, static_argnums=0)
def _each(
    forward: bool, problem: Problem, rows: jax.Array, seed: jax.Array, vector: jax.Array
) -> jax.Array:
    def product(batch: Any, key: jax.Array) -> jax.Array:
        def loss(params: Any) -> jax.Array:
            return problem.loss(params, batch, key)

        return _derivatives(forward, loss, problem.params, vector)[2]

    return jax.vmap(product)(*_singles(problem, rows, seed))


@jax.jit
def _project(products: jax.Array, basis: jax.Array, shares: jax.Array) -> Any:
    # On a CPU, XLA copies the second factor to transpose it, so that is the smaller one.
    if len(products) < len(basis):
        return jnp.einsum("rp,np->rn", basis, products).T, shares @ products
    return jnp.einsum("np,rp->nr", products, basis), shares @ products


@jax.jit
def _add(first: Any, second: Any) -> Any:
    return jax.tree.map(jnp.add, first, second)


def _derivatives(forward: bool, loss: Callable, params: Any, vector: jax.Array) -> Any:
    def gradient(at: Any) -> Any:
        return jax.value_and_grad(loss)(at)[::-1]

    tangent = _unflat(vector, params)
    if forward:
        slope, product, value = jax.jvp(gradient, (params,), (tangent,), has_aux=True)
    else:
        slope, pull_back, value = jax.vjp(gradient, params, has_aux=True)
        (product,) = pull_back(tangent)
    return value, _flat(slope, vector.dtype), _flat(product, vector.dtype)


def _singles(problem: Problem, rows: jax.Array, seed: jax.Array) -> tuple[Any, jax.Array]:
    count = len(jax.tree.leaves(problem.data)[0])
    return problem.batch(rows[:, None] % count), example_keys(seed, rows)


def _flat(tree: Any, dtype: Any) -> jax.Array:
    return jnp.concatenate([leaf.astype(dtype).ravel() for leaf in jax.tree.leaves(tree)])


def _unflat(vector: jax.Array, like: Any) -> Any:
    leaves, tree = jax.tree.flatten(like)
    ends = itertools.accumulate(leaf.size for leaf in leaves)
    parts = (
        vector[end - leaf.size : end].reshape(leaf.shape).astype(leaf.dtype)
        for leaf, end in zip(leaves, ends, strict=True)
    )
    return jax.tree.unflatten(tree, parts)
