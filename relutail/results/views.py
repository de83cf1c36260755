"""Any result as a DataFrame, JSON, CSV, a figure, or a table in a notebook."""

import csv
import html
import io
import json
import math
import os
from typing import TYPE_CHECKING, Any, overload

import pandas as pd
import xarray as xr

from relutail import checks, progress
from relutail.checks import InputError
from relutail.results import style
from relutail.results.format import read
from relutail.results.kind import Kind, Summary, Table
from relutail.results.kinds import KINDS, kind_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_NOTEBOOK_ROWS = 200


def load(path: str | os.PathLike[str]) -> xr.Dataset:
    """Read a saved result, given its `result.nc` or the folder that holds it.

    >>> import relutail
    >>> run = relutail.simulate(d=5, replicas=64, out="small-run")
    >>> float(load("small-run").alpha) == float(run.alpha)
    True
    """
    show_in_notebooks()
    stored = as_stored(path)
    return KINDS[stored.attrs["kind"]].unpack(stored)


def as_stored(path: str | os.PathLike[str]) -> xr.Dataset:
    """A saved result of any release, as this one would store it."""
    stored = read(path)
    if (kind := kind_of(stored)) is None:
        raise InputError(f"{path} holds a kind of result that is unknown here. Upgrade relutail.")
    return kind.upgrade(stored)


def table(result: Any) -> pd.DataFrame:
    """A result as a DataFrame: one row for each cell, probe or estimator, with every option and
    field. Notes are one a line. It also takes a list of probes, or a dict of them by step.

    >>> import relutail
    >>> table(relutail.predict(d=10, b=4, lr=[0.5, 0.6]))[["lr", "alpha"]].round(2)
        lr  alpha
    0  0.5   5.55
    1  0.6   1.73
    """
    kind, dataset = _checked(result)
    rows, options = kind.rows(dataset), kind.options(dataset)
    joined = [{k: "\n".join(v) if isinstance(v, list) else v for k, v in r.items()} for r in rows]
    return pd.DataFrame(
        [row | {n: v for n, v in options.items() if n not in row} for row in joined]
    )


@overload
def plot(result: Any, panel: str | None = None, ax: None = None) -> "Figure": ...
@overload
def plot(result: Any, panel: str | None = None, *, ax: "Axes") -> "Axes": ...
def plot(result: Any, panel: str | None = None, ax: "Axes | None" = None) -> "Figure | Axes":
    """The figure of a result. It displays in Jupyter; elsewhere, call its `savefig`.

    `panel` names one panel to draw alone. Given `ax`, that panel (or else the first) is drawn
    there, in your own Matplotlib style, and `ax` is returned.

    >>> import relutail
    >>> plot(relutail.predict(d=10, b=4, lr=[0.5, 0.6])).savefig("theory.pdf")
    """
    kind, dataset = _checked(result)
    title, panels, wide_first, on_request = kind.drawing(dataset)
    if panel is not None or ax is not None:
        name = checks.choice("panel", next(iter(panels)) if panel is None else panel, panels)
        panels = {name: panels[name]}
    else:
        panels = {name: draw for name, draw in panels.items() if name not in on_request}
    if ax is not None:
        if not hasattr(ax, "plot"):
            raise InputError(f"ax must be one Matplotlib Axes, not a {type(ax).__name__}.")
        panels[name](ax)
        return ax
    rows = 1 if len(panels) <= 3 else 2
    if wide_first and len(panels) > 1:
        figure, axes = style.new_figure_under_banner(len(panels) - 1)
    else:
        figure, axes = style.new_figure(rows, math.ceil(len(panels) / rows))
    with style.our_look():
        for own, draw in zip(axes, panels.values(), strict=False):
            draw(own)
        figure.suptitle(title, parse_math=False, wrap=len(title) > 45 * len(axes) / rows)
    for spare in axes[len(panels) :]:
        spare.remove()
    return figure


def summary(result: Any) -> Summary:
    kind, dataset = _checked(result)
    return kind.summary(dataset)


