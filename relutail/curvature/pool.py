"""Batches' Hessians for the particles, made once, so that a step costs the same for any b."""

import math

import numpy as np

from relutail.curvature.second_moment import SecondMoment

_MOST_BIAS = 0.2  # the share of draws that may be spent on the sharpest batches
_BIASED_DRAWS = 2**14


class Pool:
    def __init__(
        self, moment: SecondMoment, b: int, numbers: int, rng: np.random.Generator
    ) -> None:
        self._hessians, self._beta = (
            _batch_hessians(moment, b, numbers, rng),
            moment.setting.momentum,
        )
        self.size, self._mean_sharpness = len(self._hessians), moment.curvatures.max()
        vectors = np.ones((self.size, 1, len(moment.values)), np.float32)
        for _ in range(4):  # the power method: a rough answer serves
            vectors = vectors @ self._hessians
            sharpness = np.linalg.norm(vectors, axis=2, keepdims=True)
            vectors /= sharpness + 1e-30
        self._sharpness = sharpness.ravel().astype(float)
        self._shuffle = rng.permutation(_BIASED_DRAWS)
        self.aim(0.0, 0.0)

    def aim(self, lr: float, s: float) -> None:
        """A moment above the second often rests on runs of a few sharp batches. Draw those more
        often, in proportion to the most that they can weigh."""
        self._bias = 0.0
        if s <= 2:
            return
        usual = np.minimum(self._sharpness, self._mean_sharpness)
        gains = lr * (usual / (1 + self._beta) + (self._sharpness - usual) / (1 - self._beta)) - 1
        excess = gains.clip(1, 1e6) ** s - 1
        if excess.any():
            self._bias = min(s - 2, 1) * min(2 * excess.mean(), _MOST_BIAS)
            edges = np.cumsum(excess) / excess.sum() * _BIASED_DRAWS
            favoured = np.searchsorted(edges, np.arange(_BIASED_DRAWS) + 0.5)
            self._favoured = favoured[self._shuffle]
            self._favour = np.bincount(favoured, minlength=self.size) * (self.size / _BIASED_DRAWS)

    def times(self, errors: np.ndarray, offset: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Each group of `errors` (groups, particles, modes) times a Hessian; and the groups' odds,
        if they are not all 1."""
        biased = math.ceil(self._bias * len(errors))
        plain, start = len(errors) - biased, offset % self.size
        # Wrap round, or the ends of the pool would be drawn less often.
        first = min(plain, self.size - start)
        pulled = np.empty_like(errors)
        np.matmul(errors[:first], self._hessians[start : start + first], out=pulled[:first])
        np.matmul(errors[first:plain], self._hessians[: plain - first], out=pulled[first:plain])
        if not biased:
            return pulled, None
        favoured = self._favoured[(offset // self.size + np.arange(biased)) % _BIASED_DRAWS]
        np.matmul(errors[plain:], self._hessians[favoured], out=pulled[plain:])
        places = np.append((start + np.arange(plain)) % self.size, favoured)
        return pulled, len(errors) / (plain + biased * self._favour[places])


def _batch_hessians(
    moment: SecondMoment, b: int, numbers: int, rng: np.random.Generator
) -> np.ndarray:
    """On the modes. Every example occurs equally often.

    Adding a pool to a shuffled copy of itself doubles its batch size, so the cost is log b.
    """
    (inside, _, _, count), modes = moment.projected, moment.modes.astype(np.float32)
    r = modes.shape[1]
    singles = np.zeros((len(inside) + 1, r, r), np.float32)  # the last is for those not listed
    singles[:-1] = modes.T @ (inside @ modes)
    singles += np.diag(moment.curvatures - moment.values).astype(np.float32)
    size = count * math.ceil(np.clip(numbers / r**2, 2048 if r > 16 else 16384, 2**18) / count)

    def drawn() -> np.ndarray:
        return singles[np.minimum(rng.permutation(size) % count, len(inside))]

    pool = drawn()
    for bit in f"{b:b}"[1:]:
        pool += pool[rng.permutation(size)]
        if bit == "1":
            pool += drawn()
    pool /= b
    return pool
