"""The result of `model.predict`: a model's phase diagram, and α against the step size."""

import math
from collections.abc import Sequence
from dataclasses import fields
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from relutail.curvature.edge import Edge
from relutail.notes import warnings_among
from relutail.results import grid
from relutail.results.format import stamp
from relutail.results.kind import Drawing, Footnotes, Kind, Row, Summary, Table, number
from relutail.results.style import GREY, ink, log_axis, palette, shades

if TYPE_CHECKING:
    from matplotlib.axes import Axes

AXES = "b", "lr"
_FIELDS = [one.name for one in fields(Edge) if one.name not in AXES]
_HEADINGS = {
    "lyapunov": "Lyapunov",
    "lr_infinite_variance": "alpha = 2\nat lr",
    "lr_diverges": "diverges\nat lr",
    "batch_sharpness": "batch\nsharpness",
}
_MOST_LABELS = 12  # in a row or a column of the diagram


def label(edges: Sequence[Edge], config: dict[str, Any], device: str) -> xr.Dataset:
    """`edges` run through the step sizes of each batch size in turn."""
    result = xr.Dataset(coords={name: config[name] for name in AXES})
    for name in _FIELDS:
        values = [getattr(edge, name) for edge in edges]
        if name == "notes":
            array = np.array(["\n".join(notes) for notes in values], object)
        else:
            array = np.array(values, int if name == "directions" else float)
        result[name] = AXES, array.reshape([len(config[axis]) for axis in AXES])
    return stamp(result, "model-predict", config, device)


def _options(result: xr.Dataset) -> Row:
    return grid.shared_options(result, AXES)


def _rows(result: xr.Dataset) -> list[Row]:
    grid.check_axes(result, AXES)
    columns, shared = (
        grid.as_columns(result[_FIELDS], AXES, result["notes"].notnull()),
        _options(result),
    )
    found = []
    for i in range(len(columns["notes"])):
        row = shared | {name: column.item(i) for name, column in columns.items()}
        found.append({name: row[name] for name in (*AXES, *_FIELDS)})
    return [row | {"notes": row["notes"].splitlines()} for row in found]


def _summary(result: xr.Dataset) -> Summary:
    rows, notes = _rows(result), Footnotes()
    lines = [
        [
            *(f"{row[name]:.6g}" for name in AXES),
            _alpha(row),
            *(_with_error(row, name) for name in _HEADINGS),
            notes.marks(row["notes"]),
        ]
        for row in rows
    ]
    table = Table([*AXES, "alpha", *_HEADINGS.values(), "notes"], lines)
    return [_title(result, rows), table, "", *notes.lines()]


def _title(result: xr.Dataset, rows: list[Row]) -> str:
    options = _options(result)
    given = [
        f"{n.replace('_', ' ')} {options[n]:g}"
        for n in ("momentum", "weight_decay")
        if options.get(n)
    ]
    if len({row["sharpness"] for row in rows}) == 1:
        given.append(f"sharpness {rows[0]['sharpness']:.4g}")
    return ", ".join(["Linearised SGD", *given])


def _alpha(row: Row) -> str:
    if math.isfinite(row["alpha_above"]):
        return f"above {row['alpha_above']:g}"
    if math.isfinite(row["alpha"]):
        return _with_error(row, "alpha")
    if math.isnan(row["lyapunov"]):
        return "-"
    return "diverges" if row["lyapunov"] > 2 * row["lyapunov_error"] else "may diverge"


def _with_error(row: Row, name: str) -> str:
    value, error = number(row[name], ".3g"), row[f"{name}_error"]
    return f"{value} ± {error:.1g}" if error > 1e-3 * abs(row[name]) else value


def _drawing(result: xr.Dataset) -> Drawing:
    rows = sorted(_rows(result), key=lambda row: (row["b"], row["lr"]))
    momentum = _options(result).get("momentum")
    warned = any(warnings_among(row["notes"]) for row in rows)
    return Drawing(
        _title(result, rows) + ". See the warnings in its notes" * warned,
        {"phases": partial(_draw_phases, rows, momentum), "alpha": partial(_draw_index, rows)},
    )


