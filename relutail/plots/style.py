"""The look that all figures share, set on each figure and never in Matplotlib's global state."""

import io
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

# Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, PINK, SKY, YELLOW = COLOURS = (
    "#0072B2",
    "#D55E00",
    "#009E73",
    "#CC79A7",
    "#56B4E9",
    "#E69F00",
)
GREY = "#666666"


class _NotebookFigure(Figure):
    """Displays in Jupyter although pyplot does not know of it."""

    def _repr_png_(self) -> bytes:
        return to_png(self, dpi=100)


def new_figure(
    rows: int = 1, columns: int = 1, panel: tuple[float, float] = (4.2, 3.4), **sharing: Any
) -> tuple[Figure, np.ndarray]:
    """A figure and a flat array of its axes; `panel` is the size of each in inches."""
    figure = _NotebookFigure(figsize=(panel[0] * columns, panel[1] * rows), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **sharing).ravel()
    for ax in axes:
        ax.set_prop_cycle(color=COLOURS)
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(alpha=0.25, linewidth=0.5)
    return figure, axes


def log_axis(ax: Axes, which: str) -> None:
    """A log scale on the "x" or "y" axis, labelled with plain numbers."""
    ax.set(**{f"{which}scale": "log"})
    axis = getattr(ax, f"{which}axis")
    low, high = axis.get_view_interval()
    if high / low < 3:
        ax.set(**{f"{which}scale": "linear"})
        return
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 300 else (1,)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(NullFormatter())


def to_png(figure: Figure, dpi: int = 200) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi)
    return buffer.getvalue()
