"""The theory needs a batch's Hessian to be the mean of its examples'. This refuses other losses.

Values and gradients cannot tell, since at an exact fit they are all zero: curvature is compared.
"""

import numpy as np

from relutail.adapters.model import Model, cause_of
from relutail.adapters.products import Products
from relutail.checks import InputError

TRIAL_BATCH = 32
_NO_DROPOUT = "Turn it off, as model.eval() does."
_MIXES = (
    "The loss is not a mean over examples: a batch's curvature differs from the mean of its "
    "examples' own. BatchNorm in training mode does this (use its running statistics), and so "
    "does a mean over tokens or weighted classes (divide by a constant times the batch size), or "
    "a comparison of shapes (n,) and (n, 1)."
)


def draws_at_random(model: Model) -> bool:
    """Whether each example draws numbers of its own, as dropout does. Other draws are refused."""
    if model.batch_norm_remedy:
        raise InputError(
            "BatchNorm is in training mode, so a batch's curvature is not the mean of its "
            f"examples': {model.batch_norm_remedy}."
        )
    half, whole = (
        model.randomness(np.arange(size, dtype=np.int32) % model.examples)
        for size in (TRIAL_BATCH // 2, TRIAL_BATCH)
    )
    if whole.fixed or whole.outside:
        raise InputError(
            "The loss draws random numbers from a key of its own, or from NumPy or Python. Draw "
            "them with PyTorch, or in JAX from the key of loss(params, batch, key)."
        )
    if whole.draws != 2 * half.draws:
        raise InputError(
            "The loss draws random numbers that a whole batch shares, as weight noise and layer "
            f"dropping do, so its examples are not independent. {_NO_DROPOUT}"
        )
    return bool(whole.draws)


def check_mean(products: Products, random: bool, rng: np.random.Generator) -> None:
    model = products.model
    vector = rng.standard_normal(model.size).astype(products.dtype)
    first, second = rng.integers(model.examples, size=(2, TRIAL_BATCH), dtype=np.int32)
    tolerance = 0.003 + 8 * model.epsilon

    def together(rows: np.ndarray) -> np.ndarray:
        return model.hessian_products(rows, vector[None], 0)[0].astype(float)

    def apart(rows: np.ndarray) -> np.ndarray:
        size = products.chunk_size(model.examples)
        return np.asarray(sum(products.sums(rows, products.put(vector), size)), float) / len(rows)

    try:
        if random:
            # Masks go by position, so swapping halves between two batches keeps the sum.
            swap = np.arange(TRIAL_BATCH) % 2 == 0
            one = together(first) + together(second)
            other = together(np.where(swap, first, second)) + together(
                np.where(swap, second, first)
            )
            fresh = first + model.examples * np.arange(TRIAL_BATCH, dtype=np.int32)
            ratio = np.linalg.norm(together(first)) / (np.linalg.norm(apart(fresh)) or np.inf)
            is_sum = ratio > TRIAL_BATCH / 4
        else:
            one, other = together(first), apart(first)
            is_sum = other.any() and _close(one, TRIAL_BATCH * other, tolerance)
    except InputError:
        raise
    except Exception as error:  # the user's code may fail in any way
        raise InputError(
            f"The loss's second derivative failed, on a batch or on one example ({cause_of(error)})"
            ". It must be twice differentiable, and take a batch of one: BatchNorm must use its "
            "running statistics, and squeeze() must name its axis."
        ) from error
    if is_sum:
        raise InputError(
            "The loss is a sum over the batch, and must be a mean. Divide it by the batch size, "
            "and multiply lr by b."
        )
    if np.isfinite(one).all() and not _close(one, other, tolerance):
        raise InputError(_MIXES)


def _close(one: np.ndarray, other: np.ndarray, tolerance: float) -> bool:
    return bool(np.linalg.norm(one - other) <= tolerance * np.linalg.norm(one))
