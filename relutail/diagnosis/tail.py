"""Whether a cell's iterates have a power tail, and its index."""

import math
from typing import NamedTuple

import numpy as np

from relutail.gate.replicas import Replicas
from relutail.gate.tasks import TASKS
from relutail.tails import Log, estimate
from relutail.tails.dependent import Rung, hill_ladder, trend_score
from relutail.tails.fit import Z95
from relutail.theory import onset
from relutail.theory.prediction import Prediction

_BURN_IN = 0.25  # of the run
_MOST_BIAS, _MOST_ERROR = 0.10, 0.15
_TREND_SCORE = 4.0
_LIGHT = 10.0  # a predicted index from which no sample of ours would show the tail


class Tail(NamedTuple):
    verdict: str
    reason: str
    alpha_tail: float | None = None
    alpha_tail_low: float | None = None
    alpha_tail_high: float | None = None


def find_tail(replicas: Replicas, theory: Prediction) -> tuple[Tail, list[str]]:
    """The tail, and any warnings."""
    log_norm = replicas.log_norm[np.isfinite(replicas.log_norm[:, -1])]
    if TASKS[replicas.cell.task].noisy:
        return _stationary(replicas, log_norm, theory)
    tail = _of_last_iterates(log_norm)
    if tail.verdict == "power-law" and replicas.cell.task == "realizable":
        reason = (
            "The last errors are spread widely enough to pass for a power law, but without label "
            "noise they have no stationary law, and the figure would change with the steps."
        )
        return Tail("inconclusive", reason), []
    return tail, []


def _of_last_iterates(log_norm: np.ndarray) -> Tail:
    last = log_norm[:, -1].astype(float)
    if len(last) == 0 or last.max() - np.median(last) > 600:
        return Tail("inconclusive", "The last errors are 0, or span more than float64 can.")
    found = estimate(Log(np.exp(last - np.median(last))), series=False)
    if found.verdict != "power-law":
        return Tail(found.verdict, found.reason)
    return Tail(found.verdict, found.reason, found.alpha, found.alpha_low, found.alpha_high)


def _stationary(
    replicas: Replicas, log_norm: np.ndarray, theory: Prediction
) -> tuple[Tail, list[str]]:
    cell, lyapunov = replicas.cell, theory.lyapunov
    late = log_norm[:, replicas.steps > _BURN_IN * cell.steps]
    if lyapunov is not None and lyapunov >= 0:
        return _unsettled("theory says that it diverges, however slowly. Lower lr")
    if late.shape[1] < 2 or not (rungs := hill_ladder(late)):
        return Tail("inconclusive", "There are too few replicas or steps to measure a tail."), []
    if abs(score := trend_score(late)) > _TREND_SCORE:
        return _unsettled(f"the error is still {'rising' if score > 0 else 'falling'}. Raise steps")

    def bias(rung: Rung) -> float:
        if lyapunov is None:  # nothing to go by but how the estimate moves further out
            further = rungs[min(rungs.index(rung) + 3, len(rungs) - 1)]
            return abs(math.log(further.alpha / rung.alpha)) if further != rung else math.inf
        teacher = float(np.median(replicas.teacher_norm))
        return onset.label_bias(cell, lyapunov, teacher, rung.log_threshold, rung.alpha)

    best = min(rungs, key=lambda rung: math.hypot(bias(rung), 1.5 * rung.relative_error))
    unreached = []
    if bias(best) > _MOST_BIAS or best.relative_error > _MOST_ERROR or _steepens(best, rungs):
        remedy = ", or noise against the teacher's norm" if TASKS[cell.task].gated else ""
        unreached.append(
            "The sample has not reached the tail, which sets in only where the error dwarfs the "
            f"labels. Raise replicas or steps{remedy}."
        )
        light = lyapunov is None or (theory.alpha or theory.alpha_above or 0) >= _LIGHT
        if light and (visible := _of_last_iterates(log_norm)).verdict == "no-power-law":
            return visible, unreached
    if lyapunov is not None:
        height = best.log_threshold - float(np.median(late))
        needed = float(f"{onset.settling_steps(lyapunov, height, best.alpha) / _BURN_IN:.2g}")
        if cell.steps < needed:
            tail, warnings = _unsettled(f"its tail needs at least {needed:,.0f} steps to fill")
            return tail, warnings + unreached
    if unreached:
        return Tail("inconclusive", "The late iterates do not reach far enough to tell."), unreached

    margin = math.exp(Z95 * best.relative_error + bias(best))
    reason = (
        f"The largest {100 * best.share:.2g}% of {late.size:,} late errors fall off as a power, "
    )
    verdict, caveat = "power-law", "far enough out for the labels not to matter."
    if lyapunov is None:
        verdict, caveat = (
            "inconclusive",
            "but with no theory that may be a plateau before the tail.",
        )
    reason += caveat
    return Tail(verdict, reason, best.alpha, best.alpha / margin, best.alpha * margin), []


def _steepens(best: Rung, rungs: list[Rung]) -> bool:
    """Whether the estimate is clearly larger further out, as on a lighter tail than a power."""
    further = rungs[rungs.index(best) + 1 :][:3]
    return any(
        math.log(r.alpha / best.alpha) > _MOST_BIAS + 3.5 * r.relative_error for r in further
    )


def _unsettled(why: str) -> tuple[Tail, list[str]]:
    reason = "A run that is not stationary cannot show the stationary tail."
    return Tail("inconclusive", reason), [f"The run has not reached stationarity: {why}."]
