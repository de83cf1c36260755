"""Which of the values count, and whether they are a sample or a series."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from relutail.checks import InputError
from relutail.tails import order
from relutail.tails.log import Log
from relutail.tails.sample import Sample, prepare
from relutail.tails.values import as_counts, magnitudes_of, refuse_infinity


@dataclass(frozen=True)
class Intake:
    log: Log
    options: dict[str, Any]  # series and skip, where they were given
    rows: np.ndarray  # the places in the log of the sample's rows
    sample: Sample  # the finite values that were not skipped, in their order
    is_series: bool
    n: int  # all the finite values
    dropped: int  # and the others
    notes: list[str]


def take(log: Log, tail: str, series: bool | None, skip: int, counts: Any) -> Intake:
    options = ({} if series is None else {"series": bool(series)}) | (
        {"skip": skip} if skip else {}
    )
    if counts is not None:
        if series or skip:
            raise InputError("Counted values have no order. Leave out series and skip.")
        counts, series = as_counts(counts, len(log.rows), log.place), False
    finite = np.flatnonzero(log.finite)
    if skip and skip >= len(finite):
        raise InputError(f"skip must be below {len(finite):,}, the number of values; not {skip:,}.")
    if not len(finite):
        refuse_infinity(log.rows, log.place)
    rows = finite[skip:]
    sample = prepare(log.rows[rows], tail, None if counts is None else counts[rows])

    notes: list[str] = []
    if series is None:
        series, notes = _decide(log, sample)
    if not series:
        start = rows[0] if skip else 0
        refuse_infinity(log.rows[start:], lambda row: log.place(start + row))
    if skip:
        notes.append(f"Skipped the first {skip:,} values, as asked.")
    dropped = int(np.sum(~log.finite) if counts is None else counts[~log.finite].sum())
    notes += _notes(log, sample, dropped, bool(series))
    return Intake(log, options, rows, sample, bool(series), sample.n + skip, dropped, notes)


def _decide(log: Log, sample: Sample) -> tuple[bool, list[str]]:
    """Whether it is a series, and what the user must be told of that choice."""
    if log.steps is not None:
        return True, []
    magnitudes = magnitudes_of(sample.rows, sample.tail)
    magnitudes = magnitudes[magnitudes > 0]
    if order.is_sorted(magnitudes) or (sample.rows.ndim == 1 and order.is_sorted(sample.rows)):
        return False, [
            "The values are sorted, and were taken for a sample. If they are in time order, as a "
            "smooth loss curve is, this is the shape of the curve and no tail: pass --series."
        ]
    # One infinity may be a slip, but a run of them at the end is how a log diverges.
    overflows = len(log.rows) - log.end > 1 and np.isinf(log.rows[log.end :]).any()
    if order.is_dependent(magnitudes, sample.magnitudes) or (overflows and sample.size > 1):
        return True, [
            "The order of the values is not random, so they were taken for a time series. "
            "If they are only grouped, pass --no-series."
        ]
    return False, []


def _notes(log: Log, sample: Sample, dropped: int, series: bool) -> list[str]:
    notes = []
    vectors = sample.rows.ndim == 2
    at_end = len(log.rows) - log.end
    if series:  # which has its own notes on its end, and on infinities
        dropped = int(np.isnan(log.rows[: log.end]).reshape(log.end, -1).any(axis=1).sum())
    if dropped:
        what = "vectors with a missing value" if vectors else "missing values (NaN or empty)"
        notes.append(f"Dropped {what}: {dropped:,}.")
    if not series and dropped == at_end > 1:
        notes.append(f"They run from {log.place(log.end)} to the end, as when a run diverges.")
    if vectors:
        notes.append(f"Vectors of {sample.rows.shape[1]:,} numbers were measured by their norms.")
    if outside := sample.n - sample.size:
        what = "Zeros" if sample.tail == "both" else f"Values outside the {sample.tail} tail"
        notes.append(f"{what} count in n but not in the fit: {outside:,}.")
    return notes
