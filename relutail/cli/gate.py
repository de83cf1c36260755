"""A gate result for the terminal."""

import itertools
import math
from typing import Any

import xarray as xr

from relutail.cli.output import Footnotes, number, print_table, say
from relutail.files.results import config_of
from relutail.tables import gate as tables

Row = dict[str, Any]


def display(result: xr.Dataset) -> None:
    config, rows, notes = config_of(result), tables.rows(result), Footnotes()
    noise = f" (noise {config['noise']:g})" if config["noise"] else ""
    say(
        f"Task {config['task']}{noise}: {config['replicas']:,} replicas × {config['steps']:,} "
        f"steps, {config['engine']} engine, on {result.attrs['device']}"
    )
    # One table for each setting of the other options, so that it fits 80 columns.
    swept = max(("d", "b", "lr"), key=lambda name: len({row[name] for row in rows}))
    others = [name for name in ("lr", "b", "d") if name != swept]

    def heading(row: Row) -> str:
        return ", ".join([row["algorithm"], *(f"{name} = {row[name]:.10g}" for name in others)])

    order = list(dict.fromkeys(map(heading, rows)))
    rows.sort(key=lambda row: order.index(heading(row)))
    for title, members in itertools.groupby(rows, heading):
        group = list(members)
        say(f"\n{title}")
        for columns in (_paper_columns, _tail_columns) if noise else (_paper_columns,):
            cells = [{swept: f"{row[swept]:.10g}"} | columns(row) for row in group]
            if columns is _tail_columns or not noise:
                for line, row in zip(cells, group, strict=True):
                    shown = (note for note in row["notes"] if not note.endswith(tables.NULL))
                    line |= {"verdict": row["verdict"], "notes": notes.marks(shown)}
            print_table(list(cells[0]), [list(line.values()) for line in cells])
    say()
    if config["task"] == "mixture" and len(rows) == 1:
        say(f"Regression risk {rows[0]['regression_risk']:.4g}, ‖w‖ {rows[0]['weight_norm']:.4g}.")
    if len(rows) == 1:
        say(rows[0]["reason"])
    notes.print()


def _paper_columns(row: Row) -> dict[str, str]:
    mixture = row["task"] == "mixture"
    spec = ".4f" if mixture else ".3f"
    columns = {
        "alpha": number(row["alpha"], spec),
        "95% interval": _interval(row["alpha_low"], row["alpha_high"], spec),
        "centred": number(row["alpha_centred"]),
        "drift": number(row["drift"]),
    }
    if row["diverged"] and math.isnan(row["alpha"]):
        columns["alpha"] = "diverged"
    if mixture:
        return columns | {"wrong": number(row["classification_error"], ".1%")}
    return columns | {"error": _power_of_ten(row["log10_error"])}


def _tail_columns(row: Row) -> dict[str, str]:
    return {
        "alpha_tail": number(row["alpha_tail"]),
        "95% interval": _interval(row["alpha_tail_low"], row["alpha_tail_high"], ".2f"),
        "theory": number(row["alpha_theory"]),
        "diverged": str(row["diverged"]),
    }


def _interval(low: float, high: float, spec: str) -> str:
    return (
        "-"
        if math.isnan(low)
        else f"{low:{spec}}-{'inf' if math.isnan(high) else f'{high:{spec}}'}"
    )


def _power_of_ten(log10: float) -> str:
    """Written from its logarithm, since the number itself may be beyond float64."""
    if not math.isfinite(log10):
        return "0" if log10 < 0 else "-"
    mantissa, carry = f"{10 ** (log10 % 1):.1e}".split("e")
    return f"{mantissa}e{math.floor(log10) + int(carry):+03d}"
