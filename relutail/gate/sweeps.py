"""The cells of a sweep, and the paper's two sweeps."""

import itertools
import math
from typing import Any

from relutail.checks import InputError, listed
from relutail.gate.cell import Cell, make_cell
from relutail.gate.tasks import RULES

SWEPT = ("algorithm", "lr", "b", "d")
_MOST_CELLS = 10_000
_PAPER: dict[str, dict[str, Any]] = {
    "sweep-dim": {"d": [10, 20, 50, 100, 200, 400, 700, 1000]},
    "sweep-batch": {"b": [4, 8, 16, 32, 64, 128, 256, 450, 700]},
}
_PAPER_MIXTURE: dict[str, dict[str, Any]] = {
    "sweep-dim": {"d": [2, 4, 8, 20, 50, 100], "lr": 0.001},
    "sweep-batch": {"b": [4, 8, 16, 32, 64, 128], "d": 8},
}


def paper_sweep(name: str, options: dict[str, Any]) -> dict[str, Any]:
    """`options`, with the defaults of the sweep `name` where they give nothing."""
    task = options.get("task")
    algorithms = ["sgd"] if task == "regression" else list(RULES)
    defaults = {"algorithm": algorithms} | (_PAPER_MIXTURE if task == "mixture" else _PAPER)[name]
    return defaults | {key: value for key, value in options.items() if value is not None}


def make_cells(options: dict[str, Any]) -> list[Cell]:
    """Every distinct combination of the swept options, each checked."""
    lists = [listed(name, options.get(name)) for name in SWEPT]
    if (count := math.prod(map(len, lists))) > _MOST_CELLS:
        raise InputError(f"That is {count:,} cells, and a sweep takes at most {_MOST_CELLS:,}.")
    combinations = (dict(zip(SWEPT, values, strict=True)) for values in itertools.product(*lists))
    return list(dict.fromkeys(make_cell(**options | swept) for swept in combinations))
