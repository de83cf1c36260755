"""`estimate`, and the result that it returns."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from relutail import checks
from relutail.tails import averaging, methods, verdict
from relutail.tails.fit import Fit, NotApplicable
from relutail.tails.sample import TAILS, Sample, prepare
from relutail.tails.wording import headline


@dataclass(frozen=True)
class Estimate:
    """A tail index with its 95% interval, and whether there is a power tail at all.

    None stands for undefined. `k` is how many of the largest magnitudes the estimate rests on,
    and `threshold` the magnitude that they exceed. `n` leaves out the `dropped` missing values.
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
    _sample: Sample = field(compare=False)
    _average: averaging.Average | None = field(compare=False)
    _given_k: int | None = field(compare=False)
    _known: dict[str, Fit] = field(compare=False)

    @cached_property
    def estimates(self) -> dict[str, Fit]:
        """Every method's answer, each supposing a power tail. Computed on first use."""
        return {
            name: self._known.get(name) or _attempt(name, self._sample, self._given_k)
            for name in methods.METHODS
        }

    def __repr__(self) -> str:
        return "\n".join([headline(vars(self)), self.reason, *self.notes])


def estimate(x: Any, method: str = "auto", k: int | None = None, tail: str = "both") -> Estimate:
    """The work of `relutail.estimate`, which describes the arguments."""
    check_options(method, k, tail)
    sample = prepare(x, tail)
    used_k = None if k is None else _nearest_cut(sample, int(k))

    average = averaging.average(sample)
    word, reason = verdict.judge(sample, average)
    known = {"auto": averaging.as_fit(sample, average)} if average and k is None else {}
    try:
        fit = known[method] = known.get(method) or methods.apply(method, sample, used_k)
    except NotApplicable as error:
        if average is not None:
            raise checks.InputError(f"Method {method} cannot be used: {error}.") from None
        fit = Fit()  # the verdict's reason says why
    if method == "auto" and word == verdict.NO_POWER_LAW:
        fit = Fit()

    notes = _notes(sample) + ([fit.note] if fit.note else [])
    if average and average.has_outliers:
        notes.append("The few largest values stand far apart from the rest. Check them for errors.")
    if used_k != k:
        notes.append(f"k = {k:,} falls inside a tie, so k = {used_k:,} was used.")
    return Estimate(
        *(len(sample.rows), method, fit.alpha, fit.alpha_low, fit.alpha_high, word, reason),
        *(fit.k, fit.threshold, tail, sample.dropped, tuple(notes)),
        *(sample, average, used_k, known),
    )


def check_options(method: str, k: int | None, tail: str) -> None:
    checks.choice("method", method, methods.METHODS)
    checks.choice("tail", tail, TAILS)
    if k is not None:
        checks.whole("k", k, 2)
        if method in methods.WHOLE_SAMPLE:
            raise checks.InputError(f"Method {method} uses the whole sample. Leave k out.")


def _nearest_cut(sample: Sample, k: int) -> int:
    size = len(sample.magnitudes)
    if k >= size:
        raise checks.InputError(
            f"k must be below {size:,}, the number of nonzero values in the tail; not {k:,}."
        )
    cuts = sample.cuts[sample.cuts >= sample.clipped + 2]
    if len(cuts) == 0:
        raise checks.InputError("Every k falls inside a tie: there are too few distinct values.")
    return int(cuts[np.argmin(np.abs(cuts - k))])


def _attempt(method: str, sample: Sample, k: int | None) -> Fit:
    try:
        return methods.apply(method, sample, k)
    except NotApplicable as error:
        return Fit(note=f"Not used: {error}.")


def _notes(sample: Sample) -> list[str]:
    notes = []
    vectors = sample.rows.ndim == 2
    if sample.dropped:
        what = "vectors with a missing value" if vectors else "missing values (NaN or empty)"
        notes.append(f"Dropped {what}: {sample.dropped:,}.")
    if vectors:
        notes.append(f"Vectors of {sample.rows.shape[1]:,} numbers were measured by their norms.")
    if outside := len(sample.rows) - len(sample.magnitudes):
        what = "Zeros" if sample.tail == "both" else f"Values outside the {sample.tail} tail"
        notes.append(f"{what} count in n but not in the fit: {outside:,}.")
    return notes
