"""The gate's options, and the cell: one checked setting of them all.

The commands read this table before they load JAX, so what needs JAX is imported where it is used.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

from relutail import checks
from relutail.checks import InputError
from relutail.options import Option, Settings, settle, table

# Within this range no square of a scaled quantity leaves float32's.
SMALLEST, LARGEST = 1e-9, 1e9
SURVIVAL_POINTS = 128  # on every cell's curve, so that results can be joined and averaged


def _tasks() -> Any:
    from relutail.gate import tasks

    return tasks


def _task(settings: Settings) -> Any:
    return _tasks().TASKS[settings["task"]]


def _between(low: float, high: float) -> Callable[[str, Any], float]:
    def check(name: str, value: Any) -> float:
        if not low <= (checks.positive if low > 0 else checks.finite)(name, value) <= high:
            raise InputError(f"{name} must be between {low:g} and {high:g}, not {value:g}.")
        return float(value)

    return check


def _count(most: int | None, least: int = 1) -> Callable[[str, Any], int]:
    return partial(checks.whole, minimum=least, maximum=most)


def _momentum(name: str, value: Any) -> float:
    if not 0 <= checks.finite(name, value) < 1:
        raise InputError(f"{name} must be at least 0 and below 1, not {value:g}.")
    return float(value)


def _inputs(name: str, value: Any) -> Any:
    from relutail.gate.inputs import INPUTS

    return value if callable(value) else checks.choice(name, value, INPUTS)


def _optimizer(name: str, value: Any) -> Any:
    from relutail.gate.optimizers import WANTED, check_name

    if isinstance(value, str):
        return None if value == "none" else value if value == "sgd" else check_name(name, value)
    if not (callable(value) or (hasattr(value, "init") and hasattr(value, "update"))):
        raise InputError(f"{name} must be {WANTED}.")
    return value


def _clip(name: str, value: Any) -> float | None:
    return None if value in ("none", math.inf) else _between(SMALLEST, LARGEST)(name, value)


def _weight_decay(name: str, value: Any) -> float:
    if not (checks.finite(name, value) == 0 or SMALLEST <= value <= 1e3):
        raise InputError(f"{name} must be 0, or between {SMALLEST:g} and 1000, not {value:g}.")
    return abs(float(value))


def _mixture(default: float, help: str) -> Option[float]:
    return Option(
        float, default, _between(SMALLEST, 1e3), help, applies=lambda s: not _task(s).has_teacher
    )


@table
class Recursion:
    """The options that decide the law of a step, and so the predicted index."""

    task: Option[str] = Option(
        str,
        "realizable",
        lambda name, value: checks.choice(name, value, _tasks().TASKS),
        "realizable, mixture, noisy or regression.",
    )
    algorithm: Option[str] = Option(
        str,
        "sgd",
        lambda name, value: checks.choice(name, value, _tasks().RULES),
        "sgd or linear-update.",
    )
    d: Option[int] = Option(int, 100, _count(10**7), "Dimension.")
    b: Option[int] = Option(int, 10, _count(10**6), "Batch size.")
    lr: Option[float] = Option(float, 0.005, _between(SMALLEST, 1e3), "Step size η.")
    noise: Option[float] = Option(
        float,
        1.0,
        _between(SMALLEST, LARGEST),
        "σ of the label noise, for tasks noisy and regression.",
        applies=lambda s: _task(s).noisy,
        otherwise=0.0,
    )
    teacher_norm: Option[float | None] = Option(
        float,
        None,
        _between(SMALLEST, LARGEST),
        "Rescale every teacher to this norm.",
        applies=lambda s: _task(s).has_teacher,
    )
    theta: Option[float] = Option(
        float,
        0.0,
        _between(-LARGEST, LARGEST),
        "linear-update uses the labels above θ.",
        applies=lambda s: _task(s).gated,
    )
    inputs: Option[str | Callable] = Option(
        str, "normal", _inputs, "normal, uniform, laplace or student-t."
    )
    momentum: Option[float] = Option(float, 0.0, _momentum, "Heavy-ball momentum, below 1.")
    clip: Option[float | None] = Option(
        float, None, _clip, "Clip the batch's gradient to this norm, or none.", older=None
    )
    weight_decay: Option[float] = Option(
        float, 0.0, _weight_decay, "Add this times w to the gradient, after clipping.", older=0.0
    )
    seed: Option[int] = Option(
        int, 0, lambda _, value: checks.seed(value), "The same seed gives the same numbers."
    )


@table
class Predicted(Recursion):
    """The options of a prediction."""

    task: Option[str] = replace(
        vars(Recursion)["task"], default="noisy", help="noisy or regression."
    )
    method: Option[str] = Option(
        str,
        "auto",
        partial(checks.choice, options=("auto", "quadrature", "particles")),
        "auto, quadrature or particles.",
    )


@table
class Cell(Recursion):
    """The options of a simulation."""

    replicas: Option[int] = Option(int, 625, _count(10**8, least=4), "Gates trained at once.")
    k1: Option[int] = Option(
        int,
        lambda s: math.isqrt(s["replicas"]),
        _count(None, least=2),
        "Block size of the block-sum estimator. [default: √replicas]",
    )
    steps: Option[int] = Option(int, 8000, _count(10**9), "Steps of training.")
    window: Option[int] = Option(
        int,
        lambda s: min(1000 if _task(s).has_teacher else 500, s["steps"]),
        _count(None),
        "Last iterates to average. [default: 1000; mixture: 500]",
    )
    start: Option[str] = Option(
        str,
        lambda s: "ones" if _task(s).has_teacher else "normal",
        partial(checks.choice, options=("ones", "normal", "independent")),
        "ones, normal or independent. [default: ones; mixture: normal]",
    )
    mixture_mean: Option[float] = _mixture(1.0, "The classes' means are ± this along one axis.")
    mixture_sigma0: Option[float] = _mixture(2.0, "Spread of class 0.")
    mixture_sigma1: Option[float] = _mixture(1.0, "Spread of class 1.")
    optimizer: Option[Any] = Option(
        str,
        None,
        _optimizer,
        "An Optax optimiser's name, such as adam; sgd or none for plain steps.",
    )
    engine: Option[str] = Option(
        str,
        "auto",
        partial(checks.choice, options=("auto", "reduced", "projected", "direct")),
        "reduced, projected or direct; auto takes the fastest that is exact.",
    )
    far_tail: Option[bool] = Option(
        bool,
        False,
        checks.switch,
        "Also follow the tail far past what the replicas see, with a weighted ensemble.",
        older=False,
    )

    @property
    def uses_optax(self) -> bool:
        """Whether an optimiser takes the steps, in place of the engines' own SGD."""
        return _uses_optax(vars(self))


