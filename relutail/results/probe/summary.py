"""Probes in words and tables."""

import itertools
import math
from operator import itemgetter

import xarray as xr

from relutail.results.kind import Footnotes, Row, Summary, Table, number
from relutail.results.probe import record
from relutail.results.probe.record import WHOLE

_TESTS = "shapiro_p", "anderson_accept", "flat_alpha", "flat_alpha_control"


def summary(result: xr.Dataset) -> Summary:
    rows, along = record.rows(result), record.along(result)
    whole = [row for row in rows if row["layer"] == WHOLE]
    methods = " and ".join(dict.fromkeys(row["method"] for row in rows))
    parts: Summary = [f"Gradient noise, by the {methods} method"]
    if along:
        return parts + _compared(whole, along)
    first = whole[0]
    lines = [[str(row["b"]), *(number(row[name]) for name in _TESTS)] for row in whole]
    lines.append(["Gaussian", *(number(first[f"control_{name}"]) for name in _TESTS[:2]), "", ""])
    parts += [Table(("b", *_TESTS), lines), *_sentences(first), *first["notes"]]
    layers = rows[len(whole) :]
    return [*parts, "", *_compared(layers, "layer")] if layers else parts


def norm_tail(row: Row) -> str:
    if not math.isfinite(row["norm_alpha"]):
        return row["norm_verdict"] or "-"
    low, high = (number(row[name]).replace("-", "∞") for name in record.NORM_FIELDS[1:])
    return f"α = {row['norm_alpha']:.2f} ({low} to {high})"


def rounded(value: float) -> str:
    return "∞" if value == math.inf else number(value, ",.0f" if 100 <= value < 1e7 else ".3g")


def _scale(row: Row) -> str:
    scale, low, high = (row[name] for name in record.SCALE_FIELDS)
    return f"> {rounded(low)}" if math.isnan(high) and not math.isnan(low) else rounded(scale)


def _sentences(row: Row) -> list[str]:
    said = []
    if math.isfinite(row["kurtosis"]):
        said.append(
            f"Kurtosis {row['kurtosis']:z.1f}. Gaussian noise is predicted "
            f"from b = {row['gaussian_b']:,.0f}."
        )
    scale, low, high = (row[name] for name in record.SCALE_FIELDS)
    if math.isfinite(high):
        said.append(
            f"Noise scale: {rounded(scale)} ({rounded(low)} to {rounded(high)}), the b at which "
            "noise and mean are as long."
        )
    elif math.isfinite(low):
        said.append(
            f"Noise scale: at least {rounded(low)}. The mean gradient is too short to measure "
            "beside the noise of so few examples."
        )
    if row["norm_verdict"]:
        power = "power-law, " * math.isfinite(row["norm_alpha"])
        said.append(f"Tail of the norms of the examples' noise: {power}{norm_tail(row)}.")
    if row["noisiest"]:
        said.append(
            f"Examples that carry half of the noise: {row['noisiest_count']:,.0f}. "
            f"The noisiest: {row['noisiest']}."
        )
    return said


def _compared(rows: list[Row], key: str) -> Summary:
    """A line for each layer or probe, with the share of directions accepted at each b."""
    sizes, footnotes, lines = sorted({row["b"] for row in rows}), Footnotes(), []
    shares = ["noise_share"] * (key == "layer")
    for name, group in itertools.groupby(rows, itemgetter(key)):
        by_size = {row["b"]: row for row in group}
        row = next(iter(by_size.values()))
        lines.append(
            [
                str(name),
                *(number(row[share], ".1%") for share in shares),
                number(row["kurtosis"], "z,.1f"),
                *(number(by_size.get(b, {}).get("anderson_accept")) for b in sizes),
                _scale(row),
                number(row["noisiest_count"], ",.0f"),
                norm_tail(row),
                footnotes.marks(row["notes"]),
            ]
        )
    columns = [key, *["share"] * len(shares), "kurtosis", *(f"b = {b}" for b in sizes)]
    columns += ["scale", "half in", "tail of norms", "notes" * bool(footnotes.lines())]
    key_line = (
        "Under each b: the share of directions accepted as Gaussian. Scale: the noise scale. "
        "Half in: how many examples carry half of the noise."
    )
    return [Table(columns, lines), key_line, *footnotes.lines()]
