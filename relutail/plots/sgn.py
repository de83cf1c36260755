"""The figure of a gradient-noise study."""

import itertools
from typing import Any

import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from relutail.plots.style import COLOURS, GREY, new_figure
from relutail.tables.sgn import heading

_LINE: dict[str, Any] = {"marker": "o", "markersize": 3}
_CONTROL: dict[str, Any] = {"linestyle": "--", "linewidth": 1, "marker": "_"}
_LEGEND: dict[str, Any] = {"fontsize": 8, "framealpha": 0.7, "edgecolor": "none"}


def draw(result: xr.Dataset) -> Figure:
    figure, axes = new_figure(2, 3, panel=(4.0, 3.1))
    shapiro, anderson, training, kurtosis, flattened, stable = axes
    title = "; ".join(heading(result))
    if "diverged_at" in result.attrs:
        title += f"; diverged at step {result.attrs['diverged_at']}"
    figure.suptitle(title, fontsize=11, parse_math=False)

    draw_test(shapiro, result, "shapiro_p")
    shapiro.set(title="Shapiro-Wilk", ylabel="mean p-value")
    shapiro.legend(ncols=2, **_LEGEND)
    draw_test(anderson, result, "anderson_accept")
    anderson.set(title="Anderson-Darling", ylabel="share of directions accepted")
    _draw_training(training, result)
    _draw_kurtosis(kurtosis, result)
    _draw_flattened(flattened, result)
    _draw_stable(stable, result)
    for ax in axes[:-1]:
        ax.set(xlabel="training step", xlim=shapiro.get_xlim())
        ax.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    return figure


def draw_test(ax: Axes, result: xr.Dataset, name: str) -> None:
    """One test against the step, for each batch size and the control."""
    for b, colour in _colours(result):
        ax.plot(result.step, result[name].sel(b=b), color=colour, label=f"b = {b}", **_LINE)
    ax.plot(result.step, result[f"control_{name}"], color=GREY, label="true Gaussian", **_CONTROL)
    ax.set_ylim(-0.03, 1.03)


def _draw_training(ax: Axes, result: xr.Dataset) -> None:
    ax.plot(result.step, result.loss, color="black", label="loss", **_LINE)
    ax.plot(result.step, result.accuracy, color=GREY, linestyle=":", label="accuracy", **_LINE)
    ax.set(title="Training", ylabel="cross-entropy; share correct")
    ax.set_ylim(bottom=0)
    ax.legend(**_LEGEND)


def _draw_kurtosis(ax: Axes, result: xr.Dataset) -> None:
    ax.set(title="Gaussian above this, by the kurtosis", ylabel="batch size", yscale="log")
    ax.plot(result.step, result.gaussian_b, color="black", **_LINE)
    for b, colour in _colours(result):
        ax.axhline(b, color=colour, linewidth=1)
    if result.gaussian_b.isnull().all():
        ax.text(0.5, 0.5, "no per-example kurtosis", ha="center", transform=ax.transAxes)


def _draw_flattened(ax: Axes, result: xr.Dataset) -> None:
    for b, colour in _colours(result):
        ax.plot(result.step, result.flat_alpha.sel(b=b), color=colour, **_LINE)
        ax.plot(result.step, result.flat_alpha_control.sel(b=b), color=colour, **_CONTROL)
    ax.axhline(2, color=GREY, linewidth=1)
    ax.plot([], [], color=GREY, label="Gaussian of the same variances", **_CONTROL)
    ax.set(title="Block sums of the flattened noise", ylabel="α")
    ax.legend(**_LEGEND)


def _draw_stable(ax: Axes, result: xr.Dataset) -> None:
    alpha = result.stable_alpha
    ax.plot(alpha, result.stable_shapiro_p, color="black", label="Shapiro-Wilk mean p", **_LINE)
    accepted, label = result.stable_anderson_accept, "Anderson-Darling accepted"
    ax.plot(alpha, accepted, color=GREY, linestyle=":", label=label, **_LINE)
    ax.set(title="Sanity check on stable samples", xlabel="α of the stable law", ylim=(-0.03, 1.03))
    ax.legend(**_LEGEND)


def _colours(result: xr.Dataset) -> list[tuple[int, str]]:
    return list(zip(result.b.values.tolist(), itertools.cycle(COLOURS)))
