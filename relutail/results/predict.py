"""The result of `predict`: α against the step size, and two phase diagrams."""

import math
from functools import partial
from typing import TYPE_CHECKING

import xarray as xr

from relutail.checks import InputError
from relutail.gate.options import Recursion
from relutail.gate.sweeps import AXES
from relutail.options import older_values
from relutail.results import grid
from relutail.results.format import config_of
from relutail.results.kind import Drawing, Footnotes, Kind, Row, Summary, Table, number
from relutail.results.style import GREY, ink, log_axis, palette

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NAMES = {"b": "batch size b", "d": "dimension d"}
_STEP_SIZES = "lr_infinite_variance", "lr_diverges"


def _options(result: xr.Dataset) -> Row:
    shared = grid.shared_options(result, AXES)
    return older_values(Recursion) | shared if shared else {}


def _rows(result: xr.Dataset) -> list[Row]:
    grid.check_axes(result, AXES)
    names = [str(name) for name in result.data_vars if not str(name).startswith("phase_")]
    columns, shared = (
        grid.as_columns(result[names], AXES, result["notes"].notnull()),
        _options(result),
    )
    found = []
    for i in range(len(columns["notes"])):
        row = shared | {name: column.item(i) for name, column in columns.items()}
        row = {name: row.get(name) for name in ("task", "algorithm", "d", "b", "lr", *names)}
        found.append(row | {"method": row["method"] or None, "notes": row["notes"].splitlines()})
    return found


def _summary(result: xr.Dataset) -> Summary:
    rows, notes, parts = _rows(result), Footnotes(), Summary()
    columns = ["d", "b", "lr", "alpha", "Lyapunov", "alpha = 2\nat lr", "diverges\nat lr", "notes"]
    for algorithm in dict.fromkeys(row["algorithm"] for row in rows):
        lines = [
            [
                *(f"{row[name]:.10g}" for name in ("d", "b", "lr")),
                _alpha(row),
                number(row["lyapunov"], ".3g"),
                *(_step_size(row, name) for name in _STEP_SIZES),
                notes.marks(row["notes"]),
            ]
            for row in rows
            if row["algorithm"] == algorithm
        ]
        parts += [f"Task {rows[0]['task'] or 'unknown'}, {algorithm}", Table(columns, lines), ""]
    return [*parts, *notes.lines()]


def _alpha(row: Row) -> str:
    if math.isfinite(row["alpha_above"]):
        return f"above {row['alpha_above']:g}"
    if math.isfinite(row["alpha_error"]):
        return f"{row['alpha']:.3f} ± {row['alpha_error']:.3f}"
    if abs(row["lyapunov"]) <= 2 * row["lyapunov_error"]:
        return "may diverge"
    return "diverges" if row["lyapunov"] >= 0 else number(row["alpha"], ".4f")


def _step_size(row: Row, name: str) -> str:
    """To the digits that its standard error leaves."""
    relative = row[f"{name}_error"] / row[name]
    digits = min(6, 1 + int(-math.log10(relative))) if 0 < relative < 1 else 6
    return number(row[name], f".{digits}g")


def _drawing(result: xr.Dataset) -> Drawing:
    config, rows = config_of(result), _rows(result)
    first = {name: config[name][0] for name in _NAMES}  # where the curves were computed
    if not _options(result) or not any(first.items() <= row.items() for row in rows):
        raise InputError(
            f"This prediction's curves are for d = {first['d']} and b = {first['b']} alone. To "
            "draw other cells, call predict for them."
        )

    def at(*names: str) -> list[Row]:
        return [row for row in rows if all(row[name] == first[name] for name in names)]

    decay = f", weight decay {config['weight_decay']:g}" if config.get("weight_decay") else ""
    clipped = ", unclipped: clipping leaves no power tail" if config.get("clip") else ""
    return Drawing(
        f"Task {config['task']}{decay}. Lines are for plain SGD with normal inputs{clipped}",
        {
            "alpha": partial(_draw_index, result, at("d", "b")),
            "phases_b": partial(_draw_phases, result, at("d"), "b", "d"),
            "phases_d": partial(_draw_phases, result, at("b"), "d", "b"),
        },
    )


def _draw_index(result: xr.Dataset, rows: list[Row], ax: "Axes") -> None:
    ax.plot(result["phase_lr"], result["phase_alpha"], label="plain SGD")
    ax.plot(*_points(rows, "lr", "alpha"), "*", color=ink(), markersize=9, label="asked for")
    ax.axhline(2, color=GREY, linestyle=":")
    ax.set(xlabel="step size η", ylabel="tail index α", ylim=(0, None))
    ax.set_title(f"d = {rows[0]['d']:,}, b = {rows[0]['b']:,}")
    ax.legend()


def _draw_phases(result: xr.Dataset, rows: list[Row], name: str, fixed: str, ax: "Axes") -> None:
    sizes, (light, lost, *_, heavy) = result[f"phase_{name}"], palette(6)
    two, zero = (result[f"phase_{name}_{line}"] for line in ("infinite_variance", "diverges"))
    ax.plot(two, sizes, color=light, label="α = 2")
    ax.plot(zero, sizes, color=lost, linestyle="--", label="divergence")
    ax.plot(*_points(rows, "lr", name), "*", color=ink(), markersize=9)
    if particles := [row for row in rows if row["method"] == "particles"]:
        for step_size, colour in zip(_STEP_SIZES, (light, lost), strict=True):
            ax.plot(*_points(particles, step_size, name), "o", color=colour, markersize=4)
        ax.plot([], [], "o", color=GREY, markersize=4, label="the same, for the run asked for")
    log_axis(ax, "x")
    log_axis(ax, "y")
    left, right = ax.get_xlim()
    for start, end, colour, opacity, label in (
        (left, two, light, 0.1, "finite variance"),
        (two, zero, heavy, 0.45, "infinite variance"),
        (zero, right, lost, 0.12, "diverges"),
    ):
        ax.fill_betweenx(sizes, start, end, color=colour, alpha=opacity, linewidth=0, label=label)
    ax.set(xlabel="step size η", ylabel=_NAMES[name], xlim=(left, right))
    ax.set_title(f"Phases at {fixed} = {rows[0][fixed]:,}")
    ax.legend(framealpha=0, loc="upper left" if name == "b" else "upper right")


def _points(rows: list[Row], x: str, y: str) -> tuple[list[float], list[float]]:
    return [row[x] for row in rows], [row[y] for row in rows]


KIND = Kind(
    fields=("method", "notes", "alpha_above", "lyapunov", *_STEP_SIZES, "phase_alpha", "alpha"),
    rows=_rows,
    document=lambda result: {"rows": _rows(result)},
    summary=_summary,
    drawing=_drawing,
    options=_options,
    dimensions=(*AXES, "phase_lr", "phase_b", "phase_d"),
)
