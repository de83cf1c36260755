"""A model's recursion, split into the parts that SGD never mixes.

A direction that every example's Hessian leaves in place, as a one-hot feature's does, follows a
scalar recursion and is solved exactly. All the others go to the particles together.
"""

import numpy as np

from relutail.curvature.pool import Pool
from relutail.curvature.second_moment import SecondMoment
from relutail.curvature.sketch import Projected
from relutail.theory.critical import Critical
from relutail.theory.linear_walk import LinearWalk, Moments, distinct
from relutail.theory.roots import Part
from relutail.theory.scalar import Law, ScalarPart
from relutail.theory.size_bias import EVERY_POWER, FEW_POWERS, Score

# A direction is invariant if the squares that leave it are under this share of those that stay,
# or are no more than float32's round-off of the whole Hessians.
_COUPLING, _ROUND_OFF = 1e-7, 1e-12
_CANDIDATES = 6  # examples with each score, along whose top directions particles may be started
_SCORED = 3  # of those directions, the sharpest get a score of their own


def scalar_directions(
    moment: SecondMoment, rng: np.random.Generator
) -> tuple[list[Law], SecondMoment | None]:
    """The law of the examples' curvature along each invariant direction; and what is left."""
    (inside, _, _, count), modes, decay = moment.projected, moment.modes, moment.setting.decay
    if moment.bath or (moment.curvatures != moment.values + decay).any():
        return [], moment
    # An invariant direction is an eigenvector of every combination of the Hessians, and a random
    # one has no repeated eigenvalue by chance.
    mixed = np.einsum("n,nab->ab", rng.exponential(size=len(inside)), inside, dtype=float)
    vectors = modes @ np.linalg.eigh(modes.T @ mixed @ modes)[1]
    single, own, leaving = vectors.astype(np.float32), [], np.zeros(vectors.shape[1])
    for start in range(0, len(inside), 256):
        images = inside[start : start + 256] @ single
        own.append(np.einsum("nab,ab->nb", images, single))
        images -= own[-1][:, None] * single
        leaving += np.einsum("nab,nab->b", images, images)
    curvatures = np.concatenate(own).T
    staying = np.square(curvatures, dtype=float).sum(axis=1)
    invariant = leaving <= _COUPLING * staying + _ROUND_OFF * (staying + leaving).sum()
    if not invariant.any():
        return [], moment
    laws = [Law.of(np.pad(own, (0, count - len(own)))) for own in curvatures[invariant]]
    # Flat directions are all alike, so one stands for the rest.
    is_flat = staying[invariant] <= _ROUND_OFF * staying.sum()
    laws = [law for law, flat in zip(laws, is_flat, strict=True) if not flat]
    laws += [Law.of(np.zeros(1))] * bool(is_flat.any() and decay)
    if invariant.all():
        return laws, None
    rest = single[:, ~invariant]
    return laws, SecondMoment(Projected.exactly(rest.T @ (inside @ rest), count), moment.setting)


def scalar_parts(laws: list[Law], moment: SecondMoment, b: int) -> list[ScalarPart]:
    """The least stable come first, so that the others can be ruled out cheaply."""
    parts = [ScalarPart([law], b, moment.setting.decay, moment.setting.momentum) for law in laws]
    return sorted(parts, key=lambda part: part.lr_infinite_variance)


def particle_parts(
    moment: SecondMoment, critical: Critical, b: int, effort: float, seed: int
) -> list[Part]:
    """For a model with no bath."""
    (inside, _, _, count), modes = moment.projected, moment.modes.astype(np.float32)
    r, beta = modes.shape[1], moment.setting.momentum
    singles = np.zeros((len(inside) + 1, r, r), np.float32)  # the last is for those not listed
    singles[:-1] = modes.T @ (inside @ modes)
    listed = np.minimum(np.arange(count), len(inside))

    # A sharp example can make a long leap. One of high leverage has a direction nearly to itself.
    whiten = moment.curvatures.astype(np.float32) ** -0.5
    sizes = np.sqrt(np.einsum("nab,nab->n", singles, singles))
    leverages = np.sqrt(np.einsum("nab,nab,ab->n", singles, singles, np.outer(whiten, whiten) ** 2))
    sharp, rare = (singles[np.argsort(-score)[:_CANDIDATES]] for score in (sizes, leverages))
    sharp = distinct(np.linalg.eigh(sharp)[1][:, :, -1])
    rare = np.linalg.eigh(whiten[:, None] * rare * whiten)[1][:, :, -1] * whiten
    ends = np.eye(r)[[moment.curvatures.argmin(), moment.curvatures.argmax()]]
    directions = distinct(np.vstack([ends, rare, sharp]))
    scores = [Score(sizes[listed], EVERY_POWER), Score(leverages[listed], FEW_POWERS)]
    for u in sharp[1 : 1 + _SCORED]:
        scores.append(Score(np.linalg.norm(singles @ u, axis=1)[listed], FEW_POWERS[2:]))
    scores = [score._replace(values=score.values.astype(float)) for score in scores]

    singles += np.diag(moment.curvatures - moment.values).astype(np.float32)
    along = [
        ScalarPart([Law.of((singles @ u @ u)[listed])], b, 0.0, beta)
        for u in directions.astype(np.float32)
    ]
    pool = Pool(singles, listed, scores, b, effort, np.random.default_rng([seed, b]))
    moments = Moments(moment.curvatures, moment.noise, critical, b, beta, exact=True)
    return LinearWalk(moments, pool, effort).parts(directions, along, seed)
