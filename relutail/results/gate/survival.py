"""The panel of survival curves, over all their decades."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from relutail.results.gate.cells import Record
from relutail.results.style import GREY, ink

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DEEPEST = -40  # a light tail is followed for hundreds of decades, which would flatten the rest
_SLOPE_ABOVE = 0.05  # of the curve's fall: where the predicted slope is drawn, clear of the curve


def one_curve(ax: "Axes", record: Record) -> list[Any]:
    """With what plain replicas saw, and the predicted slope. Returns the legend's keys."""
    handles, curves, row = [], record.survival, record.values
    if "survival" in curves:
        level, probability, error = _parts(curves["survival"])
        source = "weighted ensemble" if "plain_survival" in curves else "plain replicas"
        handles += ax.plot(level, probability, label=f"{source}, ± 2 s.e.")
        band = level, probability - 2 * error, np.minimum(probability + 2 * error, 0)
        ax.fill_between(*band, color=handles[0].get_color(), alpha=0.25, linewidth=0)
        if "plain_survival" in curves:
            plain = _parts(curves["plain_survival"])[:2]
            handles += ax.plot(*plain, linewidth=3.5, alpha=0.7, zorder=1.5, label="plain replicas")
        handles += _predicted_slope(ax, record, GREY, f"predicted slope, {row['alpha_theory']:.3g}")
    for place, marker, label in ("onset", "o", "the power law begins"), ("cutoff", "s", "cut-off"):
        point = row[f"log10_{place}_level"], row[f"log10_{place}_probability"]
        if np.isfinite(point[0]):
            handles += ax.plot(*point, marker, color=ink(), markersize=4, label=label)
    _frame(ax, [record])
    return handles


def many_curves(ax: "Axes", styled: Sequence[tuple[Record, dict[str, Any]]]) -> list[Any]:
    """Each cell's curve in its style. Returns the keys that the styles do not explain."""
    sloped = False
    for record, style in styled:
        if "survival" in record.survival:
            ax.plot(*_parts(record.survival["survival"])[:2], linewidth=1.2, **style)
            onset = record.values["log10_onset_level"], record.values["log10_onset_probability"]
            if np.isfinite(onset[0]):
                ax.plot(*onset, "o", color=style["color"], markersize=3)
                sloped |= bool(_predicted_slope(ax, record, style["color"]))
    _frame(ax, [record for record, _ in styled])
    keys = [("o", "the power law begins"), (":", "predicted slope")] if sloped else []
    return [ax.plot([], [], key, color=GREY, markersize=3, label=text)[0] for key, text in keys]


def _predicted_slope(ax: "Axes", record: Record, colour: Any, label: str = "_") -> list[Any]:
    """Theory gives no height, so the line lies just above the curve's end."""
    if not np.isfinite(alpha := record.values["alpha_theory"]):
        return []
    level, probability, _ = _parts(record.survival["survival"])
    first = np.nan_to_num(record.values["log10_onset_level"], nan=(level[0] + level[-1]) / 2)
    first = max(first, level[-1] + probability[-1] / alpha)
    ends = np.array([first, level[-1]])
    line = (1 - _SLOPE_ABOVE) * probability[-1] + alpha * (level[-1] - ends)
    return ax.plot(ends, line, ":", color=colour, linewidth=1.2, label=label)


def _frame(ax: "Axes", records: Sequence[Record]) -> None:
    from matplotlib.ticker import MaxNLocator

    curves = [_parts(r.survival["survival"]) for r in records if "survival" in r.survival]
    norm = "‖w‖" if all("regression_risk" in r.curve for r in records) else "‖w − w*‖"
    ax.set(xlabel="log10 x", ylabel=f"log10 P({norm} > x)")
    ax.set_title("The survival curve")
    if not curves:
        ax.text(0.5, 0.5, "No curve", ha="center", color=GREY, transform=ax.transAxes)
        return
    ax.yaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))
    heavy = [r.survival["survival"] for r in records if np.isfinite(r.values["log10_onset_level"])]
    deepest = min([_DEEPEST, *(curve["log10_probability"][-1] for curve in heavy)])
    if min(probability[-1] for _, probability, _ in curves) < deepest:
        ax.set_ylim(1.03 * deepest, -0.03 * deepest)


def _parts(curve: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return curve["log10_level"], curve["log10_probability"], curve["log10_probability_error"]
