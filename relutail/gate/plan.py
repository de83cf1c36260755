"""How a cell is cut up to suit the machine. The cut never changes a draw."""

from dataclasses import dataclass, replace

import jax
import numpy as np
import psutil

from relutail.checks import InputError
from relutail.devices import threads
from relutail.gate.cell import Cell
from relutail.gate.program import program_of
from relutail.gate.scan import ENGINES

_HISTORY_VALUES = 4_000_000  # over all replicas, so memory does not grow with steps
_MOST_RECORDS = 4_000
_LONGEST_STRIDE = 20
_FEWEST_LANES = 64  # below this, a further thread costs more than it gains


@dataclass(frozen=True)
class _Appetite:
    """What one device likes, counted in the values that a step draws or touches."""

    per_step: int  # a CPU wants them in cache, and a GPU wants to be full
    per_call: int  # about a fifth of a second: the wait for progress and for Ctrl-C
    lanes: int
    packed_lanes: int  # small cells run side by side up to this many replicas


_CPU = _Appetite(per_step=2**16, per_call=10**8, lanes=512, packed_lanes=0)
_ACCELERATOR = _Appetite(per_step=2**25, per_call=2 * 10**10, lanes=2**18, packed_lanes=5000)


@dataclass(frozen=True)
class Plan:
    """It depends on one cell alone, so that a cell's round-off is the same in any sweep."""

    piece: int  # replicas of one cell in a block
    pieces_per_block: int
    lanes: int  # a block's replicas, padded to divide over the devices
    stride: int  # steps between records
    records_per_call: int
    calls: int


def plan_for(cell: Cell) -> Plan:
    program, devices = program_of(cell), jax.device_count()
    values = ENGINES[cell.engine].values_per_step(program)
    on_cpu = jax.default_backend() == "cpu"
    appetite = _CPU if on_cpu else _ACCELERATOR
    stride = int(np.clip(cell.steps // 200, 1, _LONGEST_STRIDE))

    # The reduced engine draws a tile at a time on a CPU, so b does not crowd the cache.
    cached = on_cpu and cell.engine == "reduced"
    room = appetite.per_call // stride if cached else appetite.per_step
    capacity = devices * int(np.clip(room // values, 1, appetite.lanes))
    workers = min(threads(), -(-cell.replicas // _FEWEST_LANES))
    piece = _even_share(-(-cell.replicas // workers), capacity)
    packed = min(appetite.packed_lanes * devices, capacity // 32)
    pieces_per_block = max(1, packed // piece) if cell.engine == "reduced" else 1
    per_device = -(-piece * pieces_per_block // devices)
    if cell.engine == "reduced":
        per_device += -per_device % 16  # whole vector registers

    records = -(-cell.steps // stride)
    affordable = min(appetite.per_call // (values * stride), _HISTORY_VALUES) // per_device
    per_call = _even_share(records, int(np.clip(affordable, 1, 400)))
    lanes = per_device * devices
    return Plan(piece, pieces_per_block, lanes, stride, per_call, -(-records // per_call))


def recorded_steps(cell: Cell, stride: int) -> np.ndarray:
    """The evenly spaced steps, ending with the last, after which the history is kept."""
    most = int(np.clip(_HISTORY_VALUES // cell.replicas, 8, _MOST_RECORDS))
    return np.arange(cell.steps, 0, -stride * -(-cell.steps // (stride * most)))[::-1]


def work(cell: Cell) -> float:
    """Roughly proportional to a cell's time, for the progress bar."""
    program = program_of(cell)
    unrounded = replace(program, b=min(cell.b, program.b))
    return cell.replicas * cell.steps * ENGINES[cell.engine].values_per_step(unrounded)


def check_memory(cell: Cell, with_samples: bool) -> None:
    direct = cell.engine == "direct"
    per_coordinate = 8 + 32 * with_samples + 40 * direct
    needed = cell.replicas * (per_coordinate * cell.d + 1200) + 32 * direct * cell.b * cell.d
    available = psutil.virtual_memory().total
    if needed > available:
        raise InputError(
            f"{cell.replicas:,} replicas at d = {cell.d:,} need about {needed / 1e9:,.0f} GB of "
            f"memory, and this machine has {available / 1e9:.0f} GB. Lower replicas or d."
        )
    if direct and cell.b * cell.d > 2**28:
        raise InputError(
            f"The direct engine holds a batch of b × d = {cell.b * cell.d:,} values in memory, "
            f"and takes at most {2**28:,}. Lower b or d, or use the reduced engine."
        )


def _even_share(total: int, most: int) -> int:
    """The size of the fewest equal parts of `total` that are no larger than `most`."""
    return -(-total // -(-total // most))
