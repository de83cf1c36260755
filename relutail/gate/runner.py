"""The replica runner: trains groups of cells on every device and core, and yields each cell.

Programs compile, and the next group trains, while the caller works on the cells before.
"""

import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from relutail import devices
from relutail.gate import blocks, far_tail
from relutail.gate.far_tail import CellClimb
from relutail.gate.options import Cell
from relutail.gate.plan import Group, groups_for, work
from relutail.gate.replicas import InTraining, Replicas, Snapshot, bytes_needed, settings_for

_PROGRAMS_AHEAD = 3
_LARGEST_OVERLAP_BYTES = 2**28  # a larger group waits for the memory of the one before


def run(
    cells: Sequence[Cell],
    with_samples: bool = False,
    advanced: Callable[[float], None] = lambda _: None,
    snapshots: Mapping[Cell, Snapshot] | None = None,
    paused: Callable[[Sequence[InTraining | CellClimb]], None] = lambda _: None,
) -> Generator[Replicas, None, None]:
    """Yield each cell as it finishes, calling `advanced` with each further amount of `work`.

    A cell with a snapshot carries on from it. Between legs, and between the stretches of a far
    tail, `paused` may take new ones.
    """
    snapshots = snapshots or {}
    groups = groups_for(cells, {cell: int(saved["done"]) for cell, saved in snapshots.items()})
    stopped, reporting, mesh = threading.Event(), threading.Lock(), devices.mesh()
    programs: dict[tuple, Future] = {}

    def program(group: Group) -> Future:
        if (key := (group.program, group.shape)) not in programs:
            programs[key] = compilers.submit(blocks.compiled, group, mesh)
        return programs[key]

    def train_block(group: Group, training: list[InTraining], first: int, end: int) -> None:
        cell = group.cells[0]
        rows = slice(first, min(first + group.replicas_a_block, cell.replicas))
        share = sum(map(work, group.cells)) * (rows.stop - first) / (cell.replicas * cell.steps)
        with settings_for(cell):
            for steps in blocks.advance_block(group, program(group).result(), training, rows, end):
                if stopped.is_set():
                    raise _Stopped
                with reporting:
                    advanced(share * steps)

    def train(place: int) -> list[InTraining]:
        group, cell = groups[place], groups[place].cells[0]
        for coming in groups[place : place + _PROGRAMS_AHEAD]:
            program(coming)
        training = [InTraining(cell, snapshots.get(cell)) for cell in group.cells]
        while (done := training[0].done) < cell.steps:
            end = blocks.call_ends(group, done, min(done + group.steps_a_leg, cell.steps))[-1]
            firsts = range(0, cell.replicas, group.replicas_a_block)
            list(cores.map(lambda first, end=end: train_block(group, training, first, end), firsts))
            for one in training:
                one.done = end
            if end < cell.steps:
                paused(training)
        return training

    def finish(training: InTraining) -> Replicas:
        cell, before = training.cell, 0.0
        if not cell.far_tail:
            return training.finish(with_samples)
        climb = CellClimb(training, snapshots.get(cell))
        for share in climb.stretches():
            with reporting:
                advanced(max(share - before, 0) * far_tail.work(cell))
            before = max(before, share)
            if share < 1:
                paused([climb])
        return replace(training.finish(with_samples), far=climb.finish())

    with (
        ThreadPoolExecutor(_PROGRAMS_AHEAD) as compilers,
        ThreadPoolExecutor(devices.threads()) as cores,
        ThreadPoolExecutor(1) as trainer,
    ):
        try:
            ahead = None
            for place in range(len(groups)):
                training, ahead = (ahead or trainer.submit(train, place)).result(), None
                pair = [cell for group in groups[place : place + 2] for cell in group.cells]
                small = sum(bytes_needed(c, with_samples) for c in pair) < _LARGEST_OVERLAP_BYTES
                if small and place + 1 < len(groups):
                    ahead = trainer.submit(train, place + 1)
                while training:
                    yield finish(training.pop(0))
        finally:  # after Ctrl-C, each thread leaves at the end of its call
            stopped.set()


class _Stopped(Exception):
    """Ends a thread whose work is no longer wanted."""
