"""Whether a cell's iterates have a power tail, and its index."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from relutail.gate.inputs import input_law
from relutail.gate.options import Cell
from relutail.gate.replicas import Replicas
from relutail.gate.tasks import RULES, TASKS
from relutail.tails import Log, estimate
from relutail.tails.dependent import Rung, hill_ladder, trend_score
from relutail.tails.fit import Z95
from relutail.theory import onset
from relutail.theory.prediction import Prediction

_BURN_IN, _LONGEST_BURN_IN = 0.25, 0.5  # of the run
_MOST_BIAS, _MOST_ERROR = 0.10, 0.15
TREND_SCORE = 4.0
_LIGHT = 10.0  # a predicted index from which no sample of ours would show the tail
_STEEPENING = 1.7  # of Hill's index from the body out; up to the plateau at d = 100 it is 1.4
_FAR_TAIL = "Use --far-tail (in Python, far_tail=True)"


class Tail(NamedTuple):
    verdict: str
    reason: str
    alpha_tail: float | None = None
    alpha_tail_low: float | None = None
    alpha_tail_high: float | None = None


TOO_FEW = Tail("inconclusive", "There are too few replicas or steps to measure a tail.")
_TOO_NEAR = Tail("inconclusive", "The late iterates do not reach far enough to tell.")
_STILL_MOVING = Tail(
    "inconclusive",
    "Without label noise or weight decay the error has not settled at one size, so these steps "
    "show no stationary law. Under an optimizer, one may come later.",
)
CLIPPED = Tail(
    "no-power-law",
    "Clipping bounds the gradient, so there is no power tail: whatever looks like one ends where "
    "the gradients reach the bound.",
)


def find_tail(replicas: Replicas, theory: Prediction) -> tuple[Tail, list[str]]:
    """The tail, and any warnings."""
    log_norm = replicas.log_norm[np.isfinite(replicas.log_norm[:, -1])]
    cell = replicas.cell
    if TASKS[cell.task].noisy:
        return _stationary(replicas, log_norm, theory)
    if cell.clip is not None:
        return CLIPPED, []
    if known := without_stationary_law(cell):
        return known, []
    if rests_at_the_teacher(cell) and not has_settled(replicas):
        return _STILL_MOVING, []
    tail = _of_last_iterates(log_norm)
    if tail.verdict != "power-law" or cell.task != "realizable":
        return tail, []
    if not rests_at_the_teacher(cell) and has_settled(replicas):
        return tail, []
    reason = (
        "The last errors are spread widely enough to pass for a power law, but they are not known "
        "to have reached a stationary law, and the figure may change with the steps."
    )
    return Tail("inconclusive", reason), []


def rests_at_the_teacher(cell: Cell) -> bool:
    """Whether every batch's gradient is 0 at w*, so that nothing holds the error away from 0.

    Below θ = 0, `linear-update` also takes the examples that the teacher's gate shuts out, and
    their residuals act as noise.
    """
    takes_zero_labels = RULES[cell.algorithm].gate == "label" and cell.theta < 0
    return cell.task == "realizable" and not cell.weight_decay and not takes_zero_labels


def without_stationary_law(cell: Cell) -> Tail | None:
    """The verdict where the recursion itself rules a stationary law out, whatever the sample.

    Such a step only multiplies the error at random. A clip or an optimiser may instead hold it at
    some size, as Adam's steps do not shrink with the gradient.
    """
    if not rests_at_the_teacher(cell) or cell.clip is not None or cell.uses_optax:
        return None
    reason = (
        "Without label noise or weight decay the error never settles at one size, so it has no "
        "stationary law, and no stationary tail."
    )
    law = input_law(cell.inputs)
    if law.fourth_moment is not None and law.tail_index == math.inf:
        return Tail("no-power-law", reason)
    return Tail("inconclusive", f"{reason} Heavy-tailed inputs may give each step's error a tail.")


def judged_errors(replicas: Replicas) -> np.ndarray:
    """Each finite replica's log ‖e‖: at the late steps if there is label noise, else the last."""
    log_norm, cell = replicas.log_norm, replicas.cell
    late = replicas.steps > _BURN_IN * cell.steps if TASKS[cell.task].noisy else slice(-1, None)
    return log_norm[:, late][np.isfinite(log_norm[:, late]).all(axis=1)]


def late_trend(replicas: Replicas, share: float) -> float:
    """By how many standard errors log ‖e‖ rises within this last `share` of the run."""
    late = replicas.log_norm[:, replicas.steps >= (1 - share) * replicas.cell.steps]
    late = late[np.isfinite(late).all(axis=1)]
    return trend_score(late) if min(late.shape) > 1 else math.inf


def has_settled(replicas: Replicas) -> bool:
    return abs(late_trend(replicas, 0.25)) <= TREND_SCORE


def _of_last_iterates(log_norm: np.ndarray) -> Tail:
    last = log_norm[:, -1].astype(float)
    if len(last) == 0 or last.max() - np.median(last) > 600:
        return Tail("inconclusive", "The last errors are 0, or span more than float64 can.")
    found = estimate(Log(np.exp(last - np.median(last))), series=False)
    if found.verdict != "power-law":
        return Tail(found.verdict, found.reason)
    return Tail(found.verdict, found.reason, found.alpha, found.alpha_low, found.alpha_high)


