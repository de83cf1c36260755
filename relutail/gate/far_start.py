"""A cell's steps, taken again from so far out that the labels play no part.

An error that is still rising may be filling a stationary law, or diverging. Far out, the mean of
log ‖e‖ moves at the rate of the Lyapunov exponent, whose sign tells the two apart. This needs no
theory, so it serves for any optimiser, and for step sizes that go round a cycle.
"""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from relutail.devices import own_settings
from relutail.ensemble.rounds import Chain
from relutail.gate.chain import FIRST_SLOT, Given, chain_of, parameters_of
from relutail.gate.options import Cell
from relutail.gate.replicas import InTraining

_DOUBLINGS = 128  # of the first error: a walk with no drift would not wander back from there
_MOST_REPLICAS, _MOST_RECORDS = 256, 2**14


def log_norms_from_far_out(cell: Cell) -> np.ndarray:
    """(replicas, records): log ‖e‖ along the run, at even intervals."""
    cell = replace(cell, replicas=min(cell.replicas, _MOST_REPLICAS))
    first, chain = InTraining(cell), chain_of(cell)
    state = first.state._replace(exponent=first.state.exponent + _DOUBLINGS)
    stride = -(-cell.steps // _MOST_RECORDS)
    with own_settings(chain.x64):
        run = _compiled(chain, stride, cell.steps // stride)
        given = Given(parameters_of(cell, float(np.median(first.teacher_norm))))
        return np.asarray(run(given, state)).T


@lru_cache(maxsize=16)
def _compiled(chain: Chain, stride: int, records: int) -> Any:
    def run(data: Any, state: Any) -> Array:
        slots = jnp.arange(len(state.exponent), dtype=FIRST_SLOT.dtype)

        def record(state: Any, first: Array) -> tuple[Any, Array]:
            def step(place: Array, state: Any) -> Any:
                return chain.step(data, state, slots, first + jnp.int32(place))

            state = lax.fori_loop(0, stride, step, state)
            return state, chain.level(data, state)

        return lax.scan(record, state, stride * jnp.arange(records, dtype=jnp.int32))[1]

    return jax.jit(run, compiler_options=dict(chain.compiler_options))
