"""The compiled loop: a stretch of steps for a block of replicas, on either engine."""

from collections.abc import Callable
from functools import lru_cache
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from relutail.gate import direct, reduced, scaling
from relutail.gate.program import Program
from relutail.gate.tasks import Parameters

ENGINES: dict[str, ModuleType] = {"direct": direct, "reduced": reduced}


@lru_cache(maxsize=64)
def compiled_stretch(program: Program, stride: int, records: int, mesh: Mesh) -> Callable:
    """`advance(p, state, clock)`, which takes `records` × `stride` steps.

    `clock` is the first step's number, and the number from which errors are averaged; steps with
    negative numbers are padding. `advance` returns the new state, and after every
    `stride` steps each error's log norm and its cosine with the axis: (replicas, records, 2).
    """
    engine = ENGINES[program.engine]

    def advance(p: Parameters, state: Any, clock: Array) -> tuple[Any, Array]:
        first, window_opens = clock[0], clock[1]

        def take_step(state: Any, drawn: tuple[Array, Any]) -> tuple[Any, None]:
            number, prepared = drawn
            moved = engine.step(program, p, state, number, prepared, number >= window_opens)
            return jax.tree.map(
                lambda new, old: jnp.where(number >= 0, new, old), moved, state
            ), None

        def take_stride(state: Any, numbers: Array) -> tuple[Any, Array]:
            state, _ = lax.scan(take_step, state, (numbers, engine.prepare(program, p, numbers)))
            square, along = engine.observe(state)
            record = scaling.log_norm(square, state.exponent), along * lax.rsqrt(square)
            return state, jnp.stack(record)

        numbers = first + jnp.arange(records * stride, dtype=jnp.int32).reshape(records, stride)
        state, history = lax.scan(take_stride, state, numbers)
        return state, history.transpose(2, 0, 1)

    split, shared = PartitionSpec(*mesh.axis_names), PartitionSpec()
    return jax.jit(
        jax.shard_map(
            advance, mesh=mesh, in_specs=(split, split, shared), out_specs=split, check_vma=False
        )
    )