def _uses_optax(s: Settings) -> bool:
    return s["optimizer"] not in (None, "sgd")


def takes_plain_steps(s: Settings) -> bool:
    """Whether there is neither momentum nor an optimiser. A result may spell the latter "none"."""
    return not s["momentum"] and s["optimizer"] in (None, "none", "sgd")


def make_cell(where_they_apply: Collection[str] = (), /, **given: Any) -> Cell:
    """The cell for the user's options, with the checks that take several of them."""
    from relutail.gate import optimizers
    from relutail.gate.inputs import check_sampler
    from relutail.tails.block_sum import block_size

    s = settle(Cell, given, where_they_apply)
    block_size(s["k1"], s["replicas"])
    if s["window"] > s["steps"]:
        raise InputError(
            f"window = {s['window']:,} is longer than the run of {s['steps']:,} steps. "
            "Shorten the window or raise steps."
        )
    if callable(s["inputs"]):
        check_sampler(s["inputs"], (s["b"], s["d"]))
    if _uses_optax(s) and s["momentum"]:
        raise InputError("Give momentum or an optimizer, not both: put the momentum inside it.")
    if optimizers.is_ready_made(s["optimizer"]) and given.get("lr") is not None:
        raise InputError(
            "lr has no effect on a ready-made optimizer. Leave lr out, or pass a function of "
            "the step size, such as optimizer=optax.adam."
        )
    if _uses_optax(s):
        optimizers.check_runs(s["optimizer"], s["lr"], s["d"])
    s["engine"] = _engine(s)
    return Cell(**s)


def _engine(s: Settings) -> str:
    """The one that was asked for if it is exact, or the fastest that is."""
    not_normal = "inputs that are not normal" if s["inputs"] != "normal" else None
    obstacles = {
        "reduced": not_normal or ("an optimizer" if _uses_optax(s) else None),
        "projected": not_normal,
        "direct": None,
    }
    fastest = next(engine for engine, obstacle in obstacles.items() if obstacle is None)
    if obstacle := obstacles.get(s["engine"]):
        raise InputError(
            f"The {s['engine']} engine is not exact with {obstacle}. Use engine {fastest}."
        )
    return fastest if s["engine"] == "auto" else s["engine"]