def to_json(result: xr.Dataset) -> str:
    """Strict JSON, with null for what is undefined."""
    kind, dataset = _checked(result)
    return json.dumps(_defined(kind.document(dataset)), indent=2, allow_nan=False)


def to_csv(result: xr.Dataset) -> str:
    kind, dataset = _checked(result)
    rows, text = kind.rows(dataset), io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)))
    writer.writeheader()
    writer.writerows({key: _csv_cell(value) for key, value in row.items()} for row in rows)
    return text.getvalue()


def to_text(result: Any) -> str:
    """What a command would print. Users' control characters are spelt out."""
    lines = []
    for part in summary(result):
        rows = [part.columns, *part.rows] if isinstance(part, Table) else [[part]]
        cells = [
            ["".join(c if c.isprintable() else ascii(c)[1:-1] for c in x) for x in r] for r in rows
        ]
        first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
        lines += ["  ".join([a.ljust(first), *map(str.rjust, b, widths)]) for a, *b in cells]
    return "\n".join(map(str.rstrip, lines))


def to_html(result: Any) -> str:
    """What the command prints, cut short if it is very long."""

    def line(tag: str, cells: Any) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

    parts, room = [], _MOST_NOTEBOOK_ROWS
    for part in filter(None, summary(result)):
        if isinstance(part, Table):
            lines = [line("th", part.columns), *(line("td", row) for row in part.rows[:room])]
            parts.append(f"<table>{''.join(lines)}</table>")
            if (room := room - len(part.rows)) < 0:
                parts.append("<p>There is more: see <code>relutail.table</code>.</p>")
                break
        else:
            text = html.escape(part)
            parts.append(f"<p>{text}</p>" if parts else f"<p><b>{text}</b></p>")
    return "".join(parts)


def show_in_notebooks() -> None:
    """Have Jupyter show a result's table. Not by a subclass, which xarray would no longer find
    equal to a plain Dataset."""

    def show(dataset: xr.Dataset) -> str:
        own = dataset._repr_html_()
        try:
            return f"{to_html(dataset)}<details><summary>The Dataset</summary>{own}</details>"
        except InputError:
            return own

    if shell := progress.notebook():
        shell.display_formatter.formatters["text/html"].for_type(xr.Dataset, show)


def _checked(result: Any) -> tuple[Kind, xr.Dataset]:
    """The result's kind, and its Dataset, if that is whole enough to show."""
    dataset = _as_dataset(result)
    if not isinstance(dataset, xr.Dataset) or (kind := kind_of(dataset)) is None:
        raise InputError(
            f"This {type(result).__name__} is not a relutail result, or has lost its attributes. "
            "Give a whole result, or a selection from one."
        )
    dataset = kind.upgrade(dataset.copy())  # the user may have opened it with xarray
    if missing := [name for name in dict.fromkeys(kind.fields) if name not in dataset.variables]:
        raise InputError(
            f"This result has lost {', '.join(missing[:3])}, as one does in a mean or a choice of "
            "variables. Give a whole result or a selection of its cells; relutail.table gives "
            "a DataFrame to average."
        )
    if kind.dimensions and (added := [dim for dim in dataset.dims if dim not in kind.dimensions]):
        raise InputError(f"This is several results, joined along {added[0]}. Give one at a time.")
    return kind, dataset


def _as_dataset(result: Any) -> Any:
    if hasattr(type(result), "to_dataset") and not isinstance(result, xr.DataArray):
        return result.to_dataset()
    several = result.values() if isinstance(result, dict) else result
    kinds = set(map(type, several if isinstance(result, dict | list | tuple) else [result]))
    join = getattr(kinds.pop(), "_joined", None) if len(kinds) == 1 else None  # as probes have
    return join(result) if join else result


def _defined(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _defined(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_defined(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _csv_cell(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    value = " ".join(value) if isinstance(value, list | tuple) else value
    # A spreadsheet would run such text as a formula.
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value
