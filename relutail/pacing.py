"""Long work that pauses for a checkpoint by the clock, however slow or busy the machine is."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np

from relutail import devices

SECONDS_BETWEEN_CHECKPOINTS = 15.0
_COPIES_FOR_EACH_CHECKPOINT = 3  # of a block's state to the host, so that what is saved is recent
_WORK_FOR_EACH_PAUSE = 20  # times as long as the last pause took

# Trains some replicas on from a step. After each call of its compiled program it yields the step
# that they have reached, and a function that copies their state to the host.
Calls = Callable[[slice, int], Iterator[tuple[int, Callable[[], None]]]]


class Timer:
    """Falls due at intervals, which are longer if what it times would otherwise slow the work."""

    def __init__(self, times_a_checkpoint: int = 1) -> None:
        self._seconds = SECONDS_BETWEEN_CHECKPOINTS / times_a_checkpoint
        self._due = time.monotonic() + self._seconds

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def run(self, action: Callable[[], None]) -> None:
        began = time.monotonic()
        action()
        self._due = began + max(self._seconds, _WORK_FOR_EACH_PAUSE * (time.monotonic() - began))

    def run_if_due(self, action: Callable[[], None]) -> None:
        if self.is_due():
            self.run(action)


def train_in_blocks(
    calls: Calls,
    done: np.ndarray,
    steps: int,
    size: int,
    advanced: Callable[[int], None],
    paused: Callable[[], None],
    stopped: threading.Event | None = None,
) -> None:
    """Train every replica up to `steps`, `size` of them at a time on each core.

    `done` holds the step that each replica's state on the host has reached. Replicas are
    independent, so they need not agree, and a checkpoint never waits for the other blocks: `paused`
    may take one whenever it is called. `advanced` is told of each further replicas × steps.
    Once `stopped` is set, each thread leaves at the end of its call.
    """
    stopped = stopped or threading.Event()
    reporting, copying, checkpoints = threading.Lock(), threading.Lock(), Timer()

    def train(rows: slice) -> None:
        before, copies = int(done[rows.start]), Timer(_COPIES_FOR_EACH_CHECKPOINT)
        for step, copy_to_host in calls(rows, before):
            if stopped.is_set():
                raise Stopped
            with reporting:
                advanced((step - before) * (rows.stop - rows.start))
            before = step
            # The processes of a run must all join in a copy, so the leader's clock decides.
            if step == steps or devices.from_leader(copies.is_due()):
                with copying:
                    copies.run(copy_to_host)
                    done[rows] = step
                    checkpoints.run_if_due(paused)

    with ThreadPoolExecutor(devices.threads()) as cores:
        try:
            list(cores.map(train, unfinished_blocks(done, steps, size)))
        except BaseException:  # such as Ctrl-C
            stopped.set()
            raise


def unfinished_blocks(done: np.ndarray, steps: int, size: int) -> list[slice]:
    """Runs of at most `size` replicas that have taken the same number of steps, short of all."""
    edges = [0, *(np.flatnonzero(np.diff(done)) + 1).tolist(), len(done)]
    return [
        slice(first, min(first + size, stop))
        for start, stop in pairwise(edges)
        if done[start] < steps
        for first in range(start, stop, size)
    ]


class Stopped(Exception):
    """Ends a thread whose work is no longer wanted."""
