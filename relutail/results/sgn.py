"""The result of a gradient-noise study: probes by step and batch size, and the sanity check."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from relutail.results import grid
from relutail.results.format import config_of
from relutail.results.kind import Drawing, Kind, Row, Summary, Table, number
from relutail.results.probe.figure import CONTROL, LINE, TESTS, draw_noise_scale, draw_norm_index
from relutail.results.probe.record import NORM_FIELDS
from relutail.results.probe.summary import rounded
from relutail.results.style import GREY, ink, palette

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_STEP, _BOTH = ("step",), ("step", "b")
FIELDS = {
    "loss": _STEP,
    "accuracy": _STEP,
    "shapiro_p": _BOTH,
    "anderson_accept": _BOTH,
    "kurtosis": _STEP,
    "gaussian_b": _STEP,
    "flat_alpha": _BOTH,
    "flat_alpha_control": _BOTH,
    "control_shapiro_p": _STEP,
    "control_anderson_accept": _STEP,
    "noise_scale": _STEP,
    **dict.fromkeys(NORM_FIELDS, _STEP),
}
# Only in a study of the curvature, at the step size and batch size of training.
CURVATURE = (
    "alpha_theory",
    "alpha_theory_error",
    "alpha_theory_above",
    "lr_infinite_variance",
    "lr_infinite_variance_error",
    "sharpness",
    "batch_sharpness",
)
_WORDS = "norm_verdict", "notes"
_BATCH_NORM = {
    "none": "no BatchNorm",
    "frozen": "BatchNorm frozen while probing",
    "training": "BatchNorm in training mode",
}
_KEY = """SW p, AD: the mean Shapiro-Wilk p-value, and the share of directions that
  Anderson-Darling accepts. The control line is true Gaussian data.
κ: one example's excess kurtosis. It predicts Gaussian noise from batch size
  "from b" up.
scale: the gradient noise scale. α: the tail index of the norms of the
  examples' noise, where that is a power law.
flat α: block sums of the flattened noise, and (of Gaussian noise with the same
  variances). Both fall below 2 when coordinates differ in scale."""


def empty(
    sizes: Sequence[int], stable: Mapping[float, Sequence[float]], curvature: bool = False
) -> xr.Dataset:
    """A result with no probes yet. `stable` has both tests' figures for each stable law's α."""
    columns = zip(TESTS, np.transpose(list(stable.values())), strict=True)
    return xr.Dataset(
        {name: (dims, np.empty((0, len(sizes))[: len(dims)])) for name, dims in FIELDS.items()}
        | {name: (_STEP, np.empty(0)) for name in CURVATURE if curvature}
        | {name: (_STEP, np.empty(0, str)) for name in _WORDS}
        | {f"stable_{name}": (("stable_alpha",), column) for name, column in columns},
        {"step": np.empty(0, int), "b": list(sizes), "stable_alpha": list(stable)},
    )


def extended(result: xr.Dataset, probe: Row) -> xr.Dataset:
    """`result` with one more probe, which has a `step`, `notes` and the fields."""
    probe = probe | {"notes": "\n".join(probe["notes"])}
    probe |= {name: math.nan for name in CURVATURE if probe.get(name) is None}
    grown = {
        name: (result[name].dims, np.concatenate([result[name].values, [probe[name]]]))
        for name in ("step", *FIELDS, *_predicted(result), *_WORDS)
    }
    return result.drop_dims("step").assign(grown)


def _upgrade(stored: xr.Dataset) -> xr.Dataset:
    """With blanks for the fields that have been added since it was saved."""
    if "notes" not in stored or not set(_BOTH) <= set(stored.dims):
        return stored
    later = {name: dims for name, dims in FIELDS.items() if name not in stored}
    sizes = {name: [stored.sizes[dim] for dim in dims] for name, dims in later.items()}
    if "norm_verdict" not in stored:
        stored = stored.assign(norm_verdict=(_STEP, np.full(stored.sizes["step"], "")))
    return stored.assign({name: (later[name], np.full(sizes[name], np.nan)) for name in later})


def _rows(result: xr.Dataset) -> list[Row]:
    columns = grid.as_columns(result, _BOTH, xr.ones_like(result["shapiro_p"]))
    rows = []
    for i, notes in enumerate(columns["notes"]):
        row = {name: columns[name].item(i) for name in (*_BOTH, *FIELDS, *_predicted(result))}
        if math.isfinite(row["gaussian_b"]):
            row["gaussian_b"] = int(row["gaussian_b"])
        row["norm_verdict"] = str(columns["norm_verdict"][i]) or None
        rows.append(row | _treatment(result) | {"notes": str(notes).splitlines()})
    return rows


def _predicted(result: xr.Dataset) -> list[str]:
    return [name for name in CURVATURE if name in result]


def _treatment(result: xr.Dataset) -> Row:
    return {name: result.attrs[name] for name in ("method", "batch_norm")}


def _options(result: xr.Dataset) -> Row:
    """A row's `b` is the one probed."""
    config = config_of(result)
    return {"train_b" if n == "b" else n: value for n, value in config.items() if n != "probe_b"}


