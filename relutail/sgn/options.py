"""The options of a gradient-noise study. The command reads this table before it loads JAX."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from relutail import checks
from relutail.checks import InputError
from relutail.gate.options import Cell, Recursion
from relutail.options import Option, table

MAX_BATCH = 2**20


def _checked_where_used(_: str, value: Any) -> Any:
    return value


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, not {value!r}.")
    return value


@table
class Study:
    model: Option[str] = Option(
        str, "lenet", _checked_where_used, "fc3, lenet, alexnet, vgg16 or resnet18."
    )
    batch_norm: Option[bool] = Option(bool, False, _flag, "Put BatchNorm after each hidden layer.")
    dataset: Option[str | os.PathLike[str]] = Option(
        str,
        "mnist-5k",
        _checked_where_used,
        "mnist-5k, mnist, cifar10, or your own .npz with arrays x and y.",
        takes_commas=False,
    )
    data_dir: Option[str | os.PathLike[str] | None] = Option(
        Path, None, _checked_where_used, "The official mnist or cifar10 files. [default: download]"
    )
    examples: Option[int | None] = Option(
        int, None, partial(checks.whole, minimum=2), "Use only the first N."
    )
    b: Option[int] = Option(
        int, 256, partial(checks.whole, maximum=MAX_BATCH), "The batch size for training."
    )
    probe_b: Option[int] = Option(
        int, (32, 256, 4096), _checked_where_used, "The batch sizes whose noise is tested."
    )
    lr: Option[float] = Option(float, 0.01, checks.positive, "The step size η.")
    optimizer: Option[Any] = replace(vars(Cell)["optimizer"], older=None)
    momentum: Option[float] = replace(vars(Recursion)["momentum"], older=0.0)
    clip: Option[float | None] = replace(vars(Recursion)["clip"])
    steps: Option[int] = Option(
        int,
        1000,
        partial(checks.whole, minimum=0, maximum=10**7),
        "Training steps; 0 probes the start only.",
    )
    every: Option[int] = Option(int, 100, checks.whole, "Steps between probes.")
    minibatches: Option[int] = Option(int, 1000, _checked_where_used, "Noise vectors in each test.")
    directions: Option[int] = Option(int, 1000, _checked_where_used, "Random directions tested.")
    method: Option[str] = Option(
        str,
        "per-example",
        _checked_where_used,
        "per-example is fast, and freezes BatchNorm while probing. minibatch is the paper's "
        "literal protocol, with BatchNorm in training mode.",
    )
    curvature: Option[bool] = Option(
        bool,
        False,
        _flag,
        "At each probe, also predict SGD's tail index from the curvature.",
        older=False,
    )
    seed: Option[int] = Option(
        int, 0, lambda _, value: checks.seed(value), "The same seed gives the same numbers."
    )
