"""`model.predict`."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import xarray as xr

from relutail import checks, devices
from relutail.adapters.choose import adapted
from relutail.adapters.out_of_memory import in_pieces_that_fit
from relutail.checks import InputError
from relutail.curvature import survey
from relutail.curvature.edge import Edge
from relutail.curvature.mean_loss import TRIAL_BATCH
from relutail.notes import warnings_among
from relutail.options import Progress
from relutail.progress import shown
from relutail.results import model_predict, views

_LARGEST_B, _MOST_CELLS = 65_536, 1000


@dataclass(frozen=True, repr=False)
class ModelPrediction(Edge):
    """An Edge that can be tabled and drawn."""

    _dataset: xr.Dataset = field(default_factory=xr.Dataset, repr=False, compare=False)

    def to_dataset(self) -> xr.Dataset:
        return self._dataset.copy()

    def __repr__(self) -> str:
        lines = []
        for name, value in vars(self).items():
            if value is not None and not name.endswith(("_error", "notes", "_dataset")):
                error = getattr(self, f"{name}_error", None)
                lines.append(f"{name:22}{value:.5g}" + ("" if error is None else f" ± {error:.2g}"))
        return "\n".join([*lines, *self.notes])

    def _repr_html_(self) -> str:
        return views.to_html(self)


def predict(
    loss: Callable[..., Any],
    params: Any,
    data: Any,
    *,
    lr: Any = 0.1,
    b: Any = 32,
    momentum: float = 0.0,
    weight_decay: float = 0.0,
    directions: int | None = None,
    seed: int = 0,
    progress: Progress | bool | None = None,
) -> ModelPrediction | xr.Dataset:
    """The tail index of SGD near a minimum of your own model, from its curvature.

    >>> import numpy as np
    >>> x = np.array([[1.0], [2.0]], np.float32)
    >>> def loss(w, x):
    ...     return ((x @ w) ** 2).mean() / 2
    >>> edge = predict(loss, np.zeros(1, np.float32), x, lr=0.55, b=1)
    >>> round(edge.sharpness, 3), round(edge.lr_infinite_variance, 3)
    (2.5, 0.588)

    `params` is a pytree of arrays, a Flax NNX or Equinox module, or a `torch.nn.Module`, and
    `loss(params, batch)` is the mean of the examples' own losses. `data` holds arrays with the
    examples first, or is a PyTorch data set. SGD is u ← momentum u + g + weight_decay w, and then
    w ← w − lr u, on batches of `b` drawn with replacement.

    The result has `alpha` (or else `alpha_above`), `lyapunov`, `lr_infinite_variance` (α = 2),
    `lr_diverges` (α = 0), `sharpness` and `batch_sharpness`, each with an error as in
    `alpha_error`, and `notes`, which say when the premise fails. `lr` and `b` may be lists: they
    share the curvature, and give an xarray Dataset that `relutail.plot` draws as a phase diagram.

    `directions` bounds how many are followed exactly; each costs a pass over the data. The
    default, from 32 to 512, goes by the size of the model and the data. `progress` is as for
    `relutail.simulate`.
    """
    lrs = list(dict.fromkeys(checks.positive("lr", one) for one in checks.listed("lr", lr)))
    sizes = list(dict.fromkeys(checks.whole("b", x, 1, _LARGEST_B) for x in checks.listed("b", b)))
    if len(lrs) * len(sizes) > _MOST_CELLS:
        raise InputError(f"lr and b make more than the limit of {_MOST_CELLS:,} cells. Give fewer.")
    momentum, decay = (
        checks.finite("momentum", momentum),
        checks.finite("weight_decay", weight_decay),
    )
    if not 0 <= momentum < 1:
        raise InputError(f"momentum must be at least 0 and below 1, not {momentum!r}.")
    if decay < 0:
        raise InputError(f"weight_decay must be at least 0, not {decay!r}.")
    if directions is not None:
        limits = survey.FEWEST_DIRECTIONS, survey.MOST_DIRECTIONS
        directions = checks.whole("directions", directions, *limits)
    seed, effort = checks.seed(seed), survey.Effort(directions)

    def surveyed(most_rows: int) -> tuple[list[Edge], dict[str, int], str]:
        with adapted(loss, params, data, TRIAL_BATCH, survey.MOST_EXAMPLES, most_rows) as model:
            if model.examples > survey.MOST_EXAMPLES:
                raise InputError(
                    f"data has {model.examples:,} examples, over the limit of "
                    f"{survey.MOST_EXAMPLES:,}. Give a random part of it."
                )
            with shown("predict", progress) as report:
                edges = survey.survey(model, lrs, sizes, momentum, decay, seed, effort, report)
            device = str(getattr(model, "device", None) or devices.describe_devices())
            return edges, {"parameters": model.size, "examples": model.examples}, device

    remedy = "Free some of the device's memory, lower directions, or freeze some layers."
    edges, counts, device = in_pieces_that_fit(surveyed, remedy)
    for text in dict.fromkeys(text for edge in edges for text in warnings_among(edge.notes)):
        warnings.warn(text, stacklevel=2)
    config = {"lr": lrs, "b": sizes, "momentum": momentum, "weight_decay": decay, "seed": seed}
    dataset = model_predict.label(edges, config | counts, device)
    if not any(checks.is_list(checks.plain(given)) for given in (lr, b)):
        return ModelPrediction(**vars(edges[0]), _dataset=dataset)
    views.show_in_notebooks()
    return dataset
