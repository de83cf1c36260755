"""Max-pooling. The gradient of Flax's own takes longer on a CPU than the rest of LeNet."""

import functools

import jax
import jax.numpy as jnp
import numpy as np


def halve(x: jax.Array) -> jax.Array:
    """2×2 max-pooling."""
    n, height, width, channels = x.shape
    rows, columns = height // 2, width // 2
    return _max_of_windows(
        x[:, : 2 * rows, : 2 * columns].reshape(n, rows, 2, columns, 2, channels)
    )


def _maxima_and_winners(windows: jax.Array) -> tuple[jax.Array, jax.Array]:
    a, b, c, d = (windows[:, :, i, :, j] for i in (0, 1) for j in (0, 1))
    best = jnp.maximum(jnp.maximum(a, b), jnp.maximum(c, d))
    return best, jnp.where(a == best, 0, jnp.where(b == best, 1, jnp.where(c == best, 2, 3)))


def _route_to_winners(winners: jax.Array, errors: jax.Array) -> tuple[jax.Array]:
    won = winners[:, :, None, :, None] == np.arange(4).reshape(1, 1, 2, 1, 2, 1)
    return (jnp.where(won, errors[:, :, None, :, None], 0),)


_max_of_windows = jax.custom_vjp(lambda windows: _maxima_and_winners(windows)[0])
_max_of_windows.defvjp(_maxima_and_winners, _route_to_winners)


def overlapping_pool(x: jax.Array) -> jax.Array:
    """3×3 max-pooling with stride 2."""
    for axis in 1, 2:
        last = x.shape[axis] - 2
        shifted = (jax.lax.slice_in_dim(x, i, last + i, 2, axis) for i in range(3))
        x = functools.reduce(jnp.maximum, shifted)
    return x
