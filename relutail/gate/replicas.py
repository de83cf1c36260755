"""A cell's replicas on the host: while they train, and when they have finished."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from relutail import devices
from relutail.checks import InputError
from relutail.ensemble.reading import FarTail
from relutail.gate.engines.program import program_of
from relutail.gate.engines.stretch import STATES
from relutail.gate.options import Cell
from relutail.gate.origins import origins
from relutail.gate.plan import recorded_steps
from relutail.memory import check_device_memory, check_host_memory

Snapshot = dict[str, np.ndarray]
_LARGEST_DIRECT_BATCH = 2**28  # b × d, which the generator's counter must be able to number


@dataclass(frozen=True)
class Replicas:
    """A finished cell. Arrays have replicas first; e is the error, or w in the mixture."""

    cell: Cell
    average: np.ndarray  # (replicas, d): the mean of e over the window, over exp(average_scale)
    average_scale: np.ndarray
    steps: np.ndarray  # when the next two were recorded, from 0 to the last step
    log_norm: np.ndarray  # (replicas, steps): log ‖e‖
    cosine: np.ndarray  # (replicas, steps): between e and the axis
    teacher_norm: np.ndarray
    raw: dict[str, np.ndarray]  # if asked for: last (over exp(last_scale)), start and teacher
    far: FarTail | None = None  # if asked for
    still_directions: int = 0  # that the inputs hardly move, and that its norm leaves out
    shared_sample: bool = False  # whether its ensembles shared one sample of sharp batches


class InTraining:
    """A cell's state and history after each replica's `done` steps, which blocks update."""

    def __init__(self, cell: Cell, snapshot: Snapshot | None = None) -> None:
        self.cell, self.engine = cell, STATES[cell.engine]
        self.done = np.zeros(cell.replicas, np.int64)
        with settings_for(cell):
            slabs = [(self.engine.initial(cell, slab), slab.teacher_norm) for slab in origins(cell)]
        self.state, self.teacher_norm = jax.tree.map(lambda *parts: np.concatenate(parts), *slabs)
        self.steps = np.concatenate([[0], recorded_steps(cell)])
        self.history = np.zeros((cell.replicas, len(self.steps), 2), np.float32)
        square, along = self.engine.observe(self.state)
        with np.errstate(divide="ignore", invalid="ignore"):  # a start that is the teacher
            self.history[:, 0, 0] = 0.5 * np.log(square) + self.state.exponent * math.log(2)
            self.history[:, 0, 1] = along / np.sqrt(square)
        if snapshot is not None:
            for name, array in self.snapshot().items():
                array[...] = snapshot[name]

    def snapshot(self) -> Snapshot:
        """All that it takes to carry on. The draws depend on the step's number alone."""
        state = {f"state{i}": leaf for i, leaf in enumerate(jax.tree.leaves(self.state))}
        return state | {"history": self.history, "done": self.done}

    def finish(self, with_samples: bool) -> Replicas:
        cell, shape = self.cell, (self.cell.replicas, self.cell.d)
        average = np.empty(shape)
        raw = {name: np.empty(shape) for name in ("last", "start", "teacher") if with_samples}
        for slab in origins(cell):
            state = jax.tree.map(lambda leaf, rows=slab.rows: leaf[rows], self.state)
            average[slab.rows], last = self.engine.vectors(state, slab, with_samples)
            if with_samples:
                for name, rows in zip(raw, (last, slab.start, slab.teacher), strict=True):
                    raw[name][slab.rows] = rows
        if with_samples:
            raw["last_scale"] = self.state.exponent * math.log(2)
        scale = self.state.total_exponent * math.log(2) - math.log(cell.window)
        log_norm, cosine = self.history.transpose(2, 0, 1)
        return Replicas(cell, average, scale, self.steps, log_norm, cosine, self.teacher_norm, raw)


def settings_for(cell: Cell) -> Any:
    """Float64 only for an optimiser that needs it, whatever the user has set for JAX."""
    return devices.own_settings(x64=program_of(cell).in_float64)


def bytes_needed(cell: Cell, with_samples: bool) -> int:
    """On the host: the float64 sample, four more arrays like it for the raw sample, any state in d
    coordinates, and each replica's history and indices for the block sums."""
    per_coordinate = 8 + 32 * with_samples + 40 * (cell.engine != "reduced")
    return cell.replicas * (per_coordinate * cell.d + 1200)


def check_memory(cell: Cell, with_samples: bool) -> None:
    batch = cell.b * cell.d * (cell.engine == "direct")
    if batch > _LARGEST_DIRECT_BATCH:
        raise InputError(
            f"The direct engine holds a batch of b × d = {batch:,} values in memory, and takes at "
            f"most {_LARGEST_DIRECT_BATCH:,}. Lower b or d, or use engine auto with normal inputs."
        )
    batch_bytes = 32 * batch  # its draws, and the copies that a step makes of them
    check_host_memory(
        bytes_needed(cell, with_samples) + batch_bytes * (not devices.on_accelerator()),
        f"A cell of {cell.replicas:,} replicas at d = {cell.d:,}",
        "Lower replicas or d.",
    )
    check_device_memory(batch_bytes, f"A batch of b × d = {batch:,} values", "Lower b or d.")
