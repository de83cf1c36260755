"""What may be said of a model's tail, once it is checked against what every example does."""

import math

import numpy as np

from relutail.diagnosis.bounds import checked_against
from relutail.diagnosis.divergence import GROWTH
from relutail.diagnosis.model_health import late, rise
from relutail.diagnosis.tail import TOO_FEW, TREND_SCORE, Tail, unsettled, without_theory
from relutail.ensemble.population import ENSEMBLES
from relutail.ensemble.reading import FarTail
from relutail.ensemble.shape import DECADE
from relutail.replicas.directions import Directions
from relutail.replicas.far_tail import Course
from relutail.replicas.sample import Sample
from relutail.replicas.setup import Setup
from relutail.tails.dependent import hill_ladder
from relutail.theory.input_tail import InputTail, input_tail

_BURN_INS = 0.25, 0.5  # of the run: the first that leaves no trend
_FAR_TAIL = "Use far_tail=True"
_NO_INDEX = (
    "The late gradient norms fall off with a local index of about {:.2g}. That is not the tail's "
    f"index, which rarer batches may set. {_FAR_TAIL} to measure it."
)
_UNSEEN = (
    "Along one direction, the sharpest examples make a power tail with an index of about {:.2g}, "
    "which {} did not show."
)
_HEAVY_DRAWS = (
    "The gradients of fresh draws may have a heavier tail of their own. Draws too rare to have "
    "been met may then set the index, so none is given."
)
_HEAVY = 6.0  # a local index that an exponential tail has passed, among the largest of the pool
_FURTHEST = 1e12  # times the usual move, which leaves room for a gradient in float32


def judged_norms(sample: Sample) -> tuple[np.ndarray, float]:
    """The late log norms of the gradient, and their trend in standard errors."""
    for burn_in in _BURN_INS:
        log_norm = late(sample, burn_in)
        if abs(trend := rise(log_norm)) <= TREND_SCORE:
            break
    return log_norm, trend


def plain_tail(
    log_norm: np.ndarray, trend: float, directions: Directions
) -> tuple[Tail, list[str]]:
    """Plain replicas give no index: their slope is often steady, and yet far from the tail's."""
    if min(log_norm.shape) < 2:
        return TOO_FEW, []
    if trend > TREND_SCORE:
        return unsettled(
            "the gradient's norm is still rising. It may be diverging slowly, or its tail may "
            "still be filling: a longer run would tell"
        )
    if trend < -TREND_SCORE:
        return unsettled("the gradient's norm is still falling. Raise steps")
    if not (rungs := hill_ladder(log_norm)):
        return TOO_FEW, []
    tail, warnings = without_theory(log_norm, log_norm.size, rungs, "gradient norms", _FAR_TAIL)
    if tail.alpha_tail is not None:
        return Tail("inconclusive", _NO_INDEX.format(tail.alpha_tail)), warnings
    if tail.verdict == "no-power-law" and (index := _index(directions, 1.0)) < math.inf:
        reason = f"{_UNSEEN.format(index, 'the plain replicas')} {_FAR_TAIL} to measure it."
        return Tail("inconclusive", reason), warnings
    return tail, warnings


def checked(far: FarTail, log_norm: np.ndarray, directions: Directions) -> FarTail:
    """`far`, or no curve at all if the walk along one direction has a heavier tail."""
    if not len(far.log10_level):
        return far
    height = far.log10_level[-1] * DECADE - (np.median(log_norm) if log_norm.size else 0)
    index = _index(directions, math.exp(np.clip(height, 0, math.log(_FURTHEST))))
    if far.alpha is not None and far.alpha_low is not None:
        least = far.alpha - 2 * (far.alpha - far.alpha_low)  # four standard errors
    else:
        least = 0 if far.log10_probability_bound is None else _last_slope(far)
    if index < least:
        return FarTail("inconclusive", _UNSEEN.format(index, "the ensemble"), far.steps)
    return checked_against(far, log_norm[:, log_norm.shape[1] // 2 :])


def allowing_for_rare_draws(
    far: FarTail, setup: Setup, course: Course, directions: Directions
) -> FarTail:
    """Where no walk steers the ensemble to every sharp batch, one may be too rare to be met."""
    clipped = far.log10_cutoff_level is not None and setup.dynamics.optimizer is not None
    if not len(far.log10_level) or clipped:
        return far
    if setup.dynamics.sampler or setup.loss_draws:
        tails = (input_tail(directions.gradient_norms(times)) for times in (0, GROWTH))
        if any(tail and _may_hide(tail, far) for tail in tails):
            return FarTail("inconclusive", _HEAVY_DRAWS, far.steps)
    steered = setup.has_single_examples and (setup.dynamics.optimizer is None or course.tilt)
    if far.alpha is not None or steered:
        return far
    draws = ENSEMBLES * course.slots * far.steps * course.stride
    return far.up_to(max(int(np.sum(far.log10_probability > -math.log10(draws))), 2))


def _may_hide(draws: InputTail, far: FarTail) -> bool:
    """Whether the draws' own tail may be heavier than the one that was measured."""
    if far.alpha_low is not None:
        return draws.heaviest.index < far.alpha_low
    return draws.lightest.limit < math.inf or draws.lightest.index < _HEAVY


def _index(directions: Directions, further: float) -> float:
    return min((walk.index for walk in directions.walks(further)), default=math.inf)


def _last_slope(far: FarTail) -> float:
    """Over the last third of the curve's levels, less four standard errors."""
    level, probability = far.log10_level, far.log10_probability
    start = level[-1] - (level[-1] - level[0]) / 3
    fall = np.interp(start, level, probability) - probability[-1]
    return float((fall - 4 * far.log10_probability_error[-1]) / (level[-1] - start))
