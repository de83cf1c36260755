"""The result of `estimate`: its numbers for each method, and thinned curves for its figure."""

import hashlib
import math
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from relutail.results.format import config_of, stamp
from relutail.results.kind import Drawing, Kind, Row, Summary, Table
from relutail.results.style import GREY, palette
from relutail.tails import Estimate, plotted
from relutail.tails.wording import describe, headline

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FACTS = ("n", "dropped", "method", "tail", "verdict", "reason")
_NUMBERS = ("alpha", "alpha_low", "alpha_high", "k", "threshold")
_BY_METHOD = ("estimator_note", *(f"estimator_{name}" for name in _NUMBERS))
_SURVIVAL = {"both": "P(|X| ≥ x)", "right": "P(X ≥ x)", "left": "P(X ≤ −x)"}


def result_of(found: Estimate) -> xr.Dataset:
    fits, rows = found.estimates, found._sample.rows
    variables: dict[str, Any] = {name: getattr(found, name) for name in _FACTS}
    variables["notes"] = "\n".join(found.notes)
    for name in _NUMBERS:
        variables[name] = np.float64(getattr(found, name))
        by_method = [getattr(fit, name) for fit in fits.values()]
        variables[f"estimator_{name}"] = ("estimator", np.array(by_method, dtype=np.float64))
    variables["estimator_note"] = ("estimator", [fit.note or "" for fit in fits.values()])
    variables |= plotted.survival(found._sample) | plotted.hill_plot(found._sample)
    variables |= plotted.fitted(found._sample, found.method, fits[found.method], found._average)
    config: Row = {"method": found.method, "k": found._given_k, "tail": found.tail}
    config["data_sha256"] = hashlib.sha256(np.ascontiguousarray(rows).data).hexdigest()
    config |= {"shape": list(rows.shape), "dropped": found.dropped}
    return stamp(xr.Dataset(variables, {"estimator": list(fits)}), "estimate", config, "cpu")


def _document(result: xr.Dataset) -> Row:
    facts = {name: result[name].item() for name in _FACTS}
    return (
        {name: facts[name] for name in ("n", "method")}
        | _numbers([result[name].item() for name in _NUMBERS])
        | {name: facts[name] for name in ("verdict", "reason", "tail", "dropped")}
        | {"notes": result["notes"].item().splitlines(), "estimates": _estimates(result)}
    )


def _rows(result: xr.Dataset) -> list[Row]:
    shared = {name: result[name].item() for name in ("n", "dropped", "verdict", "reason")}
    return [{"method": name} | fit | shared for name, fit in _estimates(result).items()]


def _estimates(result: xr.Dataset) -> dict[str, Row]:
    columns = (np.atleast_1d(result[name]).tolist() for name in ("estimator", *_BY_METHOD))
    return {
        method: _numbers(values) | {"note": note or None}
        for method, note, *values in zip(*columns, strict=True)
    }


def _numbers(values: list[float]) -> Row:
    return {
        name: None if math.isnan(value) else int(value) if name == "k" else value
        for name, value in zip(_NUMBERS, values, strict=True)
    }


def _summary(result: xr.Dataset) -> Summary:
    found = _document(result)
    fits = found["estimates"]
    parts: Summary = [headline(found), found["reason"], *found["notes"]]
    if all(fit["alpha"] is None for fit in fits.values()):
        return parts
    parts.append("")
    if found["verdict"] != "power-law":
        parts.append("What each method reads if a power tail is assumed:")
    lines = [(name, *describe(fit)) for name, fit in fits.items()]
    parts += [Table(("method", "α", "95% interval", "k"), lines), ""]
    said = [None, *found["notes"]]
    parts += [f"{name}: {fit['note']}" for name, fit in fits.items() if fit["note"] not in said]
    return [*parts, "stable and block-sum hold for stable laws only. Only auto allows for bias."]


def _drawing(result: xr.Dataset) -> Drawing:
    found = _document(result)
    panels = {"survival": _draw_survival, "hill": _draw_hill}
    return Drawing(headline(found), {n: partial(draw, result, found) for n, draw in panels.items()})


def _draw_survival(result: xr.Dataset, found: Row, ax: "Axes") -> None:
    from matplotlib.ticker import MaxNLocator, NullLocator, ScalarFormatter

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
    ax.plot(x, result["survival"], ".", markersize=4, label="sample")
    if found["alpha"] is not None:
        ax.plot(fit_x, result["fit_survival"], label=f"{found['method']} fit")
        ax.set_ylim(bottom=float(result["survival"].min()) / 2, top=1.5)
    if found["threshold"] is not None and ax.get_xscale() == "log":
        ax.axvline(found["threshold"], color=GREY, linestyle=":", label="threshold")
    ax.legend(loc="lower left")


def _draw_hill(result: xr.Dataset, found: Row, ax: "Axes") -> None:
    ax.set(xlabel="k, the number of largest values used", ylabel="α", title="Hill plot")
    k, alpha, (hill, fit) = result["hill_k"].values, result["hill_alpha"].values, palette(2)
    if len(k) == 0:
        return
    ax.set_xscale("log")
    ax.fill_between(k, result["hill_low"], result["hill_high"], color=hill, alpha=0.2, linewidth=0)
    ax.plot(k, alpha, color=hill, label="Hill, with its 95% band")
    top = 1.6 * np.quantile(alpha, 0.85)
    if found["alpha"] is not None:
        top = max(top, 1.3 * found["alpha"])
        ax.axhline(found["alpha"], color=fit, label=f"{found['method']}, with its 95% interval")
        low, high = found["alpha_low"] or 0, found["alpha_high"] or top
        ax.axhspan(low, high, color=fit, alpha=0.2, linewidth=0)
    if found["k"] is not None:
        ax.axvline(found["k"], color=GREY, linestyle=":")
    ax.set_ylim(0, top)
    ax.legend(loc="lower right")


KIND = Kind(
    fields=(*_FACTS, "notes", *_NUMBERS, "estimator", *_BY_METHOD),
    rows=_rows,
    document=_document,
    summary=_summary,
    drawing=_drawing,
    options=lambda result: {"tail": config_of(result)["tail"]},
    dimensions=("estimator", "survival_point", "hill_point", "fit_point"),
)
