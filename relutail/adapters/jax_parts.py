"""A pytree, or an NNX or Equinox module, cut into what is trained and what is not."""

import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from relutail.checks import InputError


class _Role(Enum):
    TRAINED = 1
    FROZEN = 2
    KEY = 3  # of a module's own random stream


@dataclass(frozen=True)
class Layout:
    """How the parts go back together. Equal layouts share their compiled programs."""

    tree: Any
    roles: tuple[Any, ...]  # for each leaf a `_Role`, or else the leaf itself, which is no array
    graph: Any = None  # an NNX module's structure

    def joined(self, trained: Any, frozen: Sequence[jax.Array], key: jax.Array) -> Any:
        """`params` as the user gave it, but a new object whose random streams start from `key`."""
        these, those = iter(jax.tree.leaves(trained)), iter(frozen)

        def leaf(place: int, role: Any) -> Any:
            if role is _Role.KEY:
                return jax.random.split(jax.random.fold_in(key, place), next(those).shape)
            return next(these) if role is _Role.TRAINED else next(those) if _is(role) else role

        whole = self.tree.unflatten(leaf(*pair) for pair in enumerate(self.roles))
        return whole if self.graph is None else sys.modules["flax.nnx"].merge(self.graph, *whole)


@dataclass(frozen=True)
class Parts:
    layout: Layout
    leaves: list[Any]
    names: list[str]

    @property
    def trained(self) -> Any:
        """The user's own tree with None for all else, which is what an optimiser expects."""
        pairs = zip(self.leaves, self.layout.roles, strict=True)
        return self.layout.tree.unflatten(x if role is _Role.TRAINED else None for x, role in pairs)

    @property
    def frozen(self) -> list[jax.Array]:
        return [self.leaves[i] for i in self._places(_Role.FROZEN, _Role.KEY)]

    @property
    def paths(self) -> list[str]:
        return [self.names[i] for i in self._places(_Role.TRAINED)]

    def freezing(self, numbers: Collection[int]) -> "Parts":
        """With these of the trained leaves frozen."""
        chosen = {at for number, at in enumerate(self._places(_Role.TRAINED)) if number in numbers}
        roles = (_Role.FROZEN if at in chosen else r for at, r in enumerate(self.layout.roles))
        return replace(self, layout=replace(self.layout, roles=tuple(roles)))

    def _places(self, *roles: _Role) -> list[int]:
        return [at for at, role in enumerate(self.layout.roles) if _is(role) and role in roles]


def split(params: Any) -> Parts:
    """Float arrays are trained, except NNX's other variables and BatchNorm's statistics."""
    graph, nnx = None, sys.modules.get("flax.nnx")
    if nnx and _holds(params, nnx.Module):
        graph, *params = nnx.split(params, nnx.Param, nnx.RngKey, ...)
    equinox = sys.modules.get("equinox")
    in_a_module = graph is not None or (equinox and _holds(params, equinox.Module))
    found, tree = jax.tree.flatten_with_path(params)
    states = _paths_of(params, equinox.nn.State) if equinox else []

    def role(path: tuple, leaf: Any) -> Any:
        # A module's Python numbers are settings, such as dropout's rate.
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic) and (
            in_a_module or not isinstance(leaf, float)
        ):
            return leaf
        if graph is not None and path[0].idx:
            return _Role.KEY if path[0].idx == 1 else _Role.FROZEN
        if "batch_stats" in map(_name, path) or any(path[: len(at)] == at for at in states):
            return _Role.FROZEN
        array = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
        trainable = jnp.issubdtype(array.dtype, jnp.floating) and array.size
        return _Role.TRAINED if trainable else _Role.FROZEN

    roles = tuple(role(*pair) for pair in found)
    if not any(role is _Role.TRAINED for role in roles):
        held = (f"params{jax.tree_util.keystr(path)} is {_kind(x)}" for path, x in found[:3])
        raise InputError(
            f"params holds no arrays of floats to train{': ' * bool(found)}{', '.join(held)}. Give "
            "a pytree of arrays, an NNX or Equinox module, or a torch.nn.Module."
        )
    leaves = [
        on_one_device("params", leaf) if _is(role) else leaf
        for (_, leaf), role in zip(found, roles, strict=True)
    ]
    paths = [path if graph is None else path[1:-1] for path, _ in found]
    return Parts(Layout(tree, roles, graph), leaves, names_of(paths))


def names_of(paths: Sequence[tuple]) -> list[str]:
    """Paths as PyTorch writes them, such as layers.0.kernel; or as JAX does, if those clash."""
    names = [".".join(map(_name, path)) or "params" for path in paths]
    return names if len(set(names)) == len(names) else list(map(jax.tree_util.keystr, paths))


def on_one_device(name: str, leaf: Any) -> jax.Array:
    """A JAX array that is tied to no device and no mesh."""
    if isinstance(leaf, jax.Array) and (
        leaf.committed or isinstance(leaf.sharding, jax.sharding.NamedSharding)
    ):
        if not (leaf.is_fully_addressable or leaf.is_fully_replicated):
            raise InputError(
                f"{name} is split over several hosts. Gather it first, with "
                "jax.experimental.multihost_utils.process_allgather(..., tiled=True)."
            )
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            bits = jnp.asarray(np.asarray(jax.random.key_data(leaf)))
            return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(leaf))
        leaf = np.asarray(leaf)
    try:
        return jnp.asarray(leaf)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a pytree of numeric arrays: {error}") from error


def _is(role: Any) -> bool:
    return isinstance(role, _Role)


def _holds(tree: Any, kind: type) -> bool:
    return bool(_paths_of(tree, kind))


def _paths_of(tree: Any, kind: type) -> list[tuple]:
    found = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, kind))
    return [path for path, node in found if isinstance(node, kind)]


def _name(entry: Any) -> str:
    return jax.tree_util.keystr((entry,), simple=True)


def _kind(leaf: Any) -> str:
    return f"{leaf.dtype}{list(leaf.shape)}" if hasattr(leaf, "dtype") else type(leaf).__name__
