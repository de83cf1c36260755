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
    b: int
    d: int  # 0 on the reduced engine, where d is data
    wishart: bool  # the batch's sum has a closed form, so a step's cost is free of b too
    inputs: str | Sampler
    momentum: float
    optimizer: Any


def program_of(cell: Cell) -> Program:
    task, reduced = TASKS[cell.task], cell.engine == "reduced"
    half_gated = (cell.task, cell.algorithm, cell.theta) == ("realizable", "linear-update", 0)
    return Program(
        engine=cell.engine,
        task=task,
        algorithm=cell.algorithm,
        b=cell.b,
        d=0 if reduced else cell.d,
        wishart=reduced and (half_gated or cell.task == "regression"),
        inputs=cell.inputs,
        momentum=cell.momentum,
        optimizer=cell.optimizer,
    )
