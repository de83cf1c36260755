"""What tells a user's sampler or optimiser from its earlier self.

A function stays the same object when a value that it closes over changes, but a program that was
compiled from it keeps the old value.
"""

from typing import Any

import jax
import numpy as np

from relutail import devices
from relutail.adapters import jax_trace
from relutail.gate import optimizers
from relutail.gate.engines.program import Program
from relutail.gate.options import Cell


def identities(program: Program, cell: Cell) -> tuple[str, ...]:
    """One for each piece of the user's code in the program, from a fresh trace."""
    sampler, optimizer, traces = program.inputs, program.optimizer, []

    def step(weights: jax.Array, lr: jax.Array) -> Any:
        return optimizers.trial_step(optimizers.build(optimizer, program.fixed_lr or lr), weights)

    with devices.own_settings(x64=program.in_float64):
        if callable(sampler):
            traces.append(jax.make_jaxpr(lambda: sampler(jax.random.key(0), (cell.b, cell.d)))())
        if optimizer is not None and not isinstance(optimizer, str):
            traces.append(jax.make_jaxpr(step)(np.zeros(cell.d), np.float32(0)))
    return tuple(map(jax_trace.identity, traces))
