"""The replicas on the host, and their training a block at a time on every device and core."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from relutail import devices, pacing
from relutail.ensemble.run import Snapshot
from relutail.gate import optimizers
from relutail.replicas.dynamics import COMPILER_OPTIONS, Dynamics, Given, Seen, State, observe
from relutail.replicas.probe import as_batches
from relutail.replicas.setup import Setup

_SPLIT, _WHOLE = PartitionSpec("replicas"), PartitionSpec()


class Kept(NamedTuple):
    """All that the replicas carry from call to call, each leaf with a row for each."""

    state: State
    anchor: Any  # the weights when the window opened
    total: Any  # of the window's iterates, each less the anchor, which keeps round-off small
    before: Any  # the weights at the last record but one


class Training:
    """The replicas, each after its `done` steps. Make it under `devices.own_settings`."""

    def __init__(self, setup: Setup, snapshot: Snapshot | None = None) -> None:
        self.setup, self._x64 = setup, jax.config.jax_enable_x64  # type: ignore[attr-defined]
        run, starts = setup.run, setup.starts
        self.done = np.zeros(run.replicas, np.int64)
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
            for name, array in self.snapshot().items():
                array[...] = snapshot.get(name, array)

    def snapshot(self) -> Snapshot:
        """All that it takes to carry on. The draws depend on the step's number alone."""
        leaves = jax.tree.leaves((self.kept, self.seen))
        return {f"kept{i}": leaf for i, leaf in enumerate(leaves)} | {
            "done": self.done,
            "sharp": self.setup.sharp,
        }

    @property
    def is_scheduled(self) -> bool:
        """Whether the optimiser holds the state of one of Optax's schedules."""
        return "Schedule" in str(jax.tree.structure(self.kept.state.memory))

    def loss_fell(self, replicas: np.ndarray) -> np.ndarray:
        """Whether each of these has a lower loss than at its start, on every example."""
        setup, mesh, pool = self.setup, devices.mesh(), self.setup.pool
        given, lanes = _on_every_device(setup.given), setup.plan.width * mesh.size
        look = self.compilers(given, mesh)[1]()
        probes = [given.probe]
        if len(setup.sharp):  # the examples in turn, in the probe's shape
            shape = len(given.shares), pool.members_a_batch
            rows = np.resize(np.arange(pool.size), (-(-pool.size // np.prod(shape)), *shape))
            probes = [as_batches(pool, own) for own in rows]
        equal = np.full(len(given.shares), 1 / len(given.shares), np.float32)
        probes = _on_every_device([(batches, equal) for batches in probes])

        def losses(weights: Any, own: np.ndarray) -> np.ndarray:
            state = self.kept.state._replace(weights=weights)
            state = jax.tree.map(lambda leaf: devices.scatter(leaf[own % len(leaf)], _SPLIT), state)
            seen = (look(given._replace(probe=one, shares=shares), state) for one, shares in probes)
            return np.sum([devices.gather(one.loss) for one in seen], axis=0, dtype=float)

        blocks = np.resize(replicas, (-(-len(replicas) // lanes), lanes))
        last, first = self.kept.state.weights, setup.starts.weights
        fell = [losses(last, own) < losses(first, own) for own in blocks]
        return np.concatenate(fell)[: len(replicas)]

    def run(self, advanced: Callable[[int], None], paused: Callable[[], None]) -> None:
        """Train to the end, telling `advanced` of replicas' steps. `paused` is called by the
        clock, and may take a snapshot."""
        setup, mesh = self.setup, devices.mesh()
        if self.done.min() == setup.run.steps:
            return
        lanes, given = setup.plan.width * mesh.size, _on_every_device(setup.given)
        with ThreadPoolExecutor(devices.threads()) as cores:
            programs = list(cores.map(lambda make: make(), self.compilers(given, mesh)))

        def calls(rows: slice, begin: int) -> Iterator[tuple[int, Callable[[], None]]]:
            with devices.own_settings(self._x64):
                yield from self._train_block(programs, given, rows, lanes, begin)

        pacing.train_in_blocks(calls, self.done, setup.run.steps, lanes, advanced, paused)

    def compilers(self, given: Given, mesh: Mesh, **options: Any) -> list[Callable[[], Any]]:
        """Functions that compile the two programs: one that takes steps, and one that looks."""
        plan = self.setup.plan
        leaves, structure = jax.tree.flatten(self._shapes(given, plan.width * mesh.size, mesh))
        settings = tuple((COMPILER_OPTIONS | options).items())
        shapes = self.setup.dynamics, mesh, self._x64, structure, tuple(leaves), settings
        if devices.on_accelerator():
            advance = partial(_compiled, *shapes, _advance_without_waits, plan.steps_a_call)
        else:
            advance = partial(_compiled, *shapes, _advance if plan.loops else _step)
        return [advance, partial(_compiled, *shapes, _look)]

    def _train_block(
        self, programs: list[Callable], given: Given, rows: slice, lanes: int, begin: int
    ) -> Iterator[tuple[int, Callable[[], None]]]:
        (advance, look), run, plan = programs, self.setup.run, self.setup.plan
        count, opens, records = (
            rows.stop - rows.start,
            run.steps - run.window,
            plan.records.tolist(),
        )
        own = np.minimum(np.arange(rows.start, rows.start + lanes), rows.stop - 1)  # spares repeat
        numbers = devices.scatter(own.astype(np.uint32), _SPLIT)
        state, anchor, total, before = jax.tree.map(
            lambda leaf: devices.scatter(leaf[own], _SPLIT), self.kept
        )

        def record(step: int) -> None:
            seen = devices.gather(look(given, state))
            for history, values in zip(self.seen, seen, strict=True):
                history[rows, records.index(step)] = values[:count]

        def copy_to_host() -> None:
            reached = jax.tree.leaves(devices.gather(Kept(state, anchor, total, before)))
            for kept, leaf in zip(jax.tree.leaves(self.kept), reached, strict=True):
                kept[rows] = leaf[:count]

        if begin == 0:
            record(0)
        for stop in plan.stops[plan.stops > begin].tolist():
            anchor = state.weights if begin == opens else anchor
            before = state.weights if begin == records[-2] else before
            for first in [begin] if plan.loops else range(begin, stop):
                clock = np.array([first, stop, opens], np.int32)
                moved = advance(given, state, anchor, total, numbers, clock)
                state, total = jax.block_until_ready(moved)
            if stop in records:
                record(stop)
            begin = stop
            yield stop, copy_to_host

    def _shapes(self, given: Given, lanes: int, mesh: Mesh) -> tuple:
        def like(leaf: Any, split: PartitionSpec = _SPLIT) -> jax.ShapeDtypeStruct:
            shape = (lanes, *leaf.shape[1:]) if split == _SPLIT else leaf.shape
            return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=NamedSharding(mesh, split))

        own = jax.tree.map(like, (*self.kept[:3], np.zeros(1, np.uint32)))
        shared, clock = jax.tree.map(partial(like, split=_WHOLE), (given, np.zeros(3, np.int32)))
        return shared, *own, clock


@partial(jax.jit, static_argnums=(0, 1))
def _first_memory(dynamics: Any, seed: int, lr: Array, weights: Any) -> Any:
    rows = slice(0, len(jax.tree.leaves(weights)[0]))
    return optimizers.first_memory(dynamics.optimizer(lr), weights, seed, rows)


def _on_every_device(given: Any) -> Any:
    def spread(leaf: Array) -> Array:
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            bits = spread(jax.random.key_data(leaf))
            return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(leaf))
        return devices.scatter(np.asarray(leaf), _WHOLE)

    return jax.tree.map(spread, given)


@lru_cache(maxsize=32)
def _compiled(
    dynamics: Dynamics,
    mesh: Mesh,
    x64: bool,
    structure: Any,
    leaves: tuple,
    options: tuple,
    function: Callable,
    *static: int,
) -> Callable:
    shapes = structure.unflatten(leaves)[: 2 if function is _look else None]
    splits = (_WHOLE, _SPLIT, _SPLIT, _SPLIT, _SPLIT, _WHOLE)[: len(shapes)]
    own = partial(function, dynamics, *static)
    on_each = jax.shard_map(own, mesh=mesh, in_specs=splits, out_specs=_SPLIT, check_vma=False)
    with devices.own_settings(x64):
        return jax.jit(on_each).lower(*shapes).compile(dict(options))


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


def _advance_without_waits(
    dynamics: Dynamics,
    length: int,
    given: Given,
    state: State,
    anchor: Any,
    total: Any,
    rows: Array,
    clock: Array,
) -> tuple[State, Any]:
    """`_advance` for an accelerator, which would wait for the host to test a loop's bound. This
    loop has a fixed `length`, and throws away any steps past the end."""

    def take_step(place: Array, carry: tuple[State, Any]) -> tuple[State, Any]:
        number = clock[0] + jnp.int32(place)
        moved = _step(dynamics, given, carry[0], anchor, carry[1], rows, (number, *clock[1:]))
        return jax.tree.map(partial(jnp.where, number < clock[1]), moved, carry)

    return lax.fori_loop(0, length, take_step, (state, total))


def _step(
    dynamics: Dynamics, given: Given, state: State, anchor: Any, total: Any, rows: Array, clock: Any
) -> tuple[State, Any]:
    number, _, window_opens = clock
    state = jax.vmap(dynamics.step, (None, 0, 0, None))(given, state, rows, number)

    def added(total: Any) -> Any:
        return jax.tree.map(lambda sum_, w, a: sum_ + (w - a), total, state.weights, anchor)

    if devices.on_accelerator():  # which would wait for the host at a branch
        return state, jax.tree.map(partial(jnp.where, number >= window_opens), added(total), total)
    return state, lax.cond(number >= window_opens, added, lambda total: total, total)


def _look(_: Dynamics, given: Given, state: State) -> Seen:
    return jax.vmap(partial(observe, given))(state)