def _draw_phases(rows: list[Row], momentum: float | None, ax: "Axes") -> None:
    each, (light, lost, *_, heavy) = list({row["b"]: row for row in rows}.values()), palette(6)
    bottom, top = each[0]["b"] / 1.4, each[-1]["b"] * 1.4
    sizes = [row["b"] for row in each]
    if len(each) == 1:  # a band, since one batch size makes no line
        each, sizes = each * 2, [sizes[0] / 1.1, sizes[0] * 1.1]
    two, zero = ([row[name] for row in each] for name in ("lr_infinite_variance", "lr_diverges"))
    ax.plot(two, sizes, color=light, label="α = 2")
    ax.plot(zero, sizes, color=lost, linestyle="--", label="diverges")
    if momentum is not None:
        limit = 2 * (1 + momentum) / each[0]["sharpness"]
        ax.plot([limit] * 2, [sizes[0], sizes[-1]], color=GREY, linestyle=":", label="full batch")
    ax.plot([row["lr"] for row in rows], [row["b"] for row in rows], ".", color=ink(), markersize=3)
    lrs = [row["lr"] for row in rows]
    left, right = ax.dataLim.x0 / 1.4, ax.dataLim.x1 * 1.4
    ax.set(xlim=(left, right), ylim=(bottom, top))
    log_axis(ax, "x")
    log_axis(ax, "y")
    for start, end, colour, opacity in (
        (left, two, light, 0.1),
        (two, zero, heavy, 0.45),
        (zero, right, lost, 0.12),
    ):
        ax.fill_betweenx(sizes, start, end, color=colour, alpha=opacity, linewidth=0)
    for row in rows if max(len(set(lrs)), len(each)) <= _MOST_LABELS else ():
        above = math.isfinite(row["alpha_above"])
        if above or math.isfinite(row["alpha"]):
            text = f">{row['alpha_above']:g}" if above else f"{row['alpha']:.1f}"
            place = row["lr"], row["b"]
            ax.annotate(text, place, (0, 3), textcoords="offset points", ha="center", fontsize=7)
    ax.set(xlabel="step size η", ylabel="batch size b")
    ax.set_title("Phases, with α at each point")
    ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.18), ncols=3)


def _draw_index(rows: list[Row], ax: "Axes") -> None:
    sizes = sorted({row["b"] for row in rows})
    for b, colour in zip(sizes, shades(len(sizes)), strict=True):
        own = [row for row in rows if row["b"] == b]
        found = [(r["lr"], r["alpha"], r["alpha_error"]) for r in own if math.isfinite(r["alpha"])]
        ends = [(own[0]["lr_infinite_variance"], 2.0, 0.0), (own[0]["lr_diverges"], 0.0, 0.0)]
        line = np.array(sorted(point for point in found + ends if math.isfinite(point[0])))
        ax.plot(*line.reshape(-1, 3).T[:2], color=colour, label=f"b = {b:,}")
        if found:
            x, y, errors = np.array(found).T
            ax.errorbar(x, y, errors, fmt="o", color=colour, markersize=3)
        bounds = [r["alpha_above"] for r in own]
        ax.plot([r["lr"] for r in own], bounds, "^", color=colour, markersize=4, fillstyle="none")
    if any(math.isfinite(row["alpha_above"]) for row in rows):
        ax.plot([], [], "^", color=GREY, markersize=4, fillstyle="none", label="α is above")
    ax.axhline(2, color=GREY, linestyle=":")
    log_axis(ax, "x")
    ax.set(xlabel="step size η", ylabel="tail index α", ylim=(0, None))
    ax.set_title("The tail index")
    ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.18), ncols=3)


KIND = Kind(
    fields=_FIELDS,
    rows=_rows,
    document=lambda result: {"rows": _rows(result)},
    summary=_summary,
    drawing=_drawing,
    options=_options,
    dimensions=AXES,
)
