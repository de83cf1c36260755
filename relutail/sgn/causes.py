"""Why a minibatch's gradient cannot be made from its examples' gradients, and what to do."""

from collections.abc import Callable

import numpy as np

from relutail.adapters.model import Model, Randomness, cause_of
from relutail.checks import InputError
from relutail.sgn.round_off import RoundOff

FIXED_DRAWS = (
    "The loss draws random numbers that are the same in every call, so dropout would have one mask "
    "for every batch. Give a JAX loss a third argument and draw from that key; in PyTorch, do not "
    "seed inside the loss."
)
ROUND_OFF = (
    "round-off keeps a batch's gradient from being the mean of its examples' gradients, as at an "
    "exact fit or in a deep 16-bit network"
)
_WEIGHTED = (
    "as a mean over all unpadded tokens does, or one with class weights",
    "average within each example, and then over the examples",
)


class NotAMean(InputError):
    def __init__(self, cause: str, remedy: str) -> None:
        self.cause, self.remedy = cause, remedy
        super().__init__(
            f"The per-example method would be wrong here: {cause}. Either {remedy}, or pass "
            'method="minibatch", which takes the loss as it is.'
        )

    def __reduce__(self) -> tuple:
        """So that it can come back from a worker process."""
        return type(self), (self.cause, self.remedy)


def of_failure(model: Model, error: Exception) -> NotAMean:
    return _batch_norm(model) or NotAMean(
        f"the loss fails on a batch of one example, or of some other size ({cause_of(error)})",
        "write it for any batch size (a bare squeeze() drops the batch's axis, so name the axis)",
    )


def of_misfit(
    model: Model,
    rows: np.ndarray,
    together: np.ndarray,
    apart: np.ndarray,
    round_off: Callable[[], RoundOff],
) -> NotAMean:
    """`together` is the gradient of these `rows`, and `apart` has each one's."""
    if known := _batch_norm(model):
        return known
    if model.randomness(rows).fixed:
        return NotAMean(
            "the loss draws random numbers, as for dropout, that are the same in every call",
            "draw them afresh (a JAX loss with a third argument is given a key)",
        )
    if not np.isfinite(apart).all():
        return not_finite_alone(model)

    def explains(guess: np.ndarray, scale: np.ndarray) -> bool:
        return bool(np.linalg.norm(together - guess) <= 0.1 * np.linalg.norm(scale))

    misfit = together - apart.mean(axis=0)
    if explains(apart.sum(axis=0), misfit):
        return a_sum()
    if round_off().explains(misfit, len(rows)):
        return NotAMean(ROUND_OFF, "probe in a wider float type")
    # With too few parameters, any gradient is some weighted sum of the others.
    if apart.shape[1] >= 2 * len(apart):
        weights = np.linalg.lstsq(apart.T, together, rcond=None)[0]
        if explains(weights @ apart, misfit):
            return NotAMean(
                f"the loss weights its examples unequally, {_WEIGHTED[0]}", _WEIGHTED[1]
            )
    return _coupled()


def of_swap(model: Model, pair: np.ndarray, swapped: np.ndarray) -> NotAMean:
    if len({model.randomness(rows).draws for rows in (*pair, *swapped)}) > 1:
        return _batch_norm(model) or NotAMean(
            "it cannot be checked, since the batches' dropout masks differ in shape",
            "pad all the examples to one length",
        )
    return _batch_norm(model) or _coupled()


def shared_draws(found: Randomness) -> NotAMean:
    if found.outside:
        return NotAMean(
            "the loss draws from a generator of its own, or NumPy's or Python's, and a batch's "
            "examples may share those numbers",
            "draw with PyTorch's default generator",
        )
    return NotAMean(
        "a batch's examples share random numbers, such as one dropout mask, a dropped layer or "
        "mixup's weight",
        "draw for each example separately",
    )


def a_sum() -> NotAMean:
    return NotAMean("the loss is a sum over the batch", "make it a mean")


def not_finite_alone(model: Model) -> NotAMean:
    return _batch_norm(model) or NotAMean(
        "some example's gradient is finite in a batch and not alone, as when it is all padding",
        "leave such examples out",
    )


def _batch_norm(model: Model) -> NotAMean | None:
    cause = "BatchNorm is in training mode, so examples affect each other"
    return NotAMean(cause, model.batch_norm_remedy) if model.batch_norm_remedy else None


def _coupled() -> NotAMean:
    return NotAMean(
        "a batch's gradient is not the mean of its examples' gradients. Examples may affect each "
        "other, as under BatchNorm in training mode or a contrastive loss; or the loss may weight "
        f"them unequally, {_WEIGHTED[0]}",
        f"freeze BatchNorm, or {_WEIGHTED[1]}",
    )