def _document(result: xr.Dataset) -> Row:
    diverged_at, names = result.attrs.get("diverged_at"), ("alpha", *TESTS)
    stable = zip(*(np.atleast_1d(result[f"stable_{n}"]).tolist() for n in names), strict=True)
    return _treatment(result) | {
        "diverged_at": None if diverged_at is None else int(diverged_at),
        "config": config_of(result),
        "rows": _rows(result),
        "stable": [dict(zip(names, values, strict=True)) for values in stable],
    }


def _heading(result: xr.Dataset) -> list[str]:
    config = config_of(result)
    trained = "{model} on {dataset} ({examples:,} examples), trained at b = {b}, η = {lr:g}"
    extras = {"optimizer": " by {}", "momentum": ", momentum {:g}", "clip": ", clipped at {:g}"}
    trained = trained.format_map(config)
    trained += "".join(text.format(config[n]) for n, text in extras.items() if config.get(n))
    batch_norm = _BATCH_NORM[result.attrs["batch_norm"]]
    return [trained, f"{config['method']} method, {batch_norm}"]


def _summary(result: xr.Dataset) -> Summary:
    rows, parts = _rows(result), Summary([*_heading(result), ""])
    if rows:
        lines = [_line(row, first=row["b"] == rows[0]["b"]) for row in rows]
        control = (float(result[f"control_{name}"].mean()) for name in TESTS)
        lines.append(["control", *[""] * 7, *map(number, control), ""])
        columns = "step", "loss", "acc.", "κ", "from b", "scale", "α", "b", "SW p", "AD", "flat α"
        parts += [Table(columns, lines), "", _KEY]
        if _predicted(result):
            parts += ["", _curvature_table(rows, config_of(result)["lr"]), ""]
    for note in dict.fromkeys(note for row in rows for note in row["notes"]):
        steps = list(dict.fromkeys(str(row["step"]) for row in rows if note in row["notes"]))
        where = f"Step {', '.join(steps)}" if len(steps) < result.step.size else "Every step"
        parts.append(f"{where}: {note}")
    last, planned = rows[-1]["step"] if rows else 0, config_of(result)["steps"]
    if "diverged_at" in result.attrs:
        parts.append(f"Training diverged at step {result.attrs['diverged_at']}.")
    elif "unfinished" in result.attrs:
        parts.append(f"Unfinished: step {last} of {planned}. The same command carries on.")
    elif last < planned:  # a selection, or an unfinished run of format 1
        parts.append(f"These probes end at step {last} of {planned}.")
    return parts


def _curvature_table(rows: list[Row], lr: float) -> Table:
    lines = [
        [
            str(row["step"]),
            f"> {above:g}"
            if (above := row["alpha_theory_above"]) > 0
            else number(row["alpha_theory"]),
            number(row["lr_infinite_variance"], ".3g"),
            number(lr / row["lr_infinite_variance"]),
            *(number(row[name], ".3g") for name in ("sharpness", "batch_sharpness")),
        ]
        for row in rows
        if row["b"] == rows[0]["b"]
    ]
    columns = "step", "predicted α", "η of α = 2", "η ÷ that", "sharpness", "batch sharpness"
    return Table(columns, lines)


def _line(row: Row, first: bool) -> list[str]:
    """What a probe's batch sizes share is on the first of its lines."""
    shared = [
        str(row["step"]),
        number(row["loss"], ".3f" if row["loss"] < 100 else ".0f"),
        number(row["accuracy"]),
        number(row["kurtosis"], "z.1f"),
        number(row["gaussian_b"], "d"),
        rounded(row["noise_scale"]),
        number(row["norm_alpha"], ".1f"),
    ]
    return [
        *(shared if first else [""] * len(shared)),
        str(row["b"]),
        *(number(row[name]) for name in TESTS),
        f"{number(row['flat_alpha'])} ({number(row['flat_alpha_control'])})",
    ]


def _drawing(result: xr.Dataset) -> Drawing:
    title = _heading(result)
    if "diverged_at" in result.attrs:
        title.append(f"diverged at step {result.attrs['diverged_at']}")
    panels: dict[str, Any] = {name: partial(_draw_test, name) for name in TESTS}
    panels |= {"loss": _draw_training, "gaussian_b": _draw_kurtosis, "flat_alpha": _draw_flattened}
    panels |= {"noise_scale": _draw_scale, "norm_tail": _draw_norm_tail}
    if _predicted(result):
        panels |= {"lr_infinite_variance": _draw_step_sizes, "sharpness": _draw_sharpness}
    panels = {name: partial(_along_training, draw, result) for name, draw in panels.items()}
    return Drawing("; ".join(title), panels | {"stable": partial(_draw_stable, result)})


