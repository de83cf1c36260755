"""Is the tail a power law? One word, and one sentence of reason."""

import math

from relutail.tails.averaging import Average
from relutail.tails.sample import FEWEST_VALUES, Sample

POWER_LAW, NO_POWER_LAW, INCONCLUSIVE = "power-law", "no-power-law", "inconclusive"
_DECISIVE_ODDS = 20


def judge(sample: Sample, average: Average | None) -> tuple[str, str]:
    """The verdict and its reason. `average` is None where the sample was too poor to fit."""
    verdict, reason = _unfitted(sample) if average is None else _fitted(average)
    if sample.clipped:
        level = sample.magnitudes[sample.clipped - 1]
        pile = (
            f"A pile-up at {level:.6g} hides the top {sample.clipped:,} values, which look clipped"
        )
        # What was cut off may be anything, so a power law can only be said of the rest.
        verdict = INCONCLUSIVE if verdict == POWER_LAW else verdict
        return verdict, f"{pile}; below it, {reason}."
    return verdict, f"{reason[0].upper()}{reason[1:]}."


def _unfitted(sample: Sample) -> tuple[str, str]:
    size = len(sample.magnitudes) - sample.clipped
    if len(sample.rows) > 1 and len(sample.cuts) == 0 and size in (0, len(sample.rows)):
        return INCONCLUSIVE, "the magnitudes are constant, so there is no tail to measure"
    if size < FEWEST_VALUES:
        return INCONCLUSIVE, (
            f"too few values to judge a tail: {size} other than zero, "
            f"where at least {FEWEST_VALUES} are needed"
        )
    return INCONCLUSIVE, "there are too few distinct values to judge a tail"


def _fitted(average: Average) -> tuple[str, str]:
    odds = _odds(abs(average.log_odds))
    if average.log_odds > math.log(_DECISIVE_ODDS):
        return POWER_LAW, (
            f"a power tail is favoured by {odds} over lighter tails, "
            f"of which the closest is {average.rival}"
        )
    if average.log_odds < -math.log(_DECISIVE_ODDS):
        return NO_POWER_LAW, (
            f"no power law is visible in this sample: a lighter tail, such as {average.rival}, "
            f"is favoured by {odds}"
        )
    side = "for" if average.log_odds > 0 else "against"
    balance = "about even" if odds == "1 to 1" else f"only {odds} {side} a power tail"
    return INCONCLUSIVE, (
        f"this sample cannot tell a power tail from a lighter one, such as {average.rival}: "
        f"the odds are {balance}"
    )


def _odds(log_odds: float) -> str:
    return "over 1,000 to 1" if log_odds > math.log(1000) else f"{math.exp(log_odds):.0f} to 1"
