"""`predict`, and its labelled result."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import xarray as xr

from relutail import checks
from relutail.checks import InputError
from relutail.files.results import stamp
from relutail.gate.cell import Cell
from relutail.gate.sweeps import SWEPT, make_cells
from relutail.gate.tasks import TASKS
from relutail.theory import prediction
from relutail.theory.phases import phase_curves
from relutail.theory.prediction import Prediction

_SETTINGS = ("task", "noise", "teacher_norm", "theta", "inputs", "momentum", "seed")


@dataclass(frozen=True, repr=False)
class Forecast(Prediction):
    """A Prediction that `relutail.plot` can draw."""

    _request: "Request | None" = field(default=None, repr=False, compare=False)

    def to_dataset(self) -> xr.Dataset:
        assert self._request is not None
        return self._request.label([self])

    def __repr__(self) -> str:
        shown = {name: value for name, value in vars(self).items() if value is not None}
        lines = [
            f"{name:27}{f'{value:.6g}' if isinstance(value, float) else value}"
            for name, value in shown.items()
            if name not in ("notes", "_request")
        ]
        return "\n".join([*lines, *self.notes])


def predict(
    *,
    d: int | Iterable[int] = 100,
    b: int | Iterable[int] = 10,
    lr: float | Iterable[float] = 0.005,
    algorithm: str | Iterable[str] = "sgd",
    task: str = "noisy",
    method: str = "auto",
    **options: Any,
) -> Any:
    """The index α of the stationary power tail: the root of lim (E ‖Aₙ⋯A₁z‖^α)^(1/n) = 1.

    >>> round(predict(d=10, b=4, lr=0.6).alpha, 3)
    1.732

    `task` is noisy or regression, and `method` auto, quadrature or particles. The other keywords
    are those of `simulate` that affect α: noise, teacher_norm, theta, inputs, momentum and seed.

    For single values the result has `alpha` (or else `alpha_above`), `lyapunov`,
    `lr_infinite_variance`, `lr_diverges`, `method` and `notes`; from particles, also each number's
    standard error, as in `alpha_error`. For lists it is an xarray Dataset of the same.
    """
    swept = {"d": d, "b": b, "lr": lr, "algorithm": algorithm}
    request = Request(swept | options | {"task": task}, method)
    predictions = request.run()
    if any(map(checks.is_list, swept.values())):
        return request.label(predictions)
    return Forecast(**vars(predictions[0]), _request=request)


class Request:
    """A checked request for predictions."""

    def __init__(self, options: dict[str, Any], method: str) -> None:
        known = (*SWEPT, *_SETTINGS)
        for name in options.keys() - known:
            raise InputError(f"predict has no option {name!r}.{checks.suggest(name, known)}")
        task = checks.choice("task", options.get("task", "noisy"), TASKS)
        if not TASKS[task].noisy:
            raise InputError(
                f"Task {task} has no label noise, and so no power tail that theory can predict. "
                "Use task noisy or regression."
            )
        self.method = checks.choice("method", method, prediction.METHODS)
        self.cells: list[Cell] = make_cells(options | {"task": task})
        for cell in self.cells:
            prediction.check_method(cell, method)
        settings = {name: getattr(self.cells[0], name) for name in _SETTINGS}
        self.config = (
            {name: "custom" if callable(value) else value for name, value in settings.items()}
            | {name: list(dict.fromkeys(getattr(c, name) for c in self.cells)) for name in SWEPT}
            | {"method": method}
        )

    def run(self, progress: Callable[[int, int], None] | None = None) -> list[Prediction]:
        predictions = []
        for cell in self.cells:
            predictions.append(prediction.predict_cell(cell, self.method))
            if progress:
                progress(len(predictions), len(self.cells))
        return predictions

    def label(self, predictions: list[Prediction]) -> xr.Dataset:
        shape = [len(self.config[name]) for name in SWEPT]
        grid = xr.Dataset(coords={name: self.config[name] for name in SWEPT})
        for name in (f.name for f in fields(Prediction) if f.name not in ("task", *SWEPT)):
            values = [getattr(found, name) for found in predictions]
            if name == "notes":
                array = np.array(["\n".join(notes) for notes in values], object)
            elif name == "method":
                array = np.array([method or "" for method in values], object)
            else:
                array = np.array(values, float)
            grid[name] = (SWEPT, array.reshape(shape))
        first = self.cells[0]
        curves = phase_curves(first.d, first.b, TASKS[first.task].gated)
        return stamp(grid.merge(curves), "predict", self.config, "cpu")
