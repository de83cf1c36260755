"""The figure of an estimate: the survival function with its fit, and the Hill plot."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator, ScalarFormatter

from relutail.plots.style import BLUE, GREY, ORANGE, new_figure
from relutail.tables.estimate import document
from relutail.tails.wording import headline

_SURVIVAL = {"both": "P(|X| ≥ x)", "right": "P(X ≥ x)", "left": "P(X ≤ −x)"}


def draw(result: xr.Dataset) -> Figure:
    found = document(result)
    figure, (survival, hill) = new_figure(1, 2, panel=(4.8, 3.8))
    figure.suptitle(headline(found), fontsize=11)
    _draw_survival(survival, result, found)
    _draw_hill(hill, result, found)
    return figure


def _draw_survival(ax: Axes, result: xr.Dataset, found: dict[str, Any]) -> None:
    ax.set(xlabel="x", ylabel=_SURVIVAL[found["tail"]], title="Survival function")
    x, fit_x = result["survival_x"].values, result["fit_x"].values
    if len(x) == 0:
        return
    if np.abs(np.log10(x)).max() > 100:  # a logarithmic axis would overflow in its margins
        x, fit_x = np.log10(x), np.log10(fit_x)
        ax.set(xlabel="log₁₀ x", yscale="log")
    else:
        ax.set(xscale="log", yscale="log")
        if x.max() < 10 * x.min():  # within a decade, logarithmic ticks overlap or vanish
            ax.xaxis.set_major_locator(MaxNLocator(5))
            ax.xaxis.set_major_formatter(ScalarFormatter())
            ax.xaxis.set_minor_locator(NullLocator())
    ax.plot(x, result["survival"], ".", color=BLUE, markersize=4, label="sample")
    if found["alpha"] is not None:
        ax.plot(fit_x, result["fit_survival"], color=ORANGE, label=f"{found['method']} fit")
        ax.set_ylim(bottom=float(result["survival"].min()) / 2, top=1.5)
    if found["threshold"] is not None and ax.get_xscale() == "log":
        ax.axvline(found["threshold"], color=GREY, linestyle=":", label="threshold")
    ax.legend(loc="lower left", framealpha=0.9, edgecolor="none")


def _draw_hill(ax: Axes, result: xr.Dataset, found: dict[str, Any]) -> None:
    ax.set(xlabel="k, the number of largest values used", ylabel="α", title="Hill plot")
    k, alpha = result["hill_k"].values, result["hill_alpha"].values
    if len(k) == 0:
        return
    ax.set_xscale("log")
    ax.fill_between(k, result["hill_low"], result["hill_high"], color=BLUE, alpha=0.2, linewidth=0)
    ax.plot(k, alpha, color=BLUE, label="Hill, with its 95% band")
    top = 1.6 * np.quantile(alpha, 0.85)
    if found["alpha"] is not None:
        top = max(top, 1.3 * found["alpha"])
        ax.axhline(found["alpha"], color=ORANGE, label=f"{found['method']}, with its 95% interval")
        low, high = found["alpha_low"] or 0, found["alpha_high"] or top
        ax.axhspan(low, high, color=ORANGE, alpha=0.2, linewidth=0)
    if found["k"] is not None:
        ax.axvline(found["k"], color=GREY, linestyle=":")
    ax.set_ylim(0, top)
    ax.legend(loc="lower right", framealpha=0.9, edgecolor="none")
