"""What was done to a series, and what it showed, in plain words."""

import numpy as np

from relutail.tails.log import Log
from relutail.tails.remainder import Remainder
from relutail.tails.series import Series
from relutail.tails.spikes import LARGE, Along, Wait
from relutail.tails.values import is_infinite

_MOST_NAMED = 4


def of_ending(log: Log) -> list[str]:
    """On the values that are not finite."""
    notes = []
    if log.end < len(log.rows):
        notes.append(
            f"The run diverged at {log.at_step(log.end)}: no value is finite from there on. "
            "The estimate is of the steps before."
        )
    if len(infinite := np.flatnonzero(is_infinite(log.rows[: log.end]))):
        notes.append(
            f"The value overflowed at {_steps(log, infinite)}, and the run went on. "
            "Those are left out, and may have been its largest spikes."
        )
    return notes


def of_removal(series: Series, log: Log, effective_n: int) -> list[str]:
    notes = []
    if series.mostly_clipped:
        notes.append(
            f"Left out stretches that are mostly clipped: {series.mostly_clipped:,} values."
        )
    if (left := series.remainder) is None:
        return notes
    if left.warm_up:
        last = log.at_step(series.rows[left.warm_up - 1])
        notes.append(f"Left out the warm-up, up to {last}: {_values(left.warm_up)}.")
    starts = np.flatnonzero(left.kept[:-1] & ~left.kept[1:]) + 1
    if len(starts):
        notes.append(
            f"Left out {_values(int(np.sum(~left.kept)) - left.warm_up)} that stood far above the "
            f"trend, beside a jump or at the end: from {_steps(log, series.rows[starts])}."
        )
    return [*notes, _trend(series, left, log), _memory(series, effective_n)]


def _trend(series: Series, left: Remainder, log: Log) -> str:
    if not left.changes_values:
        return "There is no trend to remove."
    level = left.level[left.kept]
    if left.level_moves:
        text = f"Divided out the trend: the usual size goes from {level[0]:.3g} to {level[-1]:.3g}"
        peak, trough = level.max(), level.min()
        if peak > 1.2 * max(level[0], level[-1]) or 1.2 * trough < min(level[0], level[-1]):
            text += f", between {trough:.3g} and {peak:.3g}"
        if left.jumps:
            text += f", and jumps at {_steps(log, series.rows[list(left.jumps)])}"
    else:
        text = f"Divided by the usual size, {level[0]:.3g}"
    if left.spread_moves:
        spread = left.spread[left.kept]
        fold = _rounded(spread.max() / spread.min())
        text += f". Evened out the spread about it, which varies {fold}-fold"
    if left.from_level:
        text += ". The noise is small beside that size, so spikes are measured from it, not from 0"
    return text + "."


def _memory(series: Series, effective_n: int) -> str:
    size = f"the effective sample size is {effective_n:,}"
    if series.inherited is not None:
        return (
            f"Each value carries on {series.inherited:.3g} of the one before, so {size}. "
            "The fresh parts are independent and have the same index, which is measured on them."
        )
    if series.cluster_size < 1.5:
        return f"Large values hardly cluster: {size}."
    return (
        f"Large values come in clusters of about {series.cluster_size:,.0f}, so {size}. "
        "The interval and the verdict allow for that."
    )


def of_wait(wait: Wait, log: Log) -> str:
    every_step = log.steps is None or np.median(np.diff(log.steps)) == 1
    text = (
        f"Expect a spike of {LARGE} times the usual size once in {_rounded(wait.mean)} "
        f"{'steps' if every_step else 'logged steps'} "
        f"(95% interval {_rounded(wait.low)} to {_rounded(wait.high)}). This run had {wait.seen:,}"
    )
    return text + ("." if wait.is_counted else ", so that supposes the power law goes on so far.")


def of_change(parts: Along) -> str:
    heaviest = int(np.argmin(parts.alpha))
    return (
        "The tail changes along training, so no one index describes the run. It is heaviest from "
        f"step {parts.first_step[heaviest]:,.12g} to {parts.last_step[heaviest]:,.12g}."
    )


def _steps(log: Log, rows: np.ndarray) -> str:
    named = [log.at_step(row).removeprefix("step ") for row in rows[:_MOST_NAMED]]
    if len(rows) > _MOST_NAMED:
        named.append(f"{len(rows) - _MOST_NAMED:,} more")
    if len(named) == 1:
        return f"step {named[0]}"
    return f"steps {'; '.join(named[:-1])} and {named[-1]}"


def _values(count: int) -> str:
    return f"{count:,} value{'s' * (count > 1)}"


def _rounded(count: float) -> str:
    return f"{float(f'{count:.2g}'):,.10g}" if count < 1e9 else f"{count:.1e}"
