"""Evidence for a power tail that needs no list of laws: the largest values alone.

Far out, any law is generalised Pareto with some shape ξ, and the tail is a power if ξ > 0. The
moment estimator gives ξ whatever the body is. It does not suppose that ξ > 0, as Hill's does.
"""

from dataclasses import replace

import numpy as np
from scipy import special

from relutail.tails import thresholded
from relutail.tails.sample import Sample

# How many of the largest values are used, in units of √n: two tips, the top, and wider tops.
_TIPS, _TOP, _WIDER = (0.25, 0.4), 1.5, (2, 3, 4.5, 6, 9, 14, 20)
_LEAST_UNIT = 28  # independent values; the estimator reads far too low on a handful
_LIGHT_SHAPE = 0.08  # what a light tail such as the lognormal may still show, at these heights
# In standard errors:
_ABOVE_LIGHT, _WIDER_ABOVE_LIGHT, _STRAIGHT = 1.7, 2.5, 2.5
_TIP_ABOVE_ZERO, _TIP_BELOW_TOP = 0.3, 1.25
_GAP = 6  # times its mean; under a power tail, one spacing in 400 is wider


def doubt(sample: Sample) -> str | None:
    """Why the largest values do not bear out a power tail, or None if they do."""
    # One stray value is enough to give any sample a large ξ.
    if (strays := _above_a_gap(sample)) and _doubt(_without(sample, strays)):
        if strays == 1:
            return "that rests on the largest value, which stands apart from the rest"
        return f"that rests on the largest {strays:,} values, which stand apart from the rest"
    return _doubt(sample)


def _above_a_gap(sample: Sample) -> int:
    """How many values lie above a gap that the spacings below them cannot explain, if few do."""
    inflation = float(sample.inflation(0))
    most = min(_LEAST_UNIT * inflation, sample.size / 3)
    cuts = sample.cuts[: np.searchsorted(sample.cuts, 2 * most) + 1]
    if len(cuts) < 3:
        return 0
    # In log, each gap has the mean ξ × its depth.
    gap, depth = -np.diff(sample.log(cuts - 1)), np.diff(special.digamma(cuts))
    below = np.cumsum((gap / depth)[::-1])[::-1][1:] / np.arange(len(gap) - 1, 0, -1)
    wide = (gap / depth)[:-1] > _GAP * inflation * below
    return int(cuts[:-2][wide & (cuts[:-2] < most)].max(initial=0))


def _without(sample: Sample, largest: int) -> Sample:
    rest = slice(sample.entry(largest), None)
    counts = None if sample.counts is None else sample.counts[rest]
    return replace(sample, magnitudes=sample.magnitudes[rest], counts=counts)


def _doubt(sample: Sample) -> str | None:
    inflation = float(sample.inflation(0))
    unit = max(np.sqrt(sample.size * inflation), _LEAST_UNIT * inflation)
    wanted = np.minimum(unit * np.array([*_TIPS, _TOP, *_WIDER]), 0.6 * sample.size)
    k = np.array([sample.nearest_cut(each) for each in wanted])
    with np.errstate(divide="ignore", invalid="ignore"):  # ties give NaN, which passes no test
        shape, _ = thresholded.moment(sample, k)
    hill, _ = thresholded.hill(sample, k)
    independent = k / sample.inflation(k)
    root, top = np.sqrt(independent), len(_TIPS)

    above_light = (shape - _LIGHT_SHAPE) * root
    # A wider top counts only as far as the log-log plot is straight, where the two estimates agree.
    straight = np.logical_and.accumulate(np.abs(hill - shape) * root < _STRAIGHT)
    clear = straight & (above_light > _WIDER_ABOVE_LIGHT)
    if not (above_light[top] > _ABOVE_LIGHT or clear[top + 1 :].any()):
        return f"the largest {k[top]:,} values alone could be those of a lighter tail"

    if clear[-1]:  # so long a straight line outweighs a handful of values
        return None
    # In a mixture of light laws the top straddles two of them, and the tip lies within one.
    error = np.sqrt((1 + shape[top] ** 2) * np.abs(1 / independent - 1 / independent[top]))
    falls = (shape * root < _TIP_ABOVE_ZERO) & (shape[top] - shape > _TIP_BELOW_TOP * error)
    for tip in np.flatnonzero(falls[:top])[:1]:
        return f"the largest {k[tip]:,} values fall off faster than those below them"
    return None