def _along_training(draw: Any, result: xr.Dataset, ax: "Axes") -> None:
    """`draw` is given the result at each batch size, with its colour."""
    from matplotlib.ticker import MaxNLocator

    sizes = [result.isel(b=i, missing_dims="ignore") for i in range(result.b.size)]
    ax.update_datalim([(step, 1) for step in np.atleast_1d(result.step)], updatey=False)
    draw(ax, result, list(zip(sizes, palette(len(sizes)), strict=True)))
    ax.set_xlabel("training step")
    ax.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))


def _draw_test(name: str, ax: "Axes", result: xr.Dataset, sizes: list) -> None:
    for one, colour in sizes:
        ax.plot(one.step, one[name], color=colour, label=f"b = {int(one.b)}", **LINE)
    ax.plot(result.step, result[f"control_{name}"], color=GREY, label="true Gaussian", **CONTROL)
    ax.set(title=TESTS[name][0], ylabel=TESTS[name][1], ylim=(-0.03, 1.03))
    ax.legend(ncols=2)


def _draw_training(ax: "Axes", result: xr.Dataset, _: list) -> None:
    ax.plot(result.step, result.loss, color=ink(), label="loss", **LINE)
    ax.plot(result.step, result.accuracy, color=GREY, linestyle=":", label="accuracy", **LINE)
    ax.set(title="Training", ylabel="cross-entropy; share correct", ylim=(0, None))
    ax.legend()


def _draw_kurtosis(ax: "Axes", result: xr.Dataset, sizes: list) -> None:
    ax.set(title="Gaussian above this, by the kurtosis", ylabel="batch size", yscale="log")
    ax.plot(result.step, result.gaussian_b, color=ink(), **LINE)
    for one, colour in sizes:
        ax.axhline(int(one.b), color=colour, linewidth=1)
    if result.gaussian_b.isnull().all():
        ax.text(0.5, 0.5, "no per-example kurtosis", ha="center", transform=ax.transAxes)


def _draw_scale(ax: "Axes", result: xr.Dataset, _: list) -> None:
    draw_noise_scale(np.atleast_1d(result.step), np.atleast_1d(result.noise_scale), ax)


def _draw_norm_tail(ax: "Axes", result: xr.Dataset, _: list) -> None:
    draw_norm_index(np.atleast_1d(result.step), result, ax)


def _draw_step_sizes(ax: "Axes", result: xr.Dataset, _: list) -> None:
    config = config_of(result)
    full_batch = 2 * (1 + config["momentum"]) / result.sharpness
    ax.plot(result.step, full_batch, color=GREY, label="full-batch descent diverges", **CONTROL)
    ax.plot(result.step, result.lr_infinite_variance, color=ink(), label="α = 2", **LINE)
    ax.axhline(config["lr"], color="C1", linewidth=1, label="this run")
    ax.set(title="Predicted from the curvature", ylabel="step size η", yscale="log")
    ax.legend()


def _draw_sharpness(ax: "Axes", result: xr.Dataset, _: list) -> None:
    ax.plot(result.step, result.sharpness, color=ink(), label="sharpness", **LINE)
    ax.plot(result.step, result.batch_sharpness, color=GREY, label="batch sharpness", **LINE)
    ax.set(title="Curvature")
    ax.legend()


def _draw_flattened(ax: "Axes", _: xr.Dataset, sizes: list) -> None:
    for one, colour in sizes:
        ax.plot(one.step, one.flat_alpha, color=colour, **LINE)
        ax.plot(one.step, one.flat_alpha_control, color=colour, **CONTROL)
    ax.axhline(2, color=GREY, linewidth=1)
    ax.plot([], [], color=GREY, label="Gaussian of the same variances", **CONTROL)
    ax.set(title="Block sums of the flattened noise", ylabel="α")
    ax.legend()


def _draw_stable(result: xr.Dataset, ax: "Axes") -> None:
    alpha = result.stable_alpha
    ax.plot(alpha, result.stable_shapiro_p, color=ink(), label="Shapiro-Wilk mean p", **LINE)
    accepted, label = result.stable_anderson_accept, "Anderson-Darling accepted"
    ax.plot(alpha, accepted, color=GREY, linestyle=":", label=label, **LINE)
    ax.set(title="Sanity check on stable samples", xlabel="α of the stable law", ylim=(-0.03, 1.03))
    ax.legend()


KIND = Kind(
    fields=(*_BOTH, *_WORDS, "stable_alpha", "stable_shapiro_p", *FIELDS),
    rows=_rows,
    document=_document,
    summary=_summary,
    drawing=_drawing,
    options=_options,
    dimensions=(*_BOTH, "stable_alpha"),
    upgrade=_upgrade,
)
