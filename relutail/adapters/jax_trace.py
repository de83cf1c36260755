"""What a loss's trace shows, without running it."""

import hashlib
import math
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

_GENERATORS = "random_bits", "random_gamma", "rng_bit_generator"
_CALLBACKS = "pure_callback", "io_callback"

# Told each equation, whether the chosen inputs reach it, and how many times it runs.
Visit = Callable[[Any, bool, int], None]


def reached(
    jaxpr: Any, inputs: Sequence[bool], visit: Visit = lambda *_: None, times: int = 1
) -> list[bool]:
    """Which outputs may depend on the inputs that are marked."""
    marked = {id(var) for var, mark in zip(jaxpr.invars, inputs, strict=True) if mark}
    for eqn in jaxpr.eqns:
        marks = [id(var) in marked for var in eqn.invars]
        outputs = [any(marks)] * len(eqn.outvars)
        visit(eqn, any(marks), times)
        for inner in _inner(eqn):
            inner = getattr(inner, "jaxpr", inner)
            if eqn.primitive.name in ("jit", "pjit"):
                outputs = reached(inner, marks, visit, times)
            else:  # a loop or a branch, which may pass anything on to anything
                turns = times * eqn.params.get("length", 1)
                reached(inner, [any(marks)] * len(inner.invars), visit, turns)
        marked |= {id(var) for var, mark in zip(eqn.outvars, outputs, strict=True) if mark}
    return [id(var) in marked for var in jaxpr.outvars]


def draws(jaxpr: Any, inputs: Sequence[bool]) -> tuple[int, int]:
    """How many random numbers come from keys that depend on the marked inputs, and from others."""
    counts = [0, 0]

    def count(eqn: Any, depends: bool, times: int) -> None:
        if eqn.primitive.name in _GENERATORS:
            counts[not depends] += times * math.prod(eqn.outvars[-1].aval.shape)

    reached(jaxpr, inputs, count)
    return counts[0], counts[1]


def uses_several_devices(closed: Any) -> bool:
    """Whether the program asks for a layout over devices, or closes over arrays that have one."""
    layouts = [getattr(value, "sharding", None) for value in closed.consts]
    layouts += [value for eqn in _equations(closed) for value in _options(eqn)]
    meshes = (getattr(one, "mesh", one) for one in layouts)
    kinds = jax.sharding.Mesh, jax.sharding.AbstractMesh
    return any(isinstance(mesh, kinds) and mesh.size > 1 for mesh in meshes)


def coarsest_epsilon(closed: Any) -> float:
    variables = (var for eqn in _equations(closed) for var in eqn.outvars)
    kinds = {getattr(var.aval, "dtype", np.int32) for var in variables} | {np.float32}
    return max(float(jnp.finfo(kind).eps) for kind in kinds if jnp.issubdtype(kind, jnp.floating))


def fingerprint(closed: Any) -> str:
    """Of the program and its constants, which hold whatever the function closed over."""
    digest = hashlib.sha256(re.sub(r" at 0x\w+", "", str(closed.jaxpr)).encode())
    constants = list(closed.consts)
    for eqn in _equations(closed):
        constants += [var.val for var in eqn.invars if isinstance(var, core.Literal)]
        constants += [value for inner in _inner(eqn) for value in getattr(inner, "consts", ())]
    for value in constants:
        is_key = isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(value) if is_key else value).tobytes())
    return digest.hexdigest()


def identity(closed: Any) -> str:
    """Equal only for programs that compute the same. No trace shows what a callback to Python
    does, so a program that has one equals no other."""
    calls_back = any(eqn.primitive.name in _CALLBACKS for eqn in _equations(closed))
    return uuid.uuid4().hex if calls_back else fingerprint(closed)


def has_own_rules(closed: Any) -> bool:
    """Whether a derivative would follow a rule that this trace does not show, and that does not
    come with JAX, as ReLU's does."""

    def is_own(eqn: Any) -> bool:
        if not eqn.primitive.name.startswith("custom_jvp"):
            return eqn.primitive.name.startswith("custom_")
        defined_in = eqn.params["call_jaxpr"].jaxpr.debug_info.func_filename or ""
        return not Path(defined_in).is_relative_to(Path(jax.__file__).parent)

    return any(map(is_own, _equations(closed)))


def _equations(jaxpr: Any) -> Iterator[Any]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in _inner(eqn):
            yield from _equations(inner)


def _inner(eqn: Any) -> Iterator[Any]:
    return (one for one in _options(eqn) if isinstance(one, core.Jaxpr | core.ClosedJaxpr))


def _options(eqn: Any) -> Iterator[Any]:
    for value in eqn.params.values():
        yield from value if isinstance(value, tuple) else (value,)
