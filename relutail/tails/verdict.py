"""Is the tail a power law? One word, and one sentence of reason."""

import math

from relutail.tails import straightness
from relutail.tails.averaging import Average
from relutail.tails.sample import FEWEST_VALUES, Sample

POWER_LAW, NO_POWER_LAW, INCONCLUSIVE = "power-law", "no-power-law", "inconclusive"
SMOOTH = NO_POWER_LAW, "The series is a smooth curve. With no noise about it, it has no tail."
# The odds are among the laws tried, and the true law may be none of them: no more is ever quoted.
_DECISIVE_ODDS = 20


def judge(sample: Sample, average: Average | None) -> tuple[str, str]:
    """The verdict and its reason. `average` is None where the sample was too poor to fit."""
    verdict, reason = _unfitted(sample) if average is None else _fitted(sample, average)
    if sample.clipped:
        pile = (
            f"A pile-up at {sample.pile_up:.6g} hides the top {sample.clipped:,} values, "
            "which look clipped"
        )
        # What was cut off may be anything, so a power law can only be said of the rest.
        verdict = INCONCLUSIVE if verdict == POWER_LAW else verdict
        return verdict, f"{pile}; below it, {reason}."
    return verdict, f"{reason[0].upper()}{reason[1:]}."


def _unfitted(sample: Sample) -> tuple[str, str]:
    size = sample.size - sample.clipped
    if sample.n > 1 and len(sample.cuts) == 0 and size in (0, sample.n):
        return INCONCLUSIVE, "the magnitudes are constant, so there is no tail to measure"
    independent = int(size / sample.inflation(0))
    if independent < FEWEST_VALUES:
        held = f"{size} other than zero" if independent == size else f"{independent} independent"
        return INCONCLUSIVE, (
            f"too few values to judge a tail: {held}, where at least {FEWEST_VALUES} are needed"
        )
    return INCONCLUSIVE, "there are too few distinct values to judge a tail"


def _fitted(sample: Sample, average: Average) -> tuple[str, str]:
    decisive = f"over {_DECISIVE_ODDS} to 1"
    if average.log_odds > math.log(_DECISIVE_ODDS):
        favoured = f"among the laws tried, a power tail is favoured by {decisive}"
        if sample.clipped:
            return POWER_LAW, favoured
        if doubt := straightness.doubt(sample):
            return INCONCLUSIVE, f"a power tail fits best among the laws tried, but {doubt}"
        return POWER_LAW, f"the largest values fall off as a power, and {favoured}"
    if average.log_odds < -math.log(_DECISIVE_ODDS):
        return NO_POWER_LAW, (
            "no power law is visible in this sample: among the laws tried, a lighter tail, "
            f"such as {average.rival}, is favoured by {decisive}"
        )
    return INCONCLUSIVE, (
        f"this sample cannot tell a power tail from a lighter one, such as {average.rival}"
    )
