"""Each replica's teacher and start, drawn on the host a slab at a time to bound the memory."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from relutail.gate.options import Cell
from relutail.gate.tasks import TASKS

_SLAB_VALUES = 2**16
_TEACHERS, _STARTS, _FRAMES = range(3)


class Origins(NamedTuple):
    rows: slice
    axis: np.ndarray  # (rows, d), unit vectors
    teacher_norm: np.ndarray  # (rows,), 0 where the task has no teacher
    start: np.ndarray  # (rows, d)
    frames: np.random.Generator  # for the reduced engine's way back to d dimensions

    @property
    def teacher(self) -> np.ndarray:
        return self.axis * self.teacher_norm[:, None]


def origins(cell: Cell) -> Iterator[Origins]:
    def generator(*stream: int) -> np.random.Generator:
        return np.random.Generator(np.random.SFC64([cell.seed, *stream]))

    teachers, starts = generator(_TEACHERS), generator(_STARTS)
    shared = starts.standard_normal(cell.d) if cell.start == "normal" else np.ones(cell.d)
    height = max(1, _SLAB_VALUES // cell.d)
    for first in range(0, cell.replicas, height):
        shape = (min(height, cell.replicas - first), cell.d)
        if TASKS[cell.task].has_teacher:
            axis = teachers.standard_normal(shape)
            norm = np.sqrt(np.einsum("ij,ij->i", axis, axis))
            axis /= norm[:, None]
            norm = norm if cell.teacher_norm is None else np.full_like(norm, cell.teacher_norm)
        else:
            axis, norm = np.broadcast_to(np.eye(1, cell.d), shape), np.zeros(shape[0])
        independent = cell.start == "independent"
        start = starts.standard_normal(shape) if independent else np.broadcast_to(shared, shape)
        yield Origins(slice(first, first + shape[0]), axis, norm, start, generator(_FRAMES, first))
