"""The figure of a prediction: α against the step size, and two phase diagrams."""

from typing import Any

import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from relutail.files.results import config_of
from relutail.plots.style import BLUE, GREY, ORANGE, YELLOW, log_axis, new_figure
from relutail.tables.predict import rows

_NAMES = {"b": "batch size $b$", "d": "dimension $d$"}


def draw(result: xr.Dataset) -> Figure:
    config, table = config_of(result), rows(result)
    first = {name: config[name][0] for name in _NAMES}
    figure, (index, *diagrams) = new_figure(1, 3)

    here = [row for row in table if (row["d"], row["b"]) == (first["d"], first["b"])]
    index.plot(result["phase_lr"], result["phase_alpha"], color=BLUE, label="plain SGD")
    index.plot(*_points(here, "lr", "alpha"), "k*", markersize=9, label="asked for")
    index.axhline(2, color=GREY, linestyle=":")
    index.set(xlabel=r"step size $\eta$", ylabel=r"tail index $\alpha$", ylim=(0, None))
    index.set_title(f"$d$ = {first['d']:,}, $b$ = {first['b']:,}", fontsize=10)
    index.legend(frameon=False, fontsize=8)

    for ax, (name, other) in zip(diagrams, (("b", "d"), ("d", "b")), strict=True):
        _phases(ax, result, name, [row for row in table if row[other] == first[other]])
        ax.set_title(f"Phases at ${other}$ = {first[other]:,}", fontsize=10)
    figure.suptitle(f"Task {config['task']}. Lines are for plain SGD with normal inputs")
    return figure


def _phases(ax: Axes, result: xr.Dataset, name: str, table: list[dict[str, Any]]) -> None:
    sizes = result[f"phase_{name}"]
    heavy, diverges = (result[f"phase_{name}_{line}"] for line in ("infinite_variance", "diverges"))
    ax.plot(heavy, sizes, color=BLUE, label=r"$\alpha$ = 2")
    ax.plot(diverges, sizes, color=ORANGE, linestyle="--", label="divergence")
    ax.plot(*_points(table, "lr", name), "k*", markersize=9)
    if particles := [row for row in table if row["method"] == "particles"]:
        ax.plot(*_points(particles, "lr_infinite_variance", name), "o", color=BLUE, markersize=4)
        ax.plot(*_points(particles, "lr_diverges", name), "o", color=ORANGE, markersize=4)
        ax.plot([], [], "o", color=GREY, markersize=4, label="the same, for the run asked for")
    log_axis(ax, "x")
    log_axis(ax, "y")
    left, right = ax.get_xlim()
    regions = (
        (left, heavy, BLUE, 0.1, "finite variance"),
        (heavy, diverges, YELLOW, 0.45, "infinite variance"),
        (diverges, right, ORANGE, 0.12, "diverges"),
    )
    for start, end, colour, opacity, label in regions:
        ax.fill_betweenx(sizes, start, end, color=colour, alpha=opacity, linewidth=0, label=label)
    ax.set(xlabel=r"step size $\eta$", ylabel=_NAMES[name], xlim=(left, right))
    ax.legend(frameon=False, fontsize=8, loc="upper left" if name == "b" else "upper right")


def _points(table: list[dict[str, Any]], x: str, y: str) -> tuple[list[float], list[float]]:
    return [row[x] for row in table], [row[y] for row in table]
