"""The row of a model's replicas: estimates whole and by layer, the verdict, curves and notes."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np

from relutail import devices
from relutail.diagnosis import divergence
from relutail.diagnosis.drift import drift_remarks
from relutail.diagnosis.far_tail import far_verdict
from relutail.diagnosis.model_health import Health, is_round_off
from relutail.diagnosis.model_tail import judged_norms, plain_tail
from relutail.diagnosis.row import UNSETTLED
from relutail.diagnosis.survival import Curve, survival_of
from relutail.diagnosis.tail import TREND_SCORE, Tail
from relutail.ensemble.reading import FarTail
from relutail.notes import Note
from relutail.replicas.directions import Directions
from relutail.replicas.sample import Sample
from relutail.tails.block_sum import BlockSum, block_sum

_STALLED = Tail(
    "inconclusive",
    "The replicas have stopped moving, but for round-off. Nothing holds the gradient at one scale, "
    "so there is no stationary tail to measure.",
)
_MANY_RETURNED = 0.1
_MAY_BE_STATIONARY = (
    "But {:,} replicas came back from as far out. The run may have a stationary tail that is still "
    "filling, or so heavy that it overflows: more steps, in float64, would tell."
)
_RUNS_AWAY = Note(
    "The run diverges, although few replicas have got far yet: each step multiplies their "
    "error by more than 1 on average. So there is no α. Lower lr.",
    "warning",
)
_GONE = (
    "The gradients are gone in {:,} of {:,} replicas: whole arrays of weights get exactly 0, as "
    "when all of a layer's ReLUs have died. Every figure is of what still moves, and more steps "
    "will not help. If the network died in this run, lower lr."
)
_FINER = "Lower steps, or use float64: jax.enable_x64(True), with float64 params and data."


class Diagnosis(NamedTuple):
    values: dict[str, Any]
    notes: list[Note]
    curve: dict[str, np.ndarray]
    survival: dict[str, Curve]
    layers: dict[str, dict[str, float]]  # each one's block-sum fields


def diagnose(
    sample: Sample, health: Health, far: FarTail | None, directions: Directions
) -> Diagnosis:
    run, curve = sample.run, _curves(sample)
    values: dict[str, Any] = {name: curve[name][-1] for name in ("loss", "log10_gradient_norm")}
    with np.errstate(divide="ignore"):
        error = np.log10(_median(sample.error.sum(axis=1))) / 2
    values |= {"diverged": health.diverged, "log10_error": error}
    judged, trend = judged_norms(sample)
    # A network may diverge only from a place that its replicas never reach.
    if far and far.verdict == divergence.DIVERGED.verdict:
        health = health._replace(runs_away=trend > TREND_SCORE)
        far = replace(far, verdict="inconclusive")
    if health.has_diverged:
        many = health.diverged > divergence.MOST_DIVERGED * run.replicas
        notes = [divergence.NO_ALPHA if many else _RUNS_AWAY]
        if health.returned > _MANY_RETURNED * run.replicas:
            notes.append(Note(_MAY_BE_STATIONARY.format(health.returned), "warning"))
        return Diagnosis(values | divergence.DIVERGED._asdict(), notes, curve, {}, {})

    whole, *layers = _estimates(sample, health)
    if health.stalled:
        tail, warnings = _STALLED, [f"The steps have shrunk to round-off. {_FINER}"]
    elif far is None:
        tail, warnings = plain_tail(judged, trend, directions)
    else:
        tail, warnings = None, [UNSETTLED] * (abs(trend) > TREND_SCORE)
    if health.dead:
        warnings = [_GONE.format(health.dead, run.replicas), *warnings * health.stalled]
    lost = [name for name, one in zip(sample.layers, layers, strict=True) if one is None]
    if whole is None or lost:
        where = f" in {len(lost):,} of {len(layers):,} layers" * (whole is not None)
        warnings.append(f"The replicas differ only by round-off{where}, which is given no α.")
    if health.diverged:
        overflowed = int((~health.finite).sum())
        warnings.append(divergence.diverged_warning(health.diverged, overflowed, run.replicas))
    remarks = drift_remarks(whole, run.replicas, run.k1) if whole else []
    if health.far_out:
        remarks.append(divergence.far_out_remark(health.far_out, run.replicas))

    fields, said = (tail._asdict(), []) if tail else far_verdict(far)  # type: ignore[arg-type]
    return Diagnosis(
        values | (asdict(whole) if whole else {}) | fields,
        [*(Note(text, "warning") for text in warnings), *said, *map(Note, remarks)],
        curve,
        {} if health.stalled else survival_of(judged, far),
        {name: asdict(one) for name, one in zip(sample.layers, layers, strict=True) if one},
    )


def _estimates(sample: Sample, health: Health) -> list[BlockSum | None]:
    """Of the whole, and then of each layer. None stands for round-off."""
    rows = slice(None) if health.finite.all() else health.finite
    k1 = min(sample.run.k1, int(health.finite.sum()) // 2)

    def estimate(layers: slice, columns: slice) -> BlockSum | None:
        if is_round_off(sample, health.finite, layers, columns):
            return None
        return block_sum(sample.average[rows, columns], k1, seed=sample.run.seed)

    if len(sample.layers) == 1:
        return [estimate(slice(None), slice(None))] * 2
    places = [slice(place, place + 1) for place in range(len(sample.layers))]
    with ThreadPoolExecutor(min(2, devices.threads())) as cores:  # each may copy its layer
        return list(
            cores.map(estimate, [slice(None), *places], [slice(None), *sample.layers.values()])
        )


def _curves(sample: Sample) -> dict[str, np.ndarray]:
    log10 = _overflow_last(sample.seen.log_gradient_norm) / math.log(10)
    low, median, high = np.quantile(log10, [0.1, 0.5, 0.9], axis=0, method="lower")
    return {
        "step": sample.records,
        "loss": _median(sample.seen.loss),
        "log10_gradient_norm": median,
        "log10_gradient_norm_low": low,
        "log10_gradient_norm_high": high,
    }


def _median(values: np.ndarray) -> np.ndarray:
    return np.quantile(_overflow_last(values), 0.5, axis=0, method="lower")


def _overflow_last(values: np.ndarray) -> np.ndarray:
    """A replica that overflowed is the largest, not missing."""
    return np.where(np.isnan(values), np.inf, values.astype(float))