def _stationary(
    replicas: Replicas, log_norm: np.ndarray, theory: Prediction, burn_in: float = _BURN_IN
) -> tuple[Tail, list[str]]:
    cell, lyapunov = replicas.cell, theory.lyapunov
    late = log_norm[:, replicas.steps > burn_in * cell.steps]
    if lyapunov is not None and lyapunov >= 0:
        return unsettled("theory cannot tell it from a run that diverges slowly. Lower lr")
    clipped = cell.clip is not None
    if late.shape[1] < 2:
        return CLIPPED if clipped else TOO_FEW, []
    if not (rungs := hill_ladder(late)) and not clipped:
        return TOO_FEW, []
    if abs(score := trend_score(late)) > TREND_SCORE:
        return unsettled(f"the error is still {'rising' if score > 0 else 'falling'}. Raise steps")
    if clipped:
        return CLIPPED, []
    if lyapunov is None:
        tail, warnings = without_theory(log_norm, late.size, rungs)
        return Tail(tail.verdict, tail.reason), warnings  # a plateau's slope is not the index

    def bias(rung: Rung) -> float:
        teacher = float(np.median(replicas.teacher_norm))
        return onset.label_bias(cell, lyapunov, teacher, rung.log_threshold, rung.alpha)

    best, reached = _best_rung(rungs, bias)
    unreached = []
    if not reached:
        remedy = ", or noise against the teacher's norm" if TASKS[cell.task].gated else ""
        unreached.append(
            "The sample has not reached the tail, which sets in only where the error dwarfs the "
            f"labels. {_FAR_TAIL}, or raise replicas or steps{remedy}."
        )
        light = (theory.alpha or theory.alpha_above or 0) >= _LIGHT
        if light and (visible := _of_last_iterates(log_norm)).verdict == "no-power-law":
            return visible, unreached
    height = best.log_threshold - float(np.median(late))
    needed = float(f"{onset.settling_steps(lyapunov, height, best.alpha) / burn_in:.2g}")
    if cell.steps < needed and burn_in < _LONGEST_BURN_IN:  # a very heavy tail fills slowly
        return _stationary(replicas, log_norm, theory, _LONGEST_BURN_IN)
    if cell.steps < needed:
        tail, warnings = unsettled(f"its tail needs at least {needed:,.0f} steps to fill")
        return tail, warnings + unreached
    if unreached:
        return _TOO_NEAR, unreached
    reason = (
        f"The largest {100 * best.share:.2g}% of {late.size:,} late errors fall off as a power, "
        "far enough out for the labels not to matter."
    )
    return Tail("power-law", reason, *_with_interval(best, bias(best))), []


def without_theory(
    log_norm: np.ndarray,
    count: int,
    rungs: list[Rung],
    noun: str = "errors",
    remedy: str = _FAR_TAIL,
) -> tuple[Tail, list[str]]:
    """There may be no tail, and nothing to go by but how the estimate moves further out."""

    def bias(rung: Rung) -> float:
        further = rungs[min(rungs.index(rung) + 3, len(rungs) - 1)]
        return abs(math.log(further.alpha / rung.alpha)) if further != rung else math.inf

    rarer = f" {remedy} to look among rarer {noun}."
    outer = max(rungs, key=lambda rung: _with_interval(rung, 0)[1])
    if _with_interval(outer, 0)[1] > max(_LIGHT, _STEEPENING * rungs[0].alpha):
        reason = (
            f"No power law is visible: the {count:,} late {noun} fall off ever more steeply, with "
            f"a local index that rises from {rungs[0].alpha:.3g} to {outer.alpha:.3g}."
        )
        return Tail("no-power-law", reason + rarer), []
    best, reached = _best_rung(rungs, bias)
    if reached and best.alpha >= _LIGHT:
        reason = f"The late {noun} fall off too steeply to tell a power from a lighter tail."
        return Tail("inconclusive", reason + rarer), []
    if reached:
        reason = (
            f"The largest {100 * best.share:.2g}% of {count:,} late {noun} have a steady index, "
            "but with no theory that may be a plateau before a tail or a cut-off."
        )
        return Tail("inconclusive", reason + rarer, *_with_interval(best, bias(best))), []
    if (visible := _of_last_iterates(log_norm)).verdict == "no-power-law":
        return visible._replace(reason=visible.reason + rarer), []
    return _TOO_NEAR, [f"The sample has not reached the tail, if there is one. {remedy}."]


def _best_rung(rungs: list[Rung], bias: Callable[[Rung], float]) -> tuple[Rung, bool]:
    """The rung with the least error, and whether it is good enough to stand for the tail."""
    best = min(rungs, key=lambda rung: math.hypot(bias(rung), 1.5 * rung.relative_error))
    poor = bias(best) > _MOST_BIAS or best.relative_error > _MOST_ERROR or _steepens(best, rungs)
    return best, not poor


def _with_interval(rung: Rung, bias: float) -> tuple[float, float, float]:
    margin = math.exp(Z95 * rung.relative_error + bias)
    return rung.alpha, rung.alpha / margin, rung.alpha * margin


def _steepens(best: Rung, rungs: list[Rung]) -> bool:
    """Whether the estimate is clearly larger further out, as on a lighter tail than a power."""
    further = rungs[rungs.index(best) + 1 :][:3]
    return any(
        math.log(r.alpha / best.alpha) > _MOST_BIAS + 3.5 * r.relative_error for r in further
    )


def unsettled(why: str) -> tuple[Tail, list[str]]:
    reason = "A run that is not stationary cannot show the stationary tail."
    return Tail("inconclusive", reason), [f"The run has not reached stationarity: {why}."]
