"""`probe`: the gradient noise of the user's own model."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from relutail import checks, devices
from relutail.checks import InputError
from relutail.sgn.gradients import Problem, is_mean_over_examples
from relutail.sgn.protocol import BY_BATCH_SIZE, Probe, Protocol, Streams, run_protocol, sketch_for

Loss = Callable[[Any, Any], jax.Array]


def probe(
    loss: Loss,
    params: Any,
    data: Any,
    b: int | Sequence[int] = 256,
    *,
    minibatches: int = 1000,
    directions: int = 1000,
    method: str = "per-example",
    seed: int = 0,
) -> Probe:
    """Test whether the noise in minibatch gradients is Gaussian, as Panigrahi et al. (2019) do.

    `loss(params, batch)` returns the batch's mean loss, and `data` is a pytree of arrays with
    examples first. Minibatches of `b` examples are drawn with replacement, their gradients are
    projected on random directions, and each direction is tested. Gaussian noise gives a
    `shapiro_p` of 0.5 and an `anderson_accept` of 0.95. A list of batch sizes costs little more
    than one.

    Use `method="minibatch"` if examples affect each other's loss, as they do under BatchNorm in
    training mode. Pass the same function each time, so that it is compiled once.

    >>> x = np.random.default_rng(0).standard_t(5, size=(2000, 20))
    >>> found = probe(lambda w, x: jnp.mean((x @ w) ** 2), jnp.ones(20), x, b=[2, 4096])
    >>> found.anderson_accept > 0.8
    array([False,  True])
    """
    protocol = Protocol.checked("b", b, minibatches, directions, method)
    streams = Streams(checks.seed(seed))
    per_example = protocol.method == "per-example"
    if line := devices.start():
        warnings.warn(line, stacklevel=2)

    with devices.own_settings():
        params, data = _checked_params(params), _checked_data(data)
        protocol.check_examples(len(jax.tree.leaves(data)[0]))
        problem = _problem(loss, params, data, 16 if per_example else min(protocol.sizes))
        sketch = sketch_for(params, protocol.directions, streams)
        try:
            separable = is_mean_over_examples(problem, sketch, protocol.directions)
        except (TypeError, ValueError):
            # A loss written for one batch size is enough for real minibatches of that size.
            if per_example:
                raise
            separable = False
        if per_example and not separable:
            raise InputError(
                "A batch's gradient is not the mean of its examples' gradients, so the per-example "
                "method would be wrong. Make loss return a mean, not a sum; if examples affect "
                'each other, as under BatchNorm in training mode, pass method="minibatch".'
            )
        found = run_protocol(problem, sketch, protocol, streams, separable)
    if checks.is_list(b):
        return found
    single = {name: getattr(found, name).item() for name in ("b", *BY_BATCH_SIZE)}
    return dataclasses.replace(found, **single)


def _checked_params(params: Any) -> Any:
    params = _as_arrays("params", params)
    for path, leaf in jax.tree.leaves_with_path(params):
        if not jnp.issubdtype(leaf.dtype, jnp.floating) or not leaf.size:
            raise InputError(
                f"params{jax.tree_util.keystr(path)} holds {leaf.size} values of type "
                f"{leaf.dtype}, and has no gradient to test. Pass only the trainable parameters."
            )
    return params


def _checked_data(data: Any) -> Any:
    data = _as_arrays("data", data)
    shapes = [leaf.shape for leaf in jax.tree.leaves(data)]
    if len({shape[:1] for shape in shapes}) > 1 or () in shapes:
        raise InputError(
            "The arrays in data must have the same number of examples on their first axis; "
            f"their shapes are {', '.join(map(str, shapes[:8]))}."
        )
    return data


def _as_arrays(name: str, tree: Any) -> Any:
    if not jax.tree.leaves(tree):
        raise InputError(f"{name} holds no arrays.")
    try:
        return jax.tree.map(jnp.asarray, tree)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a pytree of numeric arrays: {error}") from error


def _problem(loss: Loss, params: Any, data: Any, size: int) -> Problem:
    """Bind the loss, having tried it on a batch of this size."""
    if not callable(loss) or not isinstance(loss, Hashable):
        raise InputError(f"loss must be a function loss(params, batch), not {loss!r:.60}.")
    problem = Problem(Partial(_stand_in(loss)), params, data)
    indices = np.arange(size, dtype=np.int32) % problem.examples
    value = loss(params, problem.batch(indices))
    if (
        not isinstance(value, jax.Array)
        or value.shape
        or not jnp.issubdtype(value.dtype, jnp.floating)
    ):
        kind = (
            f"{value.dtype}{list(value.shape)}" if hasattr(value, "dtype") else type(value).__name__
        )
        raise InputError(f"loss must return one JAX float, the batch's mean loss, not {kind}.")
    # Compiled code keeps what the loss closed over, such as BatchNorm statistics, as it was then.
    if not np.isclose(float(_compiled_value(problem, indices)), float(value), rtol=1e-5, atol=0):
        _stand_in.cache_clear()
        problem = problem._replace(loss=Partial(_stand_in(loss)))
        _compiled_value(problem, indices)  # traced now, to be compared with next time
    return problem


@functools.lru_cache(maxsize=8)
def _stand_in(loss: Loss) -> Loss:
    """The function that JAX files compiled code under. A new one makes it compile again."""
    return lambda params, batch: loss(params, batch)


@jax.jit
def _compiled_value(problem: Problem, indices: jax.Array) -> jax.Array:
    return problem.loss(problem.params, problem.batch(indices))
