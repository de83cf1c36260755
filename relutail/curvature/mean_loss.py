"""The theory needs a batch's Hessian to be the mean of its examples'. This refuses other losses.

Values and gradients cannot tell, since at an exact fit they are all zero: curvature is compared.
"""

import numpy as np

from relutail.adapters.model import Model, cause_of
from relutail.adapters.products import Products, chunks
from relutail.checks import InputError

TRIAL_BATCH = 32
_FEWEST_WITH_DROPOUT = 8  # examples, below which the masks' noise would hide a sum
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
    b = model.batch_size(TRIAL_BATCH)
    half, whole = (
        model.randomness(np.arange(size, dtype=np.int32) % model.examples) for size in (b // 2, b)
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
    """On random batches that between them hold every example."""
    model = products.model
    b = max(model.batch_size(TRIAL_BATCH), _FEWEST_WITH_DROPOUT * random)
    vector = rng.standard_normal(model.size).astype(products.dtype)
    first, second = rng.integers(model.examples, size=(2, b), dtype=np.int32)
    tolerance = 0.003 + 8 * model.epsilon

    def together(rows: np.ndarray) -> np.ndarray:
        return model.hessian_products(rows, vector[None], 0)[0].astype(float)

    def apart(rows: np.ndarray) -> np.ndarray:
        size = min(products.chunk_size(model.examples), b)
        return np.asarray(sum(products.sums(rows, products.put(vector), size)), float) / len(rows)

    def both_ways(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not random:
            return together(rows), apart(rows)
        # Masks go by position, so swapping halves between two batches keeps the sum.
        swap = np.arange(b) % 2 == 0
        swapped = np.where(swap, rows, second), np.where(swap, second, rows)
        return together(rows) + together(second), together(swapped[0]) + together(swapped[1])

    def fits_everywhere() -> bool:
        order = np.random.default_rng(0).permutation(model.examples).astype(np.int32)
        pairs = (both_ways(rows) for rows, _ in chunks(order, b))
        error, size = np.transpose([(np.linalg.norm(u - v), np.linalg.norm(u)) for u, v in pairs])
        # Looser than the first batch's, since among so many, round-off flips a few ReLUs.
        usual = np.sqrt(np.mean(size**2))
        return not (
            np.sqrt(np.mean(error**2)) > (0.01 + tolerance) * usual
            or (error > (0.1 + tolerance) * np.maximum(size, usual)).any()
        )

    try:
        one, other = both_ways(first)
        if random:
            fresh = first + model.examples * np.arange(b, dtype=np.int32)
            ratio = np.linalg.norm(together(first)) / (np.linalg.norm(apart(fresh)) or np.inf)
            is_sum = ratio > b / 4
        else:
            is_sum = other.any() and _close(one, b * other, tolerance)
        mixes = np.isfinite(one).all() and not (_close(one, other, tolerance) and fits_everywhere())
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
    if mixes:
        raise InputError(_MIXES)


def _close(one: np.ndarray, other: np.ndarray, tolerance: float) -> bool:
    return bool(np.linalg.norm(one - other) <= tolerance * np.linalg.norm(one))
