"""The step size at which the variance of linearised SGD becomes infinite, with no sampling.

In H's eigenvectors a stationary covariance Σ has (A / η + B) ∘ Σ = N(Σ) / b, where
N(Σ) = mean Hᵢ Σ Hᵢ − H Σ H is the batches' noise, and A and B come from the eigenvalues and the
momentum. So 1 / η is the top eigenvalue of a symmetric problem (Mulayoff and Michaeli 2024, for
plain SGD). Σ is free on the directions kept, and a multiple of the identity on all the others,
the *bath*.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy

Noise = Callable[[np.ndarray], np.ndarray]  # Σ → N(Σ)


class Critical(NamedTuple):
    lr: float
    shape: np.ndarray  # Σ, on the modes
    bath: float  # and its variance in each other direction


class Bath(NamedTuple):
    trace: float
    size: float  # in effect: so many directions, each of curvature trace / size
    leak: np.ndarray  # the covariance of V Hᵢ Q, summed over Q
    noise: float  # the variance of Q Hᵢ Q, summed likewise


def critical(
    curvatures: np.ndarray,
    noise_of: Noise,
    b: int,
    beta: float,
    bath: Bath | None = None,
    decay: float = 0.0,
) -> Critical:
    """`curvatures` are H's eigenvalues with the weight decay. `decay` is added to the bath's."""
    r = len(curvatures)
    one, other = (grid.ravel() for grid in np.meshgrid(curvatures, curvatures))
    if bath:
        level = bath.trace / bath.size + decay
        one, other = np.append(one, level), np.append(other, level)
    weights = ((1 - beta) * (one + other)) ** -0.5
    offsets = (beta * (one - other) ** 2 - (1 - beta) ** 2 * one * other) / (1 - beta**2)

    def apply(vector: np.ndarray) -> np.ndarray:
        given = weights * vector.ravel()
        shape = given[: r * r].reshape(r, r)
        noise = noise_of((shape + shape.T) / 2)
        if bath:
            own = np.vdot(bath.leak, shape) + given[-1] * bath.noise / bath.size**0.5
            noise = np.append(noise + given[-1] * bath.leak / bath.size**0.5, own / bath.size**0.5)
        return weights * (noise.ravel() / b - offsets * given)

    start = np.append(np.eye(r), [bath.size**0.5] if bath else []) / weights
    if len(start) <= 16:
        values, vectors = np.linalg.eigh([apply(unit) for unit in np.eye(len(start))])
        # Of several that tie, take the one nearest the identity, as Lanczos's method does.
        tied = vectors[:, values >= (1 - 1e-6) * values[-1]]
        vectors = tied @ tied.T @ start[:, None]
    else:
        operator = scipy.sparse.linalg.LinearOperator((len(start),) * 2, apply, dtype=float)
        values, vectors = scipy.sparse.linalg.eigsh(
            operator, 1, which="LA", v0=start, ncv=12, tol=2e-4
        )
    found = weights * vectors[:, -1] * (1 if vectors[:, -1] @ start >= 0 else -1)
    shape = found[: r * r].reshape(r, r)
    variance = max(found[-1], 0) / bath.size**0.5 if bath else 0.0
    return Critical(1 / values[-1], (shape + shape.T) / 2, variance)


def square_root(shape: np.ndarray) -> np.ndarray:
    """R with Rᵀ R the positive part of `shape`."""
    values, vectors = np.linalg.eigh(shape)
    return (vectors * np.sqrt(values.clip(0))).T
