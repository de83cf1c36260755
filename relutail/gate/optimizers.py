"""Optax optimisers: by name, as an object, or as a function of the step size.

Optax is slow to import and the reduced engine needs none of it, so it is imported where it is used.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from relutail import checks, devices
from relutail.checks import InputError

WANTED = "an Optax optimiser, its name, or a function of lr that makes one"
_LOSS_ARGUMENTS = "'value'", "value_fn", "obj_fn", "grad_fn", "loss value", "loss function"
_NEEDS_THE_LOSS = (
    "needs the loss itself, as line searches and Polyak's step do, and is given only gradients "
    "here. Choose another, such as adam; L-BFGS runs without its line search, as "
    "optimizer=lambda lr: optax.lbfgs(lr, linesearch=None)."
)
_STEADY = 1e-3  # a step that changes by less is taken to be constant
# These move the real coordinates in the same way when further ones are appended, whose weights and
# gradients are 0. One that averages over coordinates, as Adafactor does, would not.
IGNORE_PADDING = (
    *("adabelief", "adadelta", "adagrad", "adam", "adamax", "adamaxw", "adamw", "adan", "amsgrad"),
    *("fromage", "lamb", "lars", "lion", "nadam", "nadamw", "novograd", "radam", "rmsprop"),
    *("rprop", "sgd", "yogi"),
)
# These take steps of at most a few times lr in each coordinate, so they cannot run far away.
BOUNDED_STEPS = (
    *("adam", "adamax", "adamaxw", "adamw", "amsgrad"),
    *("lion", "nadam", "nadamw", "rmsprop"),
)


@cache
def named() -> dict[str, Callable]:
    """The optimisers that Optax exports, each a function of the step size."""
    import optax

    return {
        name: made
        for name, made in sorted(vars(optax).items())
        if getattr(getattr(made, "func", made), "__module__", None) == optax.sgd.__module__
    }


def check_name(option: str, name: str) -> str:
    if name not in named():
        raise InputError(
            f"{option} must be an Optax optimiser's name, not {name!r}."
            f"{checks.suggest(name, named())} The names are {', '.join(named())}."
        )
    return name


def is_ready_made(optimizer: Any) -> bool:
    """Whether it came with its own step size."""
    return not (optimizer is None or isinstance(optimizer, str) or callable(optimizer))


def is_among(optimizer: Any, names: tuple[str, ...]) -> bool:
    """Whether it is one of these, by its name or as Optax's own function."""
    return any(optimizer == name or optimizer is named().get(name) for name in names)


def build(optimizer: Any, lr: Any) -> Any:
    if isinstance(optimizer, str):
        optimizer = named()[optimizer]
        if "key" in inspect.signature(optimizer).parameters:
            optimizer = partial(optimizer, key=0)  # `first_memory` makes each replica's from it
    return optimizer(lr) if callable(optimizer) else optimizer


def check_runs(optimizer: Any, lr: float, d: int) -> None:
    """Refuse now what could not take a step."""
    try:
        if takes_lr_as_data(optimizer, d):
            return
        _trace_a_step(optimizer, d, lr)
    except InputError:
        raise
    except Exception as error:  # the user's code may fail in any way
        raise refusal(optimizer, error, "a vector of weights and its gradient") from error


def refusal(optimizer: Any, error: Exception, offered: str) -> InputError:
    """Why it could not take a step, given only what is `offered`."""
    label = optimizer if isinstance(optimizer, str) else getattr(optimizer, "__name__", "")
    subject = f"The optimizer {label}" if label.isidentifier() else "This optimizer"
    cause = next(iter(str(error).splitlines()), type(error).__name__).rstrip(".")
    if any(word in cause for word in _LOSS_ARGUMENTS):
        return InputError(f"{subject} {_NEEDS_THE_LOSS}")
    return InputError(
        f"{subject} cannot take a step ({cause}). Give one that needs only {offered}; set its "
        "other arguments in a function of lr, such as optimizer=lambda lr: optax.adam(lr, b1=0.5)."
    )


@lru_cache(maxsize=256)
def takes_lr_as_data(optimizer: Any, d: int) -> bool:
    """Whether one program can serve every step size. Some schedules must see the number."""
    try:
        _trace_a_step(optimizer, d, None)
    except Exception:  # `check_runs` tells any fault that remains once lr is a number
        return False
    return True


def changes_with_time(optimizer: Any, lr: float, weights: Any, first_step: int) -> bool:
    """Whether its step depends on the count of steps, from `first_step` on, as a schedule's does.

    Optax keeps such counts in the integer scalars of its state. Of `weights`, which may be any
    pytree, only the shapes are used.
    """
    if isinstance(optimizer, str) or is_among(optimizer, BOUNDED_STEPS):
        return False  # any corrections for bias die away while the ensemble settles
    # The offsets share no period, and reach as far as any climb does.
    counts = first_step + np.unique(np.geomspace(1, 1e6, 64).astype(np.int32)) - 1
    with devices.own_settings(x64=True):
        made = build(optimizer, lr)

        def change_at(count: jax.Array) -> jax.Array:
            def counted(leaf: jax.Array) -> jax.Array:
                return (
                    count.astype(leaf.dtype) if leaf.dtype.kind == "i" and not leaf.ndim else leaf
                )

            ones = jax.tree.map(lambda leaf: jnp.ones(jnp.shape(leaf)), weights)
            memory = jax.tree.map(jnp.asarray, without_keys(made.init(ones)))
            change, _ = update(made, ones, jax.tree.map(counted, memory), ones)
            return jnp.stack([jnp.abs(leaf).sum() for leaf in jax.tree.leaves(change)])

        changes = np.asarray(jax.jit(partial(jax.lax.map, change_at))(counts))
    return not np.allclose(changes, changes[-1], rtol=_STEADY, atol=0)


