"""The part of a cell that shapes its compiled program. Cells that share it compile once."""

from dataclasses import dataclass
from typing import Any

from relutail.gate.cell import Cell
from relutail.gate.inputs import Sampler
from relutail.gate.tasks import TASKS, Task


@dataclass(frozen=True)
class Program:
    engine: str
    task: Task
    algorithm: str
    b: int  # in the Wishart form, only a round bound on it
    d: int  # 0 on the reduced engine, where d is data
    wishart: bool  # the batch's sum has a closed form, so a step's cost is free of b too
    inputs: str | Sampler
    momentum: float
    optimizer: Any


def program_of(cell: Cell) -> Program:
    task, reduced = TASKS[cell.task], cell.engine == "reduced"
    half_gated = (cell.task, cell.algorithm, cell.theta) == ("realizable", "linear-update", 0)
    wishart = reduced and (half_gated or cell.task == "regression")
    bound = 128 if cell.b <= 128 or not task.gated else -(-cell.b // 768) * 768
    return Program(
        engine=cell.engine,
        task=task,
        algorithm=cell.algorithm,
        b=bound if wishart else cell.b,
        d=0 if reduced else cell.d,
        wishart=wishart,
        inputs=cell.inputs,
        momentum=cell.momentum,
        optimizer=cell.optimizer,
    )
