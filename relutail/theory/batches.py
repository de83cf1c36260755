"""A batch's gradient far from the origin, where it is linear in the error, for many particles.

Arrays are (coordinates, particles). For Gaussian inputs, coordinate 0 is the teacher's direction.
"""

import math
from typing import NamedTuple, Protocol

import jax
import numpy as np
import scipy
from scipy import special

from relutail import devices
from relutail.gate.inputs import input_law
from relutail.gate.options import Cell
from relutail.gate.tasks import RULES, TASKS

_LABEL_DRAWS = 2 * 10**7
_KEPT_INPUTS = 8 * 10**7


class Moments(NamedTuple):
    """Of one example, along coordinate 0 and along any other: E[gate x²] and E[gate ‖x‖² x²]."""

    second: tuple[float, float]
    fourth: tuple[float, float]


class Batches(Protocol):
    coordinates: int
    particles: int
    moments: Moments | None

    def gradient(self, error: np.ndarray, step: int) -> np.ndarray: ...

    def compact(self, first: np.ndarray, second: np.ndarray) -> None: ...


def gated_by_label(cell: Cell) -> bool:
    return TASKS[cell.task].gated and RULES[cell.algorithm].gate == "label"


class GaussianBatches:
    """Four coordinates serve any d: the law is invariant under rotations about the teacher, and
    Σ x xᵀ has a Bartlett decomposition. All draws are made once, for every s and η to share."""

    coordinates = 4

    def __init__(self, cell: Cell, teacher_norm: float, steps: int) -> None:
        rng, d = np.random.default_rng(cell.seed), cell.d
        self.b, self.particles = cell.b, 2_400_000 // steps
        shape = (steps, self.particles)
        if gated_by_label(cell):
            count, self.along = _label_gated(cell, teacher_norm, rng, shape)
            m0, m2, m4 = (_gate_moment(cell, teacher_norm, power) for power in (0, 2, 4))
        else:
            m0 = 0.5 if TASKS[cell.task].gated else 1.0
            m2, m4, count = m0, 3 * m0, rng.binomial(cell.b, m0, shape)
            self.along = _chi_squared(rng, count)
        self.moments: Moments | None = Moments((m2, m0), (m4 + (d - 1) * m2, m2 + (d + 1) * m0))
        normal = rng.standard_normal(shape) * (count > 0)
        self.mixed = np.sqrt(self.along) * normal
        self.across = normal**2 + _chi_squared(rng, np.maximum(count - 1, 0))
        self.outside = np.zeros((3, *shape), np.float32)
        self.outside[: min(d - 1, 2)] = rng.standard_normal((min(d - 1, 2), *shape))
        self.outside[2] = np.sqrt(_chi_squared(rng, np.full(shape, max(d - 3, 0))))

    def gradient(self, error: np.ndarray, step: int) -> np.ndarray:
        drawn = np.s_[..., step, : error.shape[1]]
        rest = _norms(error[1:])
        direction = error[1:] / np.where(rest > 0, rest, 1)
        along = error[0] * self.along[drawn] + rest * self.mixed[drawn]
        across = error[0] * self.mixed[drawn] + rest * self.across[drawn]
        outside = np.sqrt(abs(error[0] * along + rest * across)) * self.outside[drawn]
        across -= (outside * direction).sum(axis=0)
        return np.vstack([along, across * direction + outside]) / self.b

    def compact(self, first: np.ndarray, second: np.ndarray) -> None:
        """Rotate about the teacher, in place, so that neither vector uses coordinate 3."""
        length = _norms(first[1:])
        direction = first[1:] / np.where(length > 0, length, 1)
        parallel = (second[1:] * direction).sum(axis=0)
        second[2] = _norms(second[1:] - parallel * direction)
        first[1], second[1], first[2:], second[3] = length, parallel, 0, 0


class SampledBatches:
    """Whole batches from any law of inputs, in all d coordinates."""

    def __init__(self, cell: Cell, teacher_norm: float, steps: int) -> None:
        self.cell, self.coordinates = cell, cell.d
        self.particles = int(np.clip(_KEPT_INPUTS / (steps * (cell.b * cell.d + 8)), 64, 6000))
        teacher = np.random.default_rng(cell.seed).standard_normal(cell.d)
        self.teacher = np.float32(teacher_norm * teacher / np.linalg.norm(teacher))
        law = input_law(cell.inputs)
        shape = self.particles, cell.b, cell.d
        devices.start()

        @devices.own_settings(x64=False)
        @jax.jit
        def sample(step: int) -> jax.Array:
            key = jax.random.key(np.uint32(cell.seed), impl="threefry2x32")
            return law.sample(jax.random.fold_in(key, step), shape)

        # Every s and η share the draws, which are kept for as many steps as fit in memory.
        kept = min(steps, _KEPT_INPUTS // math.prod(shape))
        self._inputs = [np.asarray(sample(step), np.float32) for step in range(kept)]
        self._sample = sample
        self.moments: Moments | None = None
        if law.fourth_moment is not None and not gated_by_label(cell):
            share = 0.5 if TASKS[cell.task].gated else 1.0
            fourth = share * (cell.d - 1 + law.fourth_moment)
            self.moments = Moments((share, share), (fourth, fourth))

    def gradient(self, error: np.ndarray, step: int) -> np.ndarray:
        drawn = self._inputs[step] if step < len(self._inputs) else self._sample(step)
        cell, x = self.cell, np.asarray(drawn, np.float32)[: error.shape[1]]
        r = np.einsum("nbd,nd->nb", x, np.ascontiguousarray(error.T, np.float32))
        if gated_by_label(cell):
            noise = np.random.default_rng([cell.seed, step]).standard_normal(r.shape)
            r *= np.maximum(x @ self.teacher, 0) + cell.noise * noise > cell.theta
        elif TASKS[cell.task].gated:
            r *= r > 0
        return np.einsum("nb,nbd->dn", r, x).astype(np.float64) / cell.b

    def compact(self, first: np.ndarray, second: np.ndarray) -> None:
        """These inputs have no symmetry to use."""


def _label_gated(
    cell: Cell, teacher_norm: float, rng: np.random.Generator, shape: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """For each batch, how many labels pass θ, and their Σ x² along the teacher. At large b, batches
    are reused; the control variate takes out the error that this would add."""
    x = rng.standard_normal((min(math.prod(shape), _LABEL_DRAWS // cell.b), cell.b), np.float32)
    noise = rng.standard_normal(x.shape, np.float32)
    passed = np.maximum(teacher_norm * x, 0) + cell.noise * noise > cell.theta
    order = rng.permutation(math.prod(shape)).reshape(shape) % len(x)
    return passed.sum(axis=1)[order], (passed * x**2).sum(axis=1, dtype=np.float64)[order]


def _gate_moment(cell: Cell, teacher_norm: float, power: int) -> float:
    """E[1{y > θ} x^power] for the input's coordinate x along the teacher."""

    def integrand(x: float) -> float:
        passes = special.ndtr((max(teacher_norm * x, 0) - cell.theta) / cell.noise)
        return passes * x**power * math.exp(-x * x / 2) / math.sqrt(2 * math.pi)

    edge = [(cell.theta + k * cell.noise) / teacher_norm for k in (-8, 0, 8)]
    return scipy.integrate.quad(
        integrand, -12, 12, points=[0, *np.clip(edge, 0, 11)], epsabs=1e-13
    )[0]


def _chi_squared(rng: np.random.Generator, freedom: np.ndarray) -> np.ndarray:
    return 2 * rng.standard_gamma(freedom / 2)


def _norms(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("in,in->n", vectors, vectors))
