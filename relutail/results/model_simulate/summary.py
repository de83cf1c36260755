"""A model's replicas as tables."""

import xarray as xr

from relutail.results.gate.summary import interval_text, power_of_ten, value_text
from relutail.results.kind import Row, Summary, Table, number
from relutail.results.model_simulate.record import record_of, rows


def heading(settings: Row) -> str:
    lr = "" if settings["lr"] is None else f", lr = {value_text(settings['lr'])}"
    return (
        f"{settings['parameters']:,} parameters, {settings['optimizer']}{lr}, b = {settings['b']}: "
        f"{settings['replicas']:,} replicas × {settings['steps']:,} steps"
    )


def summary(result: xr.Dataset) -> Summary:
    settings, row, notes, *_ = record_of(result)
    estimates = [
        {
            "layer": one["layer"],
            "alpha": number(one["alpha"], ".3f"),
            "95% interval": interval_text(one["alpha_low"], one["alpha_high"], ".3f"),
            "centred": number(one["alpha_centred"]),
            "drift": number(one["drift"]),
        }
        for one in rows(result)
    ]
    tail = {
        "alpha_tail": number(row["alpha_tail"]),
        "95% interval": interval_text(row["alpha_tail_low"], row["alpha_tail_high"], ".2f"),
        "loss": number(row["loss"], ".4g"),
        "gradient": power_of_ten(row["log10_gradient_norm"]),
        "diverged": f"{row['diverged']:.0f}",
        "verdict": row["verdict"],
    }
    return [
        f"{heading(settings)}, on {row['device']}",
        "",
        Table(list(estimates[0]), [list(line.values()) for line in estimates]),
        Table(list(tail), [list(tail.values())]),
        "",
        row["reason"],
        *map(str, notes),
    ]
