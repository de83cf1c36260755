"""An estimate in words and tables, for a terminal or a notebook."""

import xarray as xr

from relutail.results.estimate.record import document
from relutail.results.kind import Summary, Table
from relutail.tails.wording import describe, headline


def summary(result: xr.Dataset) -> Summary:
    found = document(result)
    fits = found["estimates"]
    parts: Summary = [headline(found), found["reason"], *found["notes"]]
    if found["spikes"]:
        spikes = [
            (f"{spike['step']:,.12g}", f"{spike['value']:.4g}", f"{spike['times_usual']:,.2f}")
            for spike in found["spikes"]
        ]
        parts += ["", Table(("spike at step", "size", "× usual"), spikes)]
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
