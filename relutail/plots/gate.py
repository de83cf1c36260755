"""The figure of a cell or a sweep."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from relutail.files.results import config_of
from relutail.plots.style import COLOURS, GREY, log_axis, new_figure
from relutail.tables.gate import records_of, rows

Row = dict[str, Any]
_SYMBOLS = {"d": "$d$", "b": "$b$", "lr": r"$\eta$"}
_NAMES = {"d": "dimension", "b": "batch size", "lr": "step size"}
_CURVES = {
    "log10_error": r"$\log_{10}$ median $\|w - w^*\|$",
    "regression_risk": "regression risk",
    "classification_error": "classification error",
}
_MOST_LEGEND_ENTRIES = 10


def draw(result: xr.Dataset) -> Figure:
    config, table = config_of(result), rows(result)
    for row, record in zip(table, records_of(result).values(), strict=True):
        row["curve"] = record.curve
    counts = {name: len({row[name] for row in table}) for name in _SYMBOLS}
    swept = max(counts, key=counts.__getitem__)
    series: dict[str, list[Row]] = {}
    for row in table:
        varied = [_setting(name, row) for name in counts if counts[name] > 1 and name != swept]
        series.setdefault(", ".join([row["algorithm"], *varied]), []).append(row)

    curves = [name for name in _CURVES if name in table[0]["curve"]]
    noisy = config["noise"] > 0
    panels = (1 if len(table) == 1 else 2 + noisy) + len(curves)
    figure, axes = new_figure(*((2, 2) if panels == 4 else (1, panels)))
    if len(table) == 1:
        _one_cell(axes[0], table[0])
    else:
        _against(axes[0], series, swept, "alpha", "The paper's estimate, with its 95% band")
        _against(axes[1], series, swept, "alpha_centred", "The same, with the shared mean removed")
        if noisy:
            _against_theory(axes[2], series)
    for ax, name in zip(axes[-len(curves) :], curves, strict=True):
        _convergence(ax, table, swept, name)
    for ax in axes[-len(curves) : -1]:
        if legend := ax.get_legend():
            legend.remove()
    fixed = [_setting(name, table[0]) for name in counts if counts[name] == 1]
    size = f"{config['replicas']:,} replicas × {config['steps']:,} steps"
    figure.suptitle(", ".join([f"Task {config['task']}", *fixed, size]))
    return figure


def _setting(name: str, row: Row) -> str:
    return f"{_SYMBOLS[name]} = {row[name]:g}"


def _column(table: list[Row], name: str) -> np.ndarray:
    return np.array([row[name] for row in table], float)


def _style(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "marker": "os^Dv"[index % 5], "markersize": 4}


def _legend(ax: Axes, handles: list[Any] | None = None, **options: Any) -> None:
    handles = ax.get_legend_handles_labels()[0] if handles is None else handles
    if 0 < len(handles) <= _MOST_LEGEND_ENTRIES + 2:
        ax.legend(handles=handles, frameon=False, fontsize=8, **options)


def _against(ax: Axes, series: dict[str, list[Row]], swept: str, name: str, title: str) -> None:
    for index, (label, table) in enumerate(series.items()):
        x, style = _column(table, swept), _style(index)
        ax.plot(x, _column(table, name), label=label, **style)
        if name == "alpha":
            low, high = _column(table, "alpha_low"), _column(table, "alpha_high")
            ax.fill_between(x, low, high, color=style["color"], alpha=0.25, linewidth=0)
        lost = np.isnan(_column(table, "alpha")) & (_column(table, "diverged") > 0)
        if lost.any():
            along_top = {"transform": ax.get_xaxis_transform(), "color": style["color"]}
            ax.plot(x[lost], np.full(lost.sum(), 0.97), "x", label="diverged", **along_top)
    if name == "alpha_centred":
        ax.axhline(2, color=GREY, linestyle=":", label="Gaussian")
        ax.set_ylim(min(0.95, ax.get_ylim()[0]), max(2.1, ax.get_ylim()[1]))
    ax.ticklabel_format(axis="y", useOffset=False)
    log_axis(ax, "x")
    ax.set(xlabel=f"{_NAMES[swept]} {_SYMBOLS[swept]}", ylabel=r"block-sum $\alpha$")
    ax.set_title(title, fontsize=10)
    _legend(ax)


def _against_theory(ax: Axes, series: dict[str, list[Row]]) -> None:
    measured = False
    for index, (label, table) in enumerate(series.items()):
        x, y = _column(table, "alpha_theory"), _column(table, "alpha_tail")
        bars = [y - _column(table, "alpha_tail_low"), _column(table, "alpha_tail_high") - y]
        ax.errorbar(x, y, bars, linestyle="", capsize=2, label=label, **_style(index))
        measured |= bool(np.isfinite(x + y).any())
    if measured:
        top = max(ax.get_xlim()[1], ax.get_ylim()[1])
        ax.plot([0, top], [0, top], color=GREY, linestyle=":")
        _legend(ax)
    else:
        ax.text(0.5, 0.5, "No cell has both", ha="center", color=GREY, transform=ax.transAxes)
    ax.set(xlabel=r"predicted $\alpha$", ylabel=r"measured $\alpha$")
    ax.set_title("The true tail index", fontsize=10)


def _one_cell(ax: Axes, row: Row) -> None:
    names = {
        "alpha": "block-sum",
        "alpha_centred": "centred",
        "alpha_tail": "tail",
        "alpha_theory": "theory",
    }
    shown = {name: label for name, label in names.items() if np.isfinite(row[name])}
    for index, name in enumerate(shown):
        ends = np.array([[row.get(f"{name}_{end}", row[name])] for end in ("low", "high")])
        bars = abs(ends - row[name])
        ax.errorbar(index, row[name], bars, capsize=4 if bars.any() else 0, **_style(index))
        ax.annotate(f"{row[name]:.3f}", (index, row[name]), (8, 3), textcoords="offset points")
    ax.axhline(2, color=GREY, linestyle=":")
    ax.set_xticks(range(len(shown)), list(shown.values()))
    ax.set(xlim=(-0.5, max(len(shown), 1) - 0.3), ylim=(0, ax.get_ylim()[1] * 1.1))
    ax.set_ylabel(r"$\alpha$, with its 95% interval")
    ax.set_title(f"{row['algorithm']}: {row['verdict'] if shown else 'diverged'}", fontsize=10)


def _convergence(ax: Axes, table: list[Row], swept: str, name: str) -> None:
    values = sorted({row[swept] for row in table})
    shades = np.linspace(0.05, 0.85, len(values)) if len(values) > 1 else [0.3]
    colours = dict(zip(values, colormaps["viridis"](shades), strict=True))
    dashes: dict[str, Any] = {"sgd": "-", "linear-update": "--"}
    # A diverged cell would flatten every other curve.
    for row in [row for row in table if np.isfinite(row["alpha"])] or table:
        curve, colour = row["curve"], colours[row[swept]]
        dash = dashes.get(row["algorithm"], ":")
        ax.plot(curve["step"], curve[name], dash, color=colour, linewidth=1)
        if len(table) == 1 and f"{name}_low" in curve:
            band = curve[f"{name}_low"], curve[f"{name}_high"]
            ax.fill_between(curve["step"], *band, color=colour, alpha=0.2, label="10% to 90%")
    if name == "regression_risk":
        log_axis(ax, "y")
    ax.set(xlabel="step", ylabel=_CURVES[name])
    ax.set_title("Convergence", fontsize=10)
    if len(table) == 1:
        return _legend(ax)
    shown = values[:: -(-len(values) // _MOST_LEGEND_ENTRIES)]
    handles = [Line2D([], [], color=colours[v], label=_setting(swept, {swept: v})) for v in shown]
    for algorithm in dict.fromkeys(row["algorithm"] for row in table):
        dash = dashes.get(algorithm, ":")
        handles.append(Line2D([], [], color=GREY, linestyle=dash, label=algorithm))
    return _legend(ax, handles, loc="center left", bbox_to_anchor=(1, 0.5), handlelength=1.6)
