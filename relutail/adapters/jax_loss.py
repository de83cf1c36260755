"""The user's JAX loss, as a function of the trained arrays, a batch and a key."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from relutail.adapters import jax_trace
from relutail.adapters.data import ONE_DEVICE
from relutail.adapters.jax_parts import Layout, split
from relutail.adapters.model import not_a_mean_loss
from relutail.checks import InputError


class Bound(NamedTuple):
    # `loss(trained, batch, key)`. A `Partial` carries the frozen arrays through `jit` as arguments.
    loss: Partial
    trained: Any
    paths: list[str]
    fingerprint: str  # of the loss's program and of what it closed over
    gradient_fingerprint: str  # likewise, since a custom rule shows only in the gradient's program
    own_rules: bool  # whether it has such a rule
    repeatable: bool  # False if it traced differently twice running: it calls NumPy's generator


@dataclass(frozen=True)
class _Call:
    """JAX files compiled code under this. That code keeps what the loss and its rules of
    differentiation closed over as it was then, so the fingerprints make a change compile again."""

    loss: Callable
    takes_key: bool
    layout: Layout
    fingerprints: tuple[str, ...] = ()

    def __call__(self, frozen: list, trained: Any, batch: Any, key: jax.Array) -> jax.Array:
        params = self.layout.joined(trained, frozen, key)
        value = self.loss(params, batch, *[key] * self.takes_key)
        is_array = isinstance(value, jax.Array)
        if not is_array or value.shape or not jnp.issubdtype(value.dtype, jnp.floating):
            raise not_a_mean_loss("JAX float", value)
        return value


def bind(loss: Any, params: Any, batch: Any) -> Bound:
    """Trace the loss on `batch`, which may be shapes alone. Its own errors are passed on.

    Arrays that its gradient does not reach, as behind `stop_gradient`, are frozen.
    """
    if not callable(loss) or type(loss).__hash__ is None:
        raise InputError(f"loss must be a function loss(params, batch), not {loss!r:.60}.")
    parts = split(params)
    call = _Call(loss, _takes_key(loss), parts.layout)
    arguments = parts.frozen, parts.trained, batch, jax.random.key(0)

    def pull_back(weight: jax.Array, frozen: list, trained: Any, *rest: Any) -> Any:
        value, back = jax.vjp(lambda trained: call(frozen, trained, *rest), trained)
        return back(weight.astype(value.dtype))

    def pull_back_twice(weight: jax.Array, frozen: list, trained: Any, *rest: Any) -> Any:
        gradient, back = jax.vjp(lambda trained: pull_back(weight, frozen, trained, *rest), trained)
        return back(gradient)

    # A new function each time, or JAX would hand back its last trace.
    traces = [jax.make_jaxpr(lambda *given: call(*given))(*arguments) for _ in range(2)]
    if jax_trace.uses_several_devices(traces[0]):
        raise InputError(f"The loss lays arrays over several devices. {ONE_DEVICE}")
    first, second = map(jax_trace.fingerprint, traces)
    backward = jax.make_jaxpr(pull_back)(jnp.float32(1), *arguments)
    live = jax_trace.reached(backward.jaxpr, [i == 0 for i in range(len(backward.in_avals))])
    if not any(live):
        raise InputError("The loss has no gradient: it must use the params that it is given.")
    parts = parts.freezing({number for number, used in enumerate(live) if not used})
    gradient, curvature = jax_trace.identity(backward), ""
    if jax_trace.has_own_rules(backward):  # which a product with the Hessian will follow
        with suppress(Exception):  # many a rule has no derivative, and then no product is made
            twice = jax.make_jaxpr(pull_back_twice)(jnp.float32(1), *arguments)
            curvature = jax_trace.identity(twice)
    call = replace(call, layout=parts.layout, fingerprints=(first, gradient, curvature))
    return Bound(
        Partial(call, parts.frozen),
        parts.trained,
        parts.paths,
        first,
        gradient,
        own_rules=jax_trace.has_own_rules(traces[0]),
        repeatable=first == second,
    )


def _takes_key(loss: Callable) -> bool:
    required = [
        one
        for one in inspect.signature(loss).parameters.values()
        if one.default is one.empty and one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
    ]
    if len(required) > 3 or any(one.kind is one.KEYWORD_ONLY for one in required):
        raise InputError(
            "loss must be loss(params, batch) or loss(params, batch, key), and it needs "
            f"{', '.join(one.name for one in required)}. Bind the others with functools.partial."
        )
    return len(required) == 3
