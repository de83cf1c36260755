"""What may be said of a tail that single rare inputs can set.

No sample holds the rarest draws, so its slope can only be too steep, by an amount that its own
scatter does not show. The particles of `predict` allow for those draws, and so measure that bias.
If the inputs' norm has a power tail of index ν, the error has one with α < ν/2 at any step size.
"""

import math

from relutail.diagnosis.tail import Tail
from relutail.ensemble.reading import WIDEST_MARGIN
from relutail.gate import input_sample, optimizers
from relutail.gate.inputs import input_law, may_have_rare_draws
from relutail.gate.options import Cell
from relutail.theory.input_tail import input_tail
from relutail.theory.prediction import Prediction

_UNSEEN = "Inputs too rare to have been drawn often enough may set the index, so none is given."


def rare_draws_matter(cell: Cell) -> bool:
    """Whether one input may be far larger than the usual ones, and move the weights as far."""
    bounded = cell.uses_optax and optimizers.is_among(cell.optimizer, optimizers.BOUNDED_STEPS)
    return may_have_rare_draws(cell.inputs) and cell.clip is None and not bounded


def allowing_for_rare_draws(
    tail: Tail, cell: Cell, theory: Prediction, shared_sample: bool = False
) -> Tail:
    """`tail`, with the bias in its interval; or `inconclusive`, if that leaves nothing of it.

    The error of a `shared_sample`, which every ensemble drew from, is such a bias too.
    """
    if not rare_draws_matter(cell) or tail.verdict not in ("power-law", "no-power-law"):
        return tail
    least, most = _inputs_index(cell)
    known = ""
    if math.isfinite(most) and not cell.uses_optax:
        known = f" Their own power tail gives the error one, with α below about {most / 2:.2g}."
    withheld = Tail("inconclusive", _UNSEEN + known)
    if tail.verdict == "no-power-law":
        return withheld if math.isfinite(most) or theory.alpha else tail

    alpha, low, high = tail.alpha_tail, tail.alpha_tail_low, tail.alpha_tail_high
    assert alpha is not None and low is not None
    # From ν/4 on, a draw's share in the moment of order α has no variance to measure.
    unsure = (high := high or math.inf) > least / 4 or shared_sample
    if theory.alpha is None:
        return withheld if unsure or (theory.alpha_above or 0) > high else tail
    if not unsure and low <= theory.alpha <= high:
        return tail
    margin = 2 * (theory.alpha_error or 0)
    low, high = min(low, theory.alpha - margin), max(high, theory.alpha + margin)
    if max(alpha - low, high - alpha) > WIDEST_MARGIN * alpha or alpha > most / 2:
        return withheld
    return tail._replace(alpha_tail_low=low, alpha_tail_high=high)


def _inputs_index(cell: Cell) -> tuple[float, float]:
    """The least and the most that ν may be."""
    if isinstance(cell.inputs, str):
        return (input_law(cell.inputs).tail_index,) * 2
    found = input_tail(input_sample.norms(cell))
    return (math.inf, math.inf) if found is None else (found.heaviest.index, found.lightest.limit)
