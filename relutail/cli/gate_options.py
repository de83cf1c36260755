"""The gate's options, declared once for the five commands that take them."""

import inspect
from collections.abc import Callable, Iterable
from typing import Annotated, Any

from typer import Option

from relutail.cli.options import parse_list

Command = Callable[..., None]
LISTS: dict[str, Callable[[str], Any]] = {"d": int, "b": int, "lr": float, "algorithm": str}

# Left out, an option is None, and takes the default that Python's keyword has.
_OPTIONS: dict[str, tuple[type, str, str]] = {
    "d": (str, "N", "Dimension. [default: 100]"),
    "b": (str, "N", "Batch size. [default: 10]"),
    "lr": (str, "X", "Step size η. [default: 0.005]"),
    "algorithm": (str, "NAME", "sgd or linear-update. [default: sgd]"),
    "task": (str, "NAME", "realizable, mixture, noisy or regression. [default: realizable]"),
    "replicas": (int, "N", "Gates trained at once. [default: 625]"),
    "k1": (int, "N", "Block size of the block-sum estimator. [default: √replicas]"),
    "steps": (int, "N", "Steps of training. [default: 8000]"),
    "window": (int, "N", "Last iterates to average. [default: 1000; mixture: 500]"),
    "start": (str, "NAME", "ones, normal or independent. [default: ones; mixture: normal]"),
    "noise": (float, "X", "σ of the label noise, for noisy and regression. [default: 1]"),
    "teacher_norm": (float, "X", "Rescale every teacher to this norm."),
    "theta": (float, "X", "linear-update uses the labels above θ. [default: 0]"),
    "mixture_mean": (float, "X", "The classes' means are ± this along one axis. [default: 1]"),
    "mixture_sigma0": (float, "X", "Spread of class 0. [default: 2]"),
    "mixture_sigma1": (float, "X", "Spread of class 1. [default: 1]"),
    "inputs": (str, "NAME", "normal, uniform, laplace or student-t. [default: normal]"),
    "momentum": (float, "X", "Heavy-ball momentum, below 1. [default: 0]"),
    "engine": (str, "NAME", "auto, direct or reduced. [default: auto]"),
    "seed": (int, "N", "The same seed gives the same numbers. [default: 0]"),
}


def gate_options(names: Iterable[str] = _OPTIONS, **helps: str) -> Callable[[Command], Command]:
    """Give a command's `**options` these named options, ahead of its own; `helps` reword some."""

    def add(command: Command) -> Command:
        own = inspect.signature(command).parameters.values()
        parameters = [_parameter(name, helps.get(name)) for name in names]
        parameters += [p.replace(kind=p.KEYWORD_ONLY) for p in own if p.kind != p.VAR_KEYWORD]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in parameters}
        return command

    return add


def parse(options: dict[str, Any]) -> dict[str, Any]:
    """The options that were given, as Python's keywords."""
    given = {name: value for name, value in options.items() if value is not None}
    for name in LISTS.keys() & given.keys():
        values = parse_list(name, given[name], LISTS[name])
        given[name] = values if len(values) > 1 else values[0]
    return given


def _parameter(name: str, help_text: str | None) -> inspect.Parameter:
    kind, metavar, default_help = _OPTIONS[name]
    option = Option(f"--{name.replace('_', '-')}", metavar=metavar, help=help_text or default_help)
    annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
