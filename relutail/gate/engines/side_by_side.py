"""The reduced engine on an accelerator: every cell in the same kernels, with d, b and η as data.

No loop's length depends on data, so the device never waits for the host. Arrays are
(cells, replicas). Batches are cut into equal tiles, and all cells' tiles are laid end to end, so
that a small batch is not padded to the largest.
"""

from collections.abc import Callable
from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array, lax

from relutail.gate.engines import draws, plane, reduced
from relutail.gate.engines.clock import Clock
from relutail.gate.engines.draws import Stream
from relutail.gate.engines.program import Form, Program
from relutail.gate.tasks import Parameters


def take_stride(
    program: Program, tiles: int, p: Parameters, state: reduced.State, numbers: Array, clock: Clock
) -> tuple[reduced.State, Array]:
    """Take the steps `numbers`. Also says of each replica whether a χ² draw ran out of attempts."""
    steps = numbers[:, None, None]
    others = draws.chi_squared(p.key, steps, Stream.OTHER_COORDINATES, p.d - 4, program.attempts)
    outside = reduced.Outside(draws.normal_pairs(p.key, steps, Stream.KEPT_COORDINATES), others)
    batches = plane.draw_batch(program, p, steps)
    lowest = others if batches.energy is None else jnp.minimum(others, batches.energy)
    sum_batch = _wishart(p) if program.form is Form.WISHART else _by_tiles(program, p, tiles)

    def take_step(state: reduced.State, drawn: tuple) -> tuple[reduced.State, None]:
        number, batch, outside = drawn
        sums = sum_batch(number, batch, state)
        moved = reduced.move(program, p, state, sums, outside, number >= clock.window_opens)
        return clock.if_live(number, moved, state), None

    state, _ = lax.scan(take_step, state, (numbers, batches, outside))
    return state, (lowest < 0).any(axis=0)


def _wishart(p: Parameters) -> Callable:
    return lambda _, batch, state: plane.wishart_sums(p, batch, reduced.in_plane(state))


def _by_tiles(program: Program, p: Parameters, tiles: int) -> Callable:
    owner, place, table = _lay_tiles(program, p.b[:, 0], tiles)
    index = (place * program.tile)[:, None] + jnp.arange(program.tile)[:, None, None]
    # Without the barrier, XLA launches a kernel at every step to work some of these out again.
    owner, index, table, in_cell, own = lax.optimization_barrier(
        (owner, index, table, table >= 0, jax.tree.map(lambda leaf: leaf[owner], p))
    )

    def sums(number: Array, batch: plane.Batch, state: reduced.State) -> plane.Sums:
        batch, state = jax.tree.map(lambda leaf: leaf[owner], (batch, state))
        examples = plane.draw_examples(program, own, number, index)
        r = plane.residuals(program, own, batch, reduced.in_plane(state), index, examples)
        # Each cell's total. A scatter would add in no fixed order, and so round differently.
        return jax.tree.map(
            lambda by_tile: reduce(jnp.add, jnp.where(in_cell[:, :, None], by_tile[table], 0)),
            plane.example_sums(program, own, batch, index, examples, r),
        )

    return sums


def _lay_tiles(program: Program, b: Array, tiles: int) -> tuple[Array, Array, Array]:
    """Each tile's cell and its place in that cell's batch; and each cell's tiles, padded by −1."""
    counts = -(-b // program.tile)
    starts, every = jnp.cumsum(counts) - counts, jnp.arange(tiles)
    owner = (every[:, None] >= starts).sum(axis=1) - 1
    places = jnp.arange(-(-program.b // program.tile))[:, None]
    return owner, every - starts[owner], jnp.where(places < counts, starts + places, -1)
