"""The part of a cell that shapes its compiled program. Cells that share it compile once."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from relutail.devices import on_accelerator
from relutail.gate import optimizers
from relutail.gate.inputs import Sampler
from relutail.gate.options import Cell
from relutail.gate.tasks import RULES, TASKS, Rule, Task

# A CPU draws this many examples at a time: they stay in cache, and XLA fuses no longer a sum.
# A batch no larger is drawn whole on every machine, since skipping its shut gates saves nothing.
SMALL_BATCH = 14
SHARED_SMALL_BATCH = 8  # up to here one program serves: a few idle sums cost less than compiling
_CPU_BOUND = 56 * SMALL_BATCH  # room for the paper's largest batch, 700
_ACCELERATOR_TILE, _MOST_TILES = 16, 64
# At worst one χ² draw in 3 × 10¹⁰ fails this many attempts. The runner then repeats with more.
_FIRST_ATTEMPTS = 8


class Form(Enum):
    """How a step gets its batch."""

    DIRECT = auto()  # b × d inputs
    WISHART = auto()  # the batch's sum has a closed form, so the cost is free of b and d
    WHOLE = auto()  # two normals an example, for a small b
    TILED = auto()  # the same a tile at a time, for any b up to a bound


@dataclass(frozen=True)
class Program:
    form: Form
    task: Task
    rule: Rule
    b: int  # on the reduced engine b is data, and this is a bound on it
    d: int  # 0 on the reduced engine, where d is data
    inputs: str | Sampler
    has_momentum: bool
    optimizer: Any
    accelerator: bool
    attempts: int | None  # at each χ² draw; None for as many as it takes
    clips: bool = False
    decays: bool = False
    fixed_lr: float | None = None  # for an optimiser that cannot take lr as data
    keeps_low_part: bool = False  # of the error: see `line`

    @property
    def tile(self) -> int:
        """How many examples are drawn and summed together."""
        if not self.accelerator:
            return min(self.b, SMALL_BATCH)
        return min(self.b, max(_ACCELERATOR_TILE, _power_of_two_from(self.b) // _MOST_TILES))

    @property
    def skips_shut_gates(self) -> bool:
        """Whether the gate opens on just one of x and −x, which are equally likely."""
        mirrored = self.task.has_teacher and self.rule.gate == "prediction"
        return mirrored and self.form is Form.TILED and self.b > SMALL_BATCH


def program_of(cell: Cell) -> Program:
    form, accelerator, b = _form(cell), on_accelerator(), cell.b
    if form in (Form.WISHART, Form.TILED):
        least = _ACCELERATOR_TILE * _MOST_TILES if accelerator else _CPU_BOUND
        b = least * _power_of_two_from(-(-b // least))
    elif form is Form.WHOLE:
        b = max(b, SHARED_SMALL_BATCH)
    task, rule = TASKS[cell.task], RULES[cell.algorithm]
    fixes_lr = cell.uses_optax and not optimizers.takes_lr_as_data(cell.optimizer, cell.d)
    return Program(
        form=form,
        task=task,
        rule=rule,
        b=b,
        d=cell.d if form is Form.DIRECT else 0,
        inputs=cell.inputs,
        has_momentum=cell.momentum > 0,
        optimizer=cell.optimizer if cell.uses_optax else None,
        accelerator=accelerator,
        attempts=_FIRST_ATTEMPTS if accelerator else None,
        clips=cell.clip is not None,
        decays=cell.weight_decay > 0,
        fixed_lr=cell.lr if fixes_lr else None,
        keeps_low_part=cell.d == 1 and task.noisy and task.gated and rule.gate == "prediction",
    )


def _form(cell: Cell) -> Form:
    task = TASKS[cell.task]
    if cell.engine == "direct":
        return Form.DIRECT
    on_teachers_sign = RULES[cell.algorithm].gate == "label" and cell.theta == 0
    if not task.gated or (cell.task == "realizable" and on_teachers_sign):
        return Form.WISHART
    return Form.TILED if on_accelerator() or cell.b > SMALL_BATCH else Form.WHOLE


def _power_of_two_from(size: int) -> int:
    return 1 << (size - 1).bit_length()
