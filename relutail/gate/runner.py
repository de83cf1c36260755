"""The replica runner: cuts cells into blocks, runs each on every device, and gathers the sample."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from relutail import devices
from relutail.gate.cell import Cell
from relutail.gate.origins import origins
from relutail.gate.plan import Plan, plan_for, recorded_steps, work
from relutail.gate.program import program_of
from relutail.gate.scan import ENGINES, compiled_stretch
from relutail.gate.tasks import Parameters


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


def run(
    cells: Sequence[Cell],
    with_samples: bool = False,
    advanced: Callable[[float], None] = lambda _: None,
) -> Iterator[Replicas]:
    """Yield each cell as it finishes, calling `advanced` with each further amount of `work`."""
    groups: dict[tuple, list[Cell]] = {}
    for cell in cells:
        alike = (program_of(cell), plan_for(cell), cell.replicas, cell.steps, cell.window)
        groups.setdefault(alike, []).append(cell)
    for (_, plan, *_), group in groups.items():
        for first in range(0, len(group), plan.pieces_per_block):
            jobs = [_Job(cell, plan) for cell in group[first : first + plan.pieces_per_block]]
            _run_blocks(jobs, plan, advanced)
            while jobs:
                yield jobs.pop(0).finish(with_samples)


class _Job:
    """A cell's state and history on the host, which blocks read and then overwrite."""

    def __init__(self, cell: Cell, plan: Plan) -> None:
        self.cell, self.engine = cell, ENGINES[cell.engine]
        with _precision(cell):
            slabs = [(self.engine.initial(cell, slab), slab.teacher_norm) for slab in origins(cell)]
        self.state, self.teacher_norm = _join(slabs)
        self.steps = np.concatenate([[0], recorded_steps(cell, plan.stride)])
        self.history = np.empty((cell.replicas, len(self.steps), 2), np.float32)
        square, along = self.engine.observe(self.state)
        with np.errstate(divide="ignore", invalid="ignore"):  # a start that is the teacher
            self.history[:, 0, 0] = 0.5 * np.log(square) + self.state.exponent * math.log(2)
            self.history[:, 0, 1] = along / np.sqrt(square)

    def block(self, rows: slice) -> tuple[Parameters, Any]:
        replica = np.arange(rows.start, rows.stop, dtype=np.uint32)
        dtypes = {"seed": np.uint32, "d": np.int32, "b": np.int32}
        shared = {
            name: np.full(len(replica), getattr(self.cell, name), dtypes.get(name, np.float32))
            for name in set(Parameters._fields) - {"replica", "teacher_norm"}
        }
        norm = self.teacher_norm[rows].astype(np.float32)
        parameters = Parameters(replica=replica, teacher_norm=norm, **shared)  # type: ignore
        return parameters, jax.tree.map(lambda leaf: leaf[rows], self.state)

    def finish(self, with_samples: bool) -> Replicas:
        cell, shape = self.cell, (self.cell.replicas, self.cell.d)
        average = np.empty(shape)
        raw = {name: np.empty(shape) for name in ("last", "start", "teacher") if with_samples}
        for slab in origins(cell):
            state = jax.tree.map(lambda leaf, rows=slab.rows: leaf[rows], self.state)
            average[slab.rows], last = self.engine.vectors(state, slab, with_samples)
            if with_samples:
                for name, rows in (
                    ("last", last),
                    ("start", slab.start),
                    ("teacher", slab.teacher),
                ):
                    raw[name][slab.rows] = rows
        if with_samples:
            raw["last_scale"] = self.state.exponent * math.log(2)
        scale = self.state.total_exponent * math.log(2) - math.log(cell.window)
        log_norm, cosine = self.history.transpose(2, 0, 1)
        return Replicas(cell, average, scale, self.steps, log_norm, cosine, self.teacher_norm, raw)


def _run_blocks(jobs: list[_Job], plan: Plan, advanced: Callable[[float], None]) -> None:
    cell, stopped, reporting = jobs[0].cell, threading.Event(), threading.Lock()

    def run_block(first: int) -> None:
        with _precision(cell):
            for done in _block(jobs, slice(first, min(first + plan.piece, cell.replicas)), plan):
                if stopped.is_set():
                    return
                with reporting:
                    advanced(done)

    with ThreadPoolExecutor(devices.threads()) as pool:
        try:
            list(pool.map(run_block, range(0, cell.replicas, plan.piece)))
        finally:  # after Ctrl-C, each thread leaves at the end of its call
            stopped.set()


def _block(jobs: list[_Job], rows: slice, plan: Plan) -> Iterator[float]:
    """Run the same `rows` of each job side by side to the last step, yielding the work done."""
    cell, steps, count = jobs[0].cell, jobs[0].steps, rows.stop - rows.start
    lanes = [slice(i * count, (i + 1) * count) for i in range(len(jobs))]
    padding = np.minimum(np.arange(plan.lanes), lanes[-1].stop - 1)
    block = _join([job.block(rows) for job in jobs])
    p, state = devices.scatter(jax.tree.map(lambda leaf: leaf[padding], block))
    advance = compiled_stretch(program_of(cell), plan.stride, plan.records_per_call, devices.mesh())
    stretch = plan.stride * plan.records_per_call

    def keep(first: int, history: jax.Array) -> float:
        wanted = np.flatnonzero((steps > max(first, 0)) & (steps <= first + stretch))
        records = devices.gather(history)[:, (steps[wanted] - first) // plan.stride - 1]
        for job, lane in zip(jobs, lanes, strict=True):
            job.history[rows, wanted] = records[lane]
        return len(jobs) * work(cell) * count / cell.replicas / plan.calls

    waiting = []  # one call runs ahead, so that the devices never wait for the host
    for first in range(cell.steps - plan.calls * stretch, cell.steps, stretch):
        state, history = advance(p, state, np.array([first, cell.steps - cell.window], "i4"))
        waiting.append((first, history))
        if len(waiting) > 1:
            yield keep(*waiting.pop(0))
    yield keep(*waiting.pop())

    final = [devices.gather(leaf) for leaf in jax.tree.leaves(state)]
    for job, lane in zip(jobs, lanes, strict=True):
        for kept, leaf in zip(jax.tree.leaves(job.state), final, strict=True):
            kept[rows] = leaf[lane]


def _precision(cell: Cell) -> Any:
    """Only a user's optimiser needs float64, whatever the user has set for JAX."""
    return jax.enable_x64(cell.optimizer is not None)


def _join(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *trees)
