"""Weights after a round of importance sampling."""

import jax
import jax.numpy as jnp
from jax import Array

from relutail.ensemble.windows import BINS


def reweighed(height: Array, log_weight: Array, log_ratio: Array) -> Array:
    """One ensemble's log weights, from each slot's likelihood ratio L and its height before.

    Ratios alone would shake the weight of a bin, which has few slots, and the shaking would bend
    the curve. So a slot's L is multiplied by 1 − Σ (Lⱼ − 1) / N, over the others among its bin's
    N. That is independent of the slot's own move and has mean 1, so it adds no bias, and it keeps
    the bin's weight to first order. It needs no clipping while every L is below 1.95.
    """
    own = jnp.clip(height, 0, BINS - 1).astype(jnp.int32)
    # Sums over a mask, since a scatter would add floats in no fixed order.
    in_bin, excess = own[:, None] == jnp.arange(BINS, dtype=jnp.int32), jnp.expm1(log_ratio)
    total, count = jnp.where(in_bin, excess[:, None], 0).sum(axis=0), in_bin.sum(axis=0)
    others = (total[own] - excess) / count[own].astype(jnp.float32)
    log_weight += log_ratio + jnp.log1p(-jnp.minimum(others, 0.95))
    return log_weight - jax.nn.logsumexp(log_weight)
