"""A cell: one setting of every option, checked and with its defaults filled in."""

from dataclasses import dataclass, fields
from typing import Any

import jax

from relutail import checks
from relutail.checks import InputError
from relutail.gate.inputs import INPUTS, Sampler
from relutail.gate.tasks import RULES, TASKS
from relutail.tails.block_sum import block_size

STARTS = ("ones", "normal", "independent")
ENGINES = ("auto", "direct", "reduced")
MAXIMA = {"d": 10**7, "b": 10**6, "replicas": 10**8, "steps": 10**9}
# Within this range no square of a scaled quantity leaves float32's.
SMALLEST, LARGEST = 1e-9, 1e9
_MIXTURE = {"mixture_mean": 1.0, "mixture_sigma0": 2.0, "mixture_sigma1": 1.0}


@dataclass(frozen=True)
class Cell:
    task: str
    algorithm: str
    engine: str
    d: int
    b: int
    lr: float
    replicas: int
    k1: int
    steps: int
    window: int
    start: str
    noise: float
    teacher_norm: float | None
    theta: float
    mixture_mean: float
    mixture_sigma0: float
    mixture_sigma1: float
    inputs: str | Sampler
    momentum: float
    optimizer: Any  # an Optax optimiser, or a function from the step size to one
    seed: int


def make_cell(**options: Any) -> Cell:
    """The cell for the user's `options`, of which None means the default."""
    names = [field.name for field in fields(Cell)]
    for name in options.keys() - names:
        raise InputError(f"There is no option {name!r}.{checks.suggest(name, names)}")
    given = {name: value for name, value in options.items() if value is not None}
    task = checks.choice("task", given.get("task", "realizable"), TASKS)
    sizes: dict[str, Any] = {
        name: checks.whole(name, given.get(name, default), 4 if name == "replicas" else 1, limit)
        for (name, limit), default in zip(MAXIMA.items(), (100, 10, 625, 8000), strict=True)
    }
    has_teacher = TASKS[task].has_teacher
    window = given.get("window", min(1000 if has_teacher else 500, sizes["steps"]))
    if checks.whole("window", window) > sizes["steps"]:
        raise InputError(
            f"window = {window:,} is longer than the run of {sizes['steps']:,} steps. "
            "Shorten the window or raise steps."
        )
    return Cell(
        task=task,
        algorithm=checks.choice("algorithm", given.get("algorithm", "sgd"), RULES),
        lr=_magnitude("lr", given.get("lr", 0.005), largest=1e3),
        k1=block_size(given.get("k1"), sizes["replicas"]),
        window=int(window),
        start=checks.choice(
            "start", given.get("start", "ones" if has_teacher else "normal"), STARTS
        ),
        seed=checks.seed(given.get("seed", 0)),
        **sizes,
        **_task_options(task, given),
        **_engine_options(given, (sizes["b"], sizes["d"])),
    )


def _task_options(name: str, given: dict[str, Any]) -> dict[str, Any]:
    task = TASKS[name]
    applies = {"noise": task.noisy, "teacher_norm": task.has_teacher, "theta": task.gated}
    for option, applicable in (applies | dict.fromkeys(_MIXTURE, not task.has_teacher)).items():
        if option in given and not applicable:
            remedy = "Use task noisy or regression" if option == "noise" else "Change the task"
            raise InputError(f"{option} does not apply to task {name}. {remedy}, or leave it out.")
    theta = checks.finite("theta", given.get("theta", 0.0))
    if abs(theta) > LARGEST:
        raise InputError(f"theta must be between {-LARGEST:g} and {LARGEST:g}, not {theta:g}.")
    norm = given.get("teacher_norm")
    return {
        "noise": _magnitude("noise", given.get("noise", 1.0)) if task.noisy else 0.0,
        "teacher_norm": None if norm is None else _magnitude("teacher_norm", norm),
        "theta": theta,
        **{key: _magnitude(key, given.get(key, value), 1e3) for key, value in _MIXTURE.items()},
    }


def _engine_options(given: dict[str, Any], batch_shape: tuple[int, int]) -> dict[str, Any]:
    inputs, optimizer = given.get("inputs", "normal"), given.get("optimizer")
    if callable(inputs):
        _check_sampler(inputs, batch_shape)
    else:
        checks.choice("inputs", inputs, INPUTS)
    momentum = checks.finite("momentum", given.get("momentum", 0.0))
    if not 0 <= momentum < 1:
        raise InputError(f"momentum must be at least 0 and below 1, not {momentum:g}.")
    if optimizer is not None:
        _check_optimizer(optimizer, given)

    inexact = {
        "inputs that are not normal": inputs != "normal",
        "momentum": momentum > 0,
        "an optimizer": optimizer is not None,
    }
    obstacle = next((what for what, present in inexact.items() if present), None)
    engine = checks.choice("engine", given.get("engine", "auto"), ENGINES)
    if engine == "reduced" and obstacle:
        raise InputError(f"The reduced engine is not exact with {obstacle}. Use engine direct.")
    if engine == "auto":
        engine = "direct" if obstacle else "reduced"
    return {"engine": engine, "inputs": inputs, "momentum": momentum, "optimizer": optimizer}


def _check_sampler(sampler: Sampler, shape: tuple[int, int]) -> None:
    wanted = "inputs must be a JAX function (key, shape) -> array of that shape"
    try:
        drawn = jax.eval_shape(lambda: sampler(jax.random.key(0), shape)).shape
    except Exception as error:  # the user's code may fail in any way
        raise InputError(f"{wanted}. Calling it gave: {error}") from error
    if drawn != shape:
        raise InputError(f"{wanted}. Asked for {shape}, it gave {drawn}.")


def _check_optimizer(optimizer: Any, given: dict[str, Any]) -> None:
    if given.get("momentum"):
        raise InputError("Give momentum or an optimizer, not both: put the momentum inside it.")
    if callable(optimizer):
        optimizer = optimizer(0.1)
    elif "lr" in given:
        raise InputError(
            "lr has no effect on a ready-made optimizer. Leave lr out, or pass a function of "
            "the step size, such as optimizer=optax.adam."
        )
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise InputError(
            "optimizer must be an Optax optimiser, or a function of lr that makes one."
        )


def _magnitude(name: str, value: Any, largest: float = LARGEST) -> float:
    if not SMALLEST <= checks.positive(name, value) <= largest:
        raise InputError(f"{name} must be between {SMALLEST:g} and {largest:g}, not {value:g}.")
    return float(value)
