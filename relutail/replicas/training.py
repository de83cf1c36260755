"""The replicas on the host, and their training a block at a time on every device and core."""

import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from relutail import devices
from relutail.ensemble.run import Snapshot
from relutail.gate import optimizers
from relutail.gate.blocks import WIDEST_VECTORS
from relutail.replicas.dynamics import Dynamics, Given, Seen, State, observe
from relutail.replicas.setup import Setup

_SPLIT, _WHOLE = PartitionSpec("replicas"), PartitionSpec()


class Kept(NamedTuple):
    """All that the replicas carry from call to call, each leaf with a row for each."""

    state: State
    anchor: Any  # the weights when the window opened
    total: Any  # of the window's iterates, each less the anchor, which keeps round-off small
    before: Any  # the weights at the last record but one


class Training:
    """The replicas after `done` steps. Make it under `devices.own_settings`."""

    def __init__(self, setup: Setup, snapshot: Snapshot | None = None) -> None:
        self.setup, self.done, self._x64 = setup, 0, jax.config.jax_enable_x64  # type: ignore[attr-defined]
        run, starts = setup.run, setup.starts
        weights = jax.tree.map(
            lambda leaf: np.broadcast_to(leaf, (run.replicas, *leaf.shape[1:])), starts.weights
        )
        plain = setup.dynamics.optimizer is None
        memory = () if plain else _first_memory(setup.dynamics, run.seed, setup.given.lr, weights)
        zeros = jax.tree.map(np.zeros_like, weights)
        kept = Kept(State(weights, memory, starts.own), weights, zeros, weights)
        self.kept: Kept = jax.tree.map(partial(np.array, order="C"), kept)
        shape = len(Seen._fields), run.replicas, len(setup.plan.records)
        self.seen = Seen(*np.zeros(shape, np.float32))
        if snapshot is not None:
            self.done = int(snapshot["done"])
            for name, array in self._arrays().items():
                array[...] = snapshot[name]

    def snapshot(self) -> Snapshot:
        """All that it takes to carry on. The draws depend on the step's number alone."""
        return self._arrays() | {"done": np.array(self.done)}

    def legs(self, advanced: Callable[[int], None], pausing: bool) -> Generator[None, None, None]:
        """Train to the end, telling `advanced` of replicas' steps. If `pausing`, yield whenever
        all have taken the same number, which is when a snapshot holds."""
        setup, mesh, stopped = self.setup, devices.mesh(), threading.Event()
        stops = setup.plan.stops[setup.plan.stops > self.done].tolist()
        if not stops:
            return
        lanes, reporting = setup.plan.width * mesh.size, threading.Lock()
        given, advance = _on_every_device(setup.given), _advance if setup.plan.loops else _step

        def train(first: int, leg: list[int]) -> None:
            rows = slice(first, min(first + lanes, setup.run.replicas))
            with devices.own_settings(self._x64):
                for steps in self._train_block(programs, given, rows, lanes, leg):
                    if stopped.is_set():
                        return
                    with reporting:
                        advanced(steps * (rows.stop - first))

        with ThreadPoolExecutor(devices.threads()) as cores:
            try:
                leaves, structure = jax.tree.flatten(self._shapes(given, lanes, mesh))
                shapes = setup.dynamics, mesh, self._x64, structure, tuple(leaves)
                programs = list(cores.map(partial(_compiled, *shapes), (advance, _look)))
                for leg in [[stop] for stop in stops] if pausing else [stops]:
                    list(cores.map(partial(train, leg=leg), range(0, setup.run.replicas, lanes)))
                    self.done = leg[-1]
                    yield
            finally:  # after Ctrl-C, each thread leaves at the end of its call
                stopped.set()

    def _train_block(
        self, programs: list[Callable], given: Given, rows: slice, lanes: int, stops: list[int]
    ) -> Iterator[int]:
        (advance, look), run, records = programs, self.setup.run, self.setup.plan.records.tolist()
        count, opens, begin = rows.stop - rows.start, run.steps - run.window, self.done
        own = np.minimum(np.arange(rows.start, rows.start + lanes), rows.stop - 1)  # spares repeat
        numbers = devices.scatter(own.astype(np.uint32), _SPLIT)
        state, anchor, total, before = jax.tree.map(
            lambda leaf: devices.scatter(leaf[own], _SPLIT), self.kept
        )

        def record(step: int) -> None:
            seen = devices.gather(look(given, state))
            for history, values in zip(self.seen, seen, strict=True):
                history[rows, records.index(step)] = values[:count]

        if begin == 0:
            record(0)
        for stop in stops:
            anchor = state.weights if begin == opens else anchor
            before = state.weights if begin == records[-2] else before
            for first in [begin] if self.setup.plan.loops else range(begin, stop):
                clock = np.array([first, stop, opens], np.int32)
                moved = advance(given, state, anchor, total, numbers, clock)
                state, total = jax.block_until_ready(moved)
            if stop in records:
                record(stop)
            yield stop - begin
            begin = stop
        ended = jax.tree.leaves(devices.gather(Kept(state, anchor, total, before)))
        for kept, leaf in zip(jax.tree.leaves(self.kept), ended, strict=True):
            kept[rows] = leaf[:count]

    def _shapes(self, given: Given, lanes: int, mesh: Mesh) -> tuple:
        def like(leaf: Any, split: PartitionSpec = _SPLIT) -> jax.ShapeDtypeStruct:
            shape = (lanes, *leaf.shape[1:]) if split == _SPLIT else leaf.shape
            return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=NamedSharding(mesh, split))

        own = jax.tree.map(like, (*self.kept[:3], np.zeros(1, np.uint32)))
        shared, clock = jax.tree.map(partial(like, split=_WHOLE), (given, np.zeros(3, np.int32)))
        return shared, *own, clock

    def _arrays(self) -> Snapshot:
        leaves = jax.tree.leaves((self.kept, self.seen))
        return {f"kept{i}": leaf for i, leaf in enumerate(leaves)}


