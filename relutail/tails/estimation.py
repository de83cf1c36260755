"""`estimate`, and the result that it returns."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from relutail import checks
from relutail.tails import averaging, methods, series_notes, spikes, verdict
from relutail.tails.fit import Fit, NotApplicable
from relutail.tails.intake import Intake, take
from relutail.tails.log import Log
from relutail.tails.sample import Sample
from relutail.tails.series import Series, analyse
from relutail.tails.spikes import Spike
from relutail.tails.values import TAILS
from relutail.tails.wording import headline


@dataclass(frozen=True)
class Workings:
    """What lies behind an estimate, for its other methods, its figure and its file."""

    intake: Intake
    series: Series | None
    sample: Sample
    average: averaging.Average | None
    k: int | None  # as given, or the nearest that splits no tie
    known: dict[str, Fit]
    along: spikes.Along | None = None


@dataclass(frozen=True)
class Estimate:
    """A tail index with its 95% interval, and whether there is a power tail at all.

    None stands for undefined. `k` is how many of the largest magnitudes the estimate rests on,
    and `threshold` the magnitude that they exceed. `n` leaves out the `dropped` missing values.
    The fields after `effective_n` are those of a series.
    """

    n: int
    method: str
    alpha: float | None
    alpha_low: float | None
    alpha_high: float | None
    verdict: str
    reason: str
    k: int | None
    threshold: float | None
    tail: str
    dropped: int
    notes: tuple[str, ...]
    _workings: Workings = field(compare=False)
    series: bool
    effective_n: int  # how many independent values those that were used are worth
    warm_up: int = 0  # how many values were left out as one
    diverged_at: float | None = None  # the step from which no value is finite
    spikes: tuple[Spike, ...] = ()  # the largest
    spike_every: float | None = None  # steps between spikes of ten times the usual size
    spike_every_low: float | None = None
    spike_every_high: float | None = None

    @cached_property
    def estimates(self) -> dict[str, Fit]:
        """Every method's answer, each supposing a power tail. Computed on first use."""
        behind = self._workings
        return {
            name: behind.known.get(name) or _attempt(name, behind.sample, behind.k)
            for name in methods.METHODS
        }

    def __repr__(self) -> str:
        return "\n".join([headline(vars(self)), self.reason, *self.notes])


def estimate(
    log: Log,
    method: str = "auto",
    k: int | None = None,
    tail: str = "both",
    series: bool | None = None,
    skip: int = 0,
    counts: Any = None,
) -> Estimate:
    """The work of `relutail.estimate`, which describes the arguments."""
    check_options(method, k, tail, series, skip)
    intake = take(log, tail, series, int(skip), counts)
    run = analyse(intake.sample, intake.rows) if intake.is_series else None
    sample = run.sample if run else intake.sample
    smooth = bool(run and run.smooth)
    used_k = None if k is None or smooth else _nearest_cut(sample, int(k))

    average = averaging.average(sample)
    word, reason = verdict.SMOOTH if smooth else verdict.judge(sample, average)
    known = {"auto": averaging.as_fit(sample, average)} if average and k is None else {}
    try:
        fit = known[method] = known.get(method) or methods.apply(method, sample, used_k)
    except NotApplicable as error:
        if average is not None:
            raise checks.InputError(f"Method {method} cannot be used: {error}.") from None
        fit = Fit()  # the verdict's reason says why
    if method == "auto" and word == verdict.NO_POWER_LAW:
        fit = Fit()

    notes = [fit.note] if fit.note else []
    if average and average.has_outliers:
        notes.append("The few largest values stand far apart from the rest. Check them for errors.")
    if used_k and used_k != k:
        notes.append(f"k = {k:,} falls inside a tie, so k = {used_k:,} was used.")
    facts: dict[str, Any] = {"effective_n": sample.n}
    along = None
    if run:
        power = averaging.as_fit(sample, average) if average and word == verdict.POWER_LAW else None
        facts, along, said = _of_series(intake, run, power)
        notes = said + notes
    return Estimate(
        *(intake.n, method, fit.alpha, fit.alpha_low, fit.alpha_high, word, reason),
        *(fit.k, fit.threshold, tail, intake.dropped, (*intake.notes, *notes)),
        Workings(intake, run, sample, average, used_k, known, along),
        series=intake.is_series,
        **facts,
    )


def _of_series(
    intake: Intake, run: Series, power: Fit | None
) -> tuple[dict[str, Any], spikes.Along | None, list[str]]:
    """A series' own fields, its index along training, and its notes."""
    log, left = intake.log, run.remainder
    used = intake.sample.n * (1 if left is None else left.kept.mean()) - run.mostly_clipped
    facts: dict[str, Any] = {
        "effective_n": max(round(used / run.cluster_size) * (not run.smooth), 1)
    }
    if log.end < len(log.rows):
        facts["diverged_at"] = float(log.step(log.end))
    notes = series_notes.of_ending(log) + series_notes.of_removal(run, log, facts["effective_n"])
    if left is None:
        return facts, None, notes
    facts |= {"warm_up": left.warm_up, "spikes": spikes.largest(run, left, log)}
    if (along := spikes.along(run, left, log)).changes:
        notes.append(series_notes.of_change(along))
    if power and (wait := spikes.wait(run, left, power)):
        facts |= {"spike_every": wait.mean, "spike_every_low": wait.low}
        facts["spike_every_high"] = wait.high
        notes.append(series_notes.of_wait(wait, log))
    return facts, along, notes


def check_options(method: str, k: int | None, tail: str, series: bool | None, skip: int) -> None:
    checks.choice("method", method, methods.METHODS)
    checks.choice("tail", tail, TAILS)
    checks.whole("skip", skip, 0)
    if not (series is None or isinstance(series, bool | np.bool_)):
        raise checks.InputError(f"series must be True, False or None, not {series!r}.")
    if k is not None:
        checks.whole("k", k, 2)
        if method in methods.WHOLE_SAMPLE:
            raise checks.InputError(f"Method {method} uses the whole sample. Leave k out.")


def _nearest_cut(sample: Sample, k: int) -> int:
    if k >= sample.size:
        raise checks.InputError(
            f"k must be below {sample.size:,}, the number of nonzero values in the tail; not {k:,}."
        )
    if not (cut := sample.nearest_cut(k)):
        raise checks.InputError("Every k falls inside a tie: there are too few distinct values.")
    return cut


def _attempt(method: str, sample: Sample, k: int | None) -> Fit:
    try:
        return methods.apply(method, sample, k)
    except NotApplicable as error:
        return Fit(note=f"Not used: {error}.")
