"""`predict`."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import numpy as np
import xarray as xr

from relutail import checks, jobs, pacing
from relutail.checks import InputError
from relutail.gate.options import Predicted
from relutail.gate.sweeps import AXES, Sweep
from relutail.gate.tasks import TASKS
from relutail.options import Progress, keywords_of, options_of, table, without_older_values
from relutail.progress import shown
from relutail.results import views
from relutail.results.format import stamp
from relutail.theory import prediction
from relutail.theory.phases import phase_curves
from relutail.theory.prediction import Prediction
from relutail.version import __version__


@dataclass(frozen=True, repr=False)
class PredictionResult(Prediction):
    """A Prediction that can be tabled and drawn."""

    _job: "PredictJob | None" = field(default=None, repr=False, compare=False)

    def to_dataset(self) -> xr.Dataset:
        assert self._job is not None
        return self._job.label([self])

    def __repr__(self) -> str:
        shown = {name: value for name, value in vars(self).items() if value is not None}
        lines = [
            f"{name:27}{f'{value:.6g}' if isinstance(value, float) else value}"
            for name, value in shown.items()
            if name not in ("notes", "_job")
        ]
        return "\n".join([*lines, *self.notes])

    def _repr_html_(self) -> str:
        return views.to_html(self)


@table
class _PredictKeywords(Predicted):
    progress: Progress | bool | None = None


@keywords_of(_PredictKeywords)
def predict(*, progress: Any = None, **options: Any) -> PredictionResult | xr.Dataset:
    """The index α of the stationary power tail: the root of lim (E ‖Aₙ⋯A₁z‖^α)^(1/n) = 1.

    >>> round(predict(d=10, b=4, lr=0.6).alpha, 3)
    1.732

    For single values the result has `alpha` (or else `alpha_above`), `lyapunov`,
    `lr_infinite_variance`, `lr_diverges`, `method` and `notes`; from particles, also each number's
    standard error, as in `alpha_error`. `d`, `b`, `lr` and `algorithm` may be lists, and then it
    is an xarray Dataset of the same. With `clip` there is no power tail, and so no `alpha`.
    `progress` is as for `simulate`.
    """
    job = PredictJob(options)
    with shown(job.name, progress) as report:
        predictions = list(job.predictions(report))
    if not job.listed:
        return PredictionResult(**vars(predictions[0]), _job=job)
    views.show_in_notebooks()
    return job.label(predictions)


class PredictJob(jobs.Job):
    kind = name = "predict"
    table = Predicted

    def __init__(self, given: dict[str, Any]) -> None:
        known = options_of(Predicted)
        for name in given.keys() - known:
            raise InputError(f"predict has no option {name!r}.{checks.suggest(name, known)}")
        own = {
            name: known[name].check(name, given.get(name) or known[name].default)
            for name in ("task", "method")
        }
        self._method = own.pop("method")
        if not TASKS[own["task"]].noisy:
            raise InputError(
                f"Task {own['task']} has no label noise, and so no power tail that theory can "
                "predict. Use task noisy or regression."
            )
        sweep = Sweep({name: value for name, value in given.items() if name != "method"} | own)
        if extra := sweep.axes[len(AXES) :]:
            raise InputError(f"predict takes one value of {extra[0]}.")
        self.cells, self.listed = sweep.cells, sweep.listed
        for cell in self.cells:
            prediction.check_method(cell, self._method)
        settings = sweep.settings(self.cells[0]) | {"method": self._method}
        self._config = {name: settings[name] for name in known} | {
            name: list(dict.fromkeys(getattr(cell, name) for cell in self.cells)) for name in AXES
        }
        self.identity = without_older_values(Predicted, self._config)
        self._result: xr.Dataset | None = None

    def run(self, context: jobs.Context) -> xr.Dataset:
        """Particles take seconds or minutes a cell, so the finished ones go in a checkpoint."""
        file = f"checkpoint-{jobs.digest([self.identity, __version__])[:16]}.json"
        found, checkpoints = list[Prediction](), pacing.Timer()
        with suppress(ValueError, TypeError, KeyError):  # passing over one loses only time
            rows = json.loads(context.read(file))
            found = [Prediction(**row | {"notes": tuple(row["notes"])}) for row in rows]

        def checkpoint() -> None:
            context.changed({file: json.dumps(list(map(asdict, found))).encode()})

        for one in self.predictions(context.report, len(found)):
            found.append(one)
            checkpoints.run_if_due(checkpoint)
        self._result = self.label(found)
        context.changed({file: None})
        return self._result

    def to_save(self) -> xr.Dataset | None:
        return self._result

    def predictions(self, report: Progress, first: int = 0) -> Iterator[Prediction]:
        for done, cell in enumerate(self.cells[first:], start=first + 1):
            yield prediction.predict_cell(cell, self._method)
            report(done, len(self.cells))

    def label(self, predictions: list[Prediction]) -> xr.Dataset:
        shape = [len(self._config[name]) for name in AXES]
        grid = xr.Dataset(coords={name: self._config[name] for name in AXES})
        for name in (f.name for f in fields(Prediction) if f.name not in ("task", *AXES)):
            values = [getattr(found, name) for found in predictions]
            if name == "notes":
                array = np.array(["\n".join(notes) for notes in values], object)
            elif name == "method":
                array = np.array([method or "" for method in values], object)
            else:
                array = np.array(values, float)
            grid[name] = (AXES, array.reshape(shape))
        first = self.cells[0]
        curves = phase_curves(first.d, first.b, TASKS[first.task].gated, first.weight_decay)
        return stamp(grid.merge(curves), "predict", self._config, "cpu")
