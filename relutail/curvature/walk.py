"""Linearised SGD on a few directions, as a walk for particles.

A state is (particles, coordinates): the error e and, with momentum, the last step v. Its norm is
the one in which E ‖Az‖² = ‖z‖² for every z at the critical step size. Any norm gives the same
index, and this one takes most of the noise out of the weights.
"""

import math

import numpy as np

from relutail.curvature.pool import Pool
from relutail.curvature.second_moment import Critical, SecondMoment, square_root
from relutail.theory.particles import TIME_BATCHES, Moved

_POOL_NUMBERS = 2**24
_WORK = 2**15  # particles × directions
_SHORTEST, _LONGEST = 400, 1600


class CurvatureWalk:
    def __init__(
        self, moment: SecondMoment, critical: Critical, b: int, effort: float, seed: int
    ) -> None:
        self._beta, self._curvatures = moment.setting.momentum, moment.curvatures
        rng, r = np.random.default_rng([seed, b]), len(moment.values)
        self._pool = Pool(moment, b, int(effort * _POOL_NUMBERS), rng)
        self.pool_size = self._pool.size
        # Reading a matrix costs more than using it, so in many directions particles share one.
        self._sharing = 1 if r <= 16 else 4
        self.particles = 40 * int(np.clip(effort * _WORK / r, 640, 4096 * effort) // 40)

        self._spread, self._critical_lr = square_root(critical.shape), critical.lr
        root = square_root(moment.noise(critical.shape))
        # With a little of H, so that no direction has norm 0.
        self._source = root.T @ root / max(np.square(root).sum(), 1e-300)
        self._source += np.diag(0.02 * self._curvatures / self._curvatures.sum())
        self._moment, self._b = moment, b
        self._normed_at = math.nan

        energy = critical.shape.diagonal().clip(0) * self._curvatures
        rates = 2 * critical.lr * self._curvatures / (1 - self._beta)
        memory = energy @ (1 / rates) / energy.sum() + 1 / (1 - self._beta)
        steps = float(np.clip(12 * memory, _SHORTEST, _LONGEST)) * min(1, 2 * effort)
        self.burn_in = int(steps / 5)
        self.steps = self.burn_in + TIME_BATCHES * math.ceil(0.8 * steps / TIME_BATCHES)
        self.settled = self.steps >= 2 * memory
        self._offsets = rng.integers(2**62, size=self.steps).tolist()
        self._shuffles: dict[int, np.ndarray] = {}
        self._turn = 0

    def start(self, rng: np.random.Generator, lr: float, s: float, count: int) -> np.ndarray:
        self._pool.aim(lr, s)
        if self._normed_at != (stable := min(lr, self._critical_lr)):
            (self._norm, self._noise), self._normed_at = self._norm_and_noise(stable), stable
        self._expected, noise = None, self._noise
        if noise is not None:
            mean = self._mean_step(lr)
            self._expected = mean.T @ self._norm @ mean
            self._expected[: len(noise), : len(noise)] += lr**2 * noise
        normal = rng.standard_normal((count, len(self._curvatures)))
        # The slowest directions hold the Lyapunov exponent until the noise overcomes them.
        slowest = normal * ((self._curvatures.min() / self._curvatures) ** 8).clip(1e-3)
        critical = normal @ self._spread / np.linalg.norm(self._spread) + 1e-3 * slowest
        error = critical if s or lr > self._critical_lr else slowest
        state = np.hstack([error, 0 * error]) if self._beta else error
        return state / np.sqrt(_form(state, self._norm))[:, None]

    def step(self, state: np.ndarray, lr: float, step: int) -> Moved:
        count, r, self._turn = len(state), len(self._curvatures), step
        expected = None if self._expected is None else _form(state, self._expected)
        error = state[:, :r]
        groups = error.astype(np.float32).reshape(-1, self._sharing, r)
        pulled, odds = self._pool.times(groups, self._offsets[step])
        move = np.multiply(pulled.reshape(count, r), lr, dtype=np.float64)
        if self._beta:
            move += self._beta * state[:, r:]
        moved = np.hstack([error - move, move]) if self._beta else error - move
        square = _form(moved, self._norm)
        if (wiped := square < 1e-60).any():  # a step that lands on the minimum leaves no direction
            moved[wiped], square[wiped] = 1e-30 * state[wiped], 1e-60
        return Moved(moved, square, expected, 1.0 if odds is None else odds.repeat(self._sharing))

    def select(self, state: np.ndarray, chosen: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """Shuffled, so that particles do not go on sharing their batches."""
        if (count := len(chosen)) not in self._shuffles:
            rng = np.random.default_rng(count)
            self._shuffles[count] = np.array([rng.permutation(count) for _ in range(37)])
        order = self._shuffles[count][self._turn % 37]
        taken = state.take(chosen[order], axis=0)
        taken *= scale[order, None]
        return taken

    def _mean_step(self, lr: float) -> np.ndarray:
        pull, one = np.diag(lr * self._curvatures), np.eye(len(self._curvatures))
        if not self._beta:
            return one - pull
        return np.block([[one - pull, -self._beta * one], [pull, self._beta * one]])

    def _norm_and_noise(self, lr: float) -> tuple[np.ndarray, np.ndarray | None]:
        """W = Σₜ (Āᵗ)ᵀ N(Σ) Āᵗ; and what the batches' noise adds to E ‖Az‖², for η = 1."""
        r, full_batch = len(self._curvatures), 2 * (1 + self._beta) / self._curvatures.max()
        power = self._mean_step(min(lr, 0.999 * full_batch))
        norm = np.zeros_like(power)
        norm[:r, :r] = self._source
        for _ in range(32):
            norm, power = norm + power.T @ norm @ power, power @ power
            power[abs(power) < 1e-100] = 0
        norm = norm / norm.trace() + 1e-9 * np.eye(len(norm))
        kick = np.kron([[-1], [1]], np.eye(r)) if self._beta else np.eye(r)
        kicked = kick.T @ norm @ kick
        noise = self._moment.noise(kicked) / self._b
        # With next to no noise, a step would differ from its expectation by round-off alone.
        is_noisy = noise.trace() > 1e-6 * kicked.diagonal() @ self._curvatures**2
        return norm, noise if is_noisy else None


def _form(state: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return np.einsum("ni,ni->n", state @ matrix, state)