@partial(jax.jit, static_argnums=(0, 1))
def _first_memory(dynamics: Any, seed: int, lr: Array, weights: Any) -> Any:
    rows = slice(0, len(jax.tree.leaves(weights)[0]))
    return optimizers.first_memory(dynamics.optimizer(lr), weights, seed, rows)


def _on_every_device(given: Given) -> Given:
    def spread(leaf: Array) -> Array:
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            bits = spread(jax.random.key_data(leaf))
            return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(leaf))
        return devices.scatter(np.asarray(leaf), _WHOLE)

    return jax.tree.map(spread, given)


@lru_cache(maxsize=32)
def _compiled(
    dynamics: Dynamics, mesh: Mesh, x64: bool, structure: Any, leaves: tuple, function: Callable
) -> Callable:
    shapes = structure.unflatten(leaves)[: 2 if function is _look else None]
    splits = (_WHOLE, _SPLIT, _SPLIT, _SPLIT, _SPLIT, _WHOLE)[: len(shapes)]
    on_each = jax.shard_map(
        partial(function, dynamics), mesh=mesh, in_specs=splits, out_specs=_SPLIT, check_vma=False
    )
    with devices.own_settings(x64):
        return jax.jit(on_each).lower(*shapes).compile(dict[str, Any](WIDEST_VECTORS))


def _advance(
    dynamics: Dynamics,
    given: Given,
    state: State,
    anchor: Any,
    total: Any,
    rows: Array,
    clock: Array,
) -> tuple[State, Any]:
    """`clock` holds the first step's number, the end, and the step at which the window opens."""

    def take_step(number: Array, carry: tuple[State, Any]) -> tuple[State, Any]:
        return _step(dynamics, given, carry[0], anchor, carry[1], rows, (number, *clock[1:]))

    return lax.fori_loop(clock[0], clock[1], take_step, (state, total))


def _step(
    dynamics: Dynamics, given: Given, state: State, anchor: Any, total: Any, rows: Array, clock: Any
) -> tuple[State, Any]:
    number, _, window_opens = clock
    state = jax.vmap(dynamics.step, (None, 0, 0, None))(given, state, rows, number)

    def added(total: Any) -> Any:
        return jax.tree.map(lambda sum_, w, a: sum_ + (w - a), total, state.weights, anchor)

    return state, lax.cond(number >= window_opens, added, lambda total: total, total)


def _look(_: Dynamics, given: Given, state: State) -> Seen:
    return jax.vmap(partial(observe, given))(state)