def first_memory(made: Any, weights: Any, seed: int, rows: slice) -> Any:
    """The state of the optimiser `made` for these `rows` of replicas, as plain arrays.

    A random key in it becomes each replica's own, or all would add the same noise.
    """

    def one_replica(weights: Any, replica: Any) -> Any:
        def own(path: tuple, leaf: Any) -> Any:
            raw = jnp.shape(leaf) == (2,) and leaf.dtype == np.uint32
            if _is_key(leaf) or (raw and "key" in jax.tree_util.keystr(path)):
                return jax.random.fold_in(jax.random.fold_in(leaf, np.uint32(seed)), replica)
            return leaf

        return without_keys(jax.tree_util.tree_map_with_path(own, made.init(weights)))

    return jax.vmap(one_replica)(weights, np.arange(rows.start, rows.stop, dtype=np.uint32))


def rekeyed(memory: Any, slots: jax.Array, number: jax.Array) -> Any:
    """The states of these slots, with any random key made their own: clones must not share one."""
    salt = jnp.stack([slots, jnp.full_like(slots, number)], axis=1)

    def salted(leaf: jax.Array) -> jax.Array:
        is_key = leaf.dtype == np.uint32 and leaf.shape[1:] in ((2,), (4,))
        return leaf ^ jnp.tile(salt, leaf.shape[1] // 2) if is_key else leaf

    return jax.tree.map(salted, memory)


def update(made: Any, gradient: Any, memory: Any, weights: Any) -> tuple[Any, Any]:
    """`made.update`, on a state of plain arrays whose types it keeps."""

    def with_key(like: Any, leaf: jax.Array) -> jax.Array:
        if not _is_key(like):
            return leaf
        return jax.random.wrap_key_data(leaf, impl=jax.random.key_impl(like))

    state = jax.tree.map(with_key, made.init(weights), memory)
    change, state = made.update(gradient, state, weights)
    return change, jax.tree.map(
        lambda new, old: jnp.asarray(new, old.dtype), without_keys(state), memory
    )


def update_each(
    make: Callable[[jax.Array], Any],
    lr: jax.Array,
    gradient: jax.Array,
    opt_state: Any,
    weights: jax.Array,
    in_step: bool,
) -> tuple[jax.Array, Any]:
    """`update` by the optimiser `make(lr)`, for the replicas on the axes after the gradient's
    first. Each goes alone, since an optimiser may take norms of what it is given.

    Replicas that are `in_step` share their counts of steps. Adam's corrections for its bias, which
    take a tenth of a run's time otherwise, are then worked out once.
    """
    replicas = gradient.shape[1:]

    def one_replica(lr: jax.Array, *arguments: Any) -> tuple[jax.Array, Any]:
        return update(make(lr), *arguments)

    def sharing(is_shared: Callable[[jax.Array], bool]) -> tuple[jax.Array, Any]:
        axes = jax.tree.map(lambda leaf: None if is_shared(leaf) else -1, opt_state)
        given = jax.tree.map(lambda leaf: leaf.ravel()[0] if is_shared(leaf) else leaf, opt_state)
        each = one_replica
        for _ in replicas:
            each = jax.vmap(each, (-1, -1, axes, -1), (-1, axes))
        change, moved = each(jnp.broadcast_to(lr, replicas), gradient, given, weights)
        return change, jax.tree.map(lambda x, old: jnp.broadcast_to(x, old.shape), moved, opt_state)

    if in_step:
        # `vmap` refuses if a count depends on the gradient, as under `optax.apply_if_finite`.
        with suppress(ValueError):
            return sharing(lambda leaf: leaf.shape == replicas and leaf.dtype.kind == "i")
    return sharing(lambda leaf: False)


def trial_step(made: Any, weights: Any) -> tuple[Any, Any]:
    """A first step's change and state, to be traced. The weights stand in for a gradient."""
    if not (hasattr(made, "init") and hasattr(made, "update")):
        raise InputError(f"optimizer must be {WANTED}.")
    memory = jax.tree.map(jnp.asarray, without_keys(made.init(weights)))
    after = update(made, weights, memory, weights)
    shapes = [list(map(jnp.shape, jax.tree.leaves(pair))) for pair in ((weights, memory), after)]
    if shapes[0] != shapes[1]:
        raise ValueError("it changes the shape of the gradient or of its own state")
    return after


def _trace_a_step(optimizer: Any, d: int, lr: float | None) -> None:
    """With no `lr`, as the compiled program would take it."""

    def step(weights: jax.Array, traced_lr: jax.Array) -> None:
        trial_step(build(optimizer, traced_lr if lr is None else lr), weights)

    devices.start()
    with devices.own_settings(x64=True):
        jax.eval_shape(
            step, jax.ShapeDtypeStruct((d,), np.float64), jax.ShapeDtypeStruct((), np.float32)
        )


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def without_keys(state: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else leaf, state)
