"""One block of replicas: onto the devices, through the compiled program, and back."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from relutail import devices
from relutail.gate.engines.clock import Clock
from relutail.gate.engines.program import Program
from relutail.gate.engines.stretch import (
    PARAMETER_SPLITS,
    PARAMETER_TYPES,
    SPLIT,
    STATES,
    WHOLE,
    Shape,
    stretch,
)
from relutail.gate.options import Cell
from relutail.gate.origins import origins
from relutail.gate.plan import Group
from relutail.gate.replicas import InTraining, settings_for
from relutail.gate.tasks import Parameters

# XLA stops at 256 bits unless asked. With AVX-512 this halves the time of the random numbers, and
# other processors and accelerators pass over it.
WIDEST_VECTORS = {"xla_cpu_prefer_vector_width": 512}


def compiled(group: Group, mesh: Mesh, **compiler_options: Any) -> Callable:
    """The group's `stretch`, compiled for the devices of `mesh`."""
    cell, shape = group.cells[0], group.shape

    def like(leaf: np.ndarray, split: Any) -> jax.ShapeDtypeStruct:
        size = shape.slots, shape.lanes if split == SPLIT else 1, *leaf.shape[2:]
        return jax.ShapeDtypeStruct(size, leaf.dtype, sharding=NamedSharding(mesh, split))

    with settings_for(cell):
        state = STATES[cell.engine].initial(cell, next(origins(cell)))
        p = parameters([cell], np.arange(1), np.zeros((1, 1)))
        step = jax.ShapeDtypeStruct((), np.int32, sharding=NamedSharding(mesh, WHOLE))
        leaves, structure = jax.tree.flatten(
            (
                jax.tree.map(like, p, PARAMETER_SPLITS),
                jax.tree.map(lambda leaf: like(_padded(group, leaf)[None], SPLIT), state),
                Clock(*[step] * len(Clock._fields)),
            )
        )
        options = tuple((WIDEST_VECTORS | compiler_options).items())
        return compile_once(group.program, shape, mesh, structure, tuple(leaves), options)


@lru_cache(maxsize=64)
def compile_once(
    program: Program, shape: Shape, mesh: Mesh, structure: Any, leaves: tuple, options: tuple
) -> Callable:
    return stretch(program, shape, mesh).lower(*structure.unflatten(leaves)).compile(dict(options))


def call_ends(group: Group, begin: int) -> range:
    """The steps after `begin` at which a call ends. They count back from the last."""
    size, steps = group.steps_a_call, group.cells[0].steps
    return range(begin + 1 + (steps - begin - 1) % size, steps + 1, size)


def advance_block(
    group: Group, advance: Callable, cells: Sequence[InTraining], rows: slice, begin: int
) -> Iterator[tuple[int, Callable[[], None]]]:
    """Train these `rows` of each cell from step `begin` to the end, as `pacing.Calls` does."""
    first, count, stride = cells[0], rows.stop - rows.start, group.shape.stride
    # Spare slots and lanes repeat the last cell and replica.
    slots = [cells[min(slot, len(cells) - 1)] for slot in range(group.shape.slots)]
    lanes = np.minimum(np.arange(rows.start, rows.start + group.shape.lanes), rows.stop - 1)
    norms = np.stack([slot.teacher_norm[lanes] for slot in slots])
    p = parameters([slot.cell for slot in slots], lanes, norms)
    p = jax.tree.map(devices.scatter, p, PARAMETER_SPLITS)

    def stacked(*leaves: np.ndarray) -> jax.Array:
        return devices.scatter(np.stack([_padded(group, leaf[lanes]) for leaf in leaves]), SPLIT)

    def copy_to_host() -> None:
        reached = jax.tree.leaves(devices.gather(state))
        for slot, cell in enumerate(cells):
            for kept, leaf in zip(jax.tree.leaves(cell.state), reached, strict=True):
                kept[rows] = leaf[slot, :count, *map(slice, kept.shape[1:])]

    state, steps = jax.tree.map(stacked, *(slot.state for slot in slots)), first.cell.steps
    for stop in call_ends(group, begin):
        start = begin - (begin - steps) % stride
        clock = Clock(*np.array([start, begin, stop, steps - first.cell.window, len(cells)], "i4"))
        moved, *seen = advance(p, state, clock)
        history, ran_out = devices.gather(seen)
        while ran_out.any():
            assert group.program.attempts is not None
            group = replace(
                group, program=replace(group.program, attempts=2 * group.program.attempts)
            )
            advance = compiled(group, devices.mesh())
            moved, *seen = advance(p, state, clock)
            history, ran_out = devices.gather(seen)
        due = np.flatnonzero((first.steps > begin) & (first.steps <= stop))
        records = history[(first.steps[due] - start) // stride - 1, :, : len(cells), :count]
        for cell, own in zip(cells, records.transpose(2, 3, 0, 1), strict=True):
            cell.history[rows, due] = own
        state, begin = moved, stop
        yield stop, copy_to_host


def _padded(group: Group, leaf: np.ndarray) -> np.ndarray:
    """A leaf of one cell's state, with zeros for the coordinates that only wider cells have."""
    if not group.program.pads_coordinates or leaf.ndim < 2:
        return leaf
    return np.pad(leaf, ((0, 0), (0, group.program.d - leaf.shape[1])))


def parameters(cells: Sequence[Cell], replica: np.ndarray, teacher_norm: np.ndarray) -> Parameters:
    own = {"replica": np.broadcast_to(replica, teacher_norm.shape), "teacher_norm": teacher_norm}
    shared = {n: [[getattr(cell, n)] for cell in cells] for n in PARAMETER_TYPES.keys() - own}
    values = shared | own
    return Parameters(**{n: np.array(values[n], kind) for n, kind in PARAMETER_TYPES.items()})
