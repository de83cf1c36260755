"""The reduced engine on a CPU: cells with one seed take turns on the same random numbers.

The numbers are most of a cell's cost, so further cells are cheap. How many there are is data, and
so a cell meets the same machine code, and the same rounding, alone and in any sweep.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from relutail.gate.engines import draws, plane, reduced
from relutail.gate.engines.clock import Clock
from relutail.gate.engines.draws import Stream
from relutail.gate.engines.program import Form, Program
from relutail.gate.tasks import Parameters

T = TypeVar("T")


def take_stride(
    program: Program, p: Parameters, state: reduced.State, numbers: Array, clock: Clock
) -> tuple[reduced.State, None]:
    """Take the steps `numbers`. Only in the tiled form may the cells differ in b."""
    shared, live = _row(p, 0), clock.live(numbers)

    def draw(number: Array, tile: Array | int = 0) -> plane.Examples:
        return plane.draw_examples(program, shared, number, _index(program, tile))

    if program.form is Form.WISHART:
        return _take_turns(program, p, state, numbers, clock, None)[0], None
    if program.form is Form.WHOLE:
        examples = _fill(_room(draw, numbers, len(numbers)), *live, lambda i: draw(numbers[i]))
        return _take_turns(program, p, state, numbers, clock, examples)[0], None

    # A stride of large batches would not stay in cache, so their cells take a step each.
    def take_step(step: Array, carry: tuple[reduced.State, Any]) -> tuple[reduced.State, Any]:
        return _take_turns(program, p, carry[0], numbers[step][None], clock, carry[1])

    room = _room(draw, numbers, program.b // program.tile)
    return lax.fori_loop(*live, take_step, (state, room))[0], None


def _take_turns(
    program: Program,
    p: Parameters,
    states: reduced.State,
    numbers: Array,
    clock: Clock,
    examples: Any,
) -> tuple[reduced.State, Any]:
    """Each cell takes the steps `numbers`. The rows of `examples` are those steps' whole batches;
    or, in the tiled form, room for one step's tiles, which the first cell to need each draws."""
    shared, steps, tiled = _row(p, 0), numbers[:, None], program.form is Form.TILED
    kept = draws.normal_pairs(shared.key, steps, Stream.KEPT_COORDINATES)
    first = draws.attempts(shared.key, steps, Stream.OTHER_COORDINATES)
    shared_batches = None if tiled else plane.draw_batch(program, shared, steps)

    def draw_tile(tile: Array) -> plane.Examples:
        return plane.draw_examples(program, shared, numbers[0], _index(program, tile))

    def take_turn(cell: Array, carry: tuple[reduced.State, Any, Any]) -> Any:
        states, examples, tiles_drawn = carry
        own = _row(p, cell)
        others = draws.chi_squared(own.key, steps, Stream.OTHER_COORDINATES, own.d - 4, first=first)
        batches = shared_batches or plane.draw_batch(program, own, steps)
        if tiled:
            tiles = -(-plane.examples_needed(program, own, batches).max() // program.tile)
            examples = _fill(examples, tiles_drawn, tiles, draw_tile)
            tiles_drawn = jnp.maximum(tiles_drawn, tiles)

        def take_step(step: Any, state: reduced.State) -> reduced.State:
            batch, outside = _row((batches, reduced.Outside(kept, others)), step)
            error = reduced.in_plane(state)
            if tiled:
                sums = _sum_tiles(program, own, batch, error, examples, tiles)
            elif program.form is Form.WHOLE:
                sums = draws.stored(
                    lambda: _sum_row(program, own, batch, error, examples, step), step
                )
            else:
                sums = plane.wishart_sums(own, batch, error)
            averaging = _row(numbers, step) >= clock.window_opens
            return reduced.move(program, own, state, sums, outside, averaging)

        state = _row(states, cell)
        state = take_step(0, state) if tiled else lax.fori_loop(begin, end, take_step, state)
        return _with_row(states, cell, state), examples, tiles_drawn

    begin, end = clock.live(numbers)
    return lax.fori_loop(0, clock.cells, take_turn, (states, examples, jnp.int32(0)))[:2]


def _index(program: Program, tile: Array | int) -> Array:
    return (tile * program.tile + jnp.arange(program.tile))[:, None]


def _sum_tiles(
    program: Program,
    p: Parameters,
    batch: plane.Batch,
    error: plane.Error,
    examples: plane.Examples,
    tiles: Array,
) -> plane.Sums:
    def add(tile: Array, sums: plane.Sums) -> plane.Sums:
        return jax.tree.map(jnp.add, sums, _sum_row(program, p, batch, error, examples, tile))

    zero = jnp.zeros_like(error.unit)
    return lax.fori_loop(0, tiles, add, plane.Sums(lax.complex(zero, zero), zero))


def _sum_row(
    program: Program,
    p: Parameters,
    batch: plane.Batch,
    error: plane.Error,
    examples: plane.Examples,
    row: Array,
) -> plane.Sums:
    def residuals() -> Array:
        return plane.residuals(program, p, batch, error, _row(examples, row))

    # Fused into the sums, a tile's mask would stop them vectorising.
    r = draws.stored(residuals, row) if program.form is Form.TILED else residuals()
    return plane.example_sums(program, p, batch, _row(examples, row), r)


def _room(draw: Callable[[Array], T], numbers: Array, rows: int) -> T:
    """Arrays that hold this many results of `draw`."""
    shapes = jax.eval_shape(draw, numbers[0])
    return jax.tree.map(lambda one: jnp.zeros((rows, *one.shape), one.dtype), shapes)


def _fill(room: T, first: Array, stop: Array, compute: Callable[[Array], T]) -> T:
    return lax.fori_loop(first, stop, lambda row, room: _with_row(room, row, compute(row)), room)


def _row(tree: T, row: Array | int) -> T:
    return jax.tree.map(
        lambda leaf: lax.dynamic_index_in_dim(leaf, row, 0, False, allow_negative_indices=False),
        tree,
    )


def _with_row(tree: T, row: Array, new: T) -> T:
    def put(leaf: Array, value: Array) -> Array:
        return lax.dynamic_update_index_in_dim(leaf, value, row, 0, allow_negative_indices=False)

    return jax.tree.map(put, tree, new)
