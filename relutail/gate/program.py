"""The part of a cell that shapes its compiled program. Cells that share it compile once."""

from dataclasses import dataclass
from typing import Any

import jax

from relutail.gate.cell import Cell
from relutail.gate.inputs import Sampler
from relutail.gate.tasks import TASKS, Task

CPU_TILE = 14  # examples drawn at a time: they stay in cache, and XLA fuses no longer a sum
_ROUND_B = 768


@dataclass(frozen=True)
class Program:
    engine: str
    task: Task
    algorithm: str
    b: int  # in the Wishart and tiled forms b is data, and this is only a round bound on it
    d: int  # 0 on the reduced engine, where d is data
    wishart: bool  # the batch's sum has a closed form, so a step's cost is free of b too
    tiled: bool  # the batch is drawn a tile at a time
    inputs: str | Sampler
    momentum: float
    optimizer: Any


def program_of(cell: Cell) -> Program:
    task, reduced = TASKS[cell.task], cell.engine == "reduced"
    half_gated = (cell.task, cell.algorithm, cell.theta) == ("realizable", "linear-update", 0)
    wishart = reduced and (half_gated or cell.task == "regression")
    tiled = reduced and not wishart and cell.b > CPU_TILE and jax.default_backend() == "cpu"
    bound = -(-cell.b // _ROUND_B) * _ROUND_B if task.gated else _ROUND_B
    return Program(
        engine=cell.engine,
        task=task,
        algorithm=cell.algorithm,
        b=bound if wishart or tiled else cell.b,
        d=0 if reduced else cell.d,
        wishart=wishart,
        tiled=tiled,
        inputs=cell.inputs,
        momentum=cell.momentum,
        optimizer=cell.optimizer,
    )
