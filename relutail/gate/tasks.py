"""The tasks and the update rules, which every engine shares.

Every task has an axis: the teacher's direction, or the direction of the mixture's mean. An input
is x = shift · axis + spread · z for a standard draw z, and what follows depends on x only through
axis · x and e · x, where e = w − w* is the error (w itself, in the mixture).
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array


@jax.tree_util.register_pytree_node_class
class Parameters(SimpleNamespace):
    """A replica's numbers, as arrays: `replica`, `seed`, `d`, `b`, and every float option.

    They are data to the compiled program, so changing one is free.
    """

    def tree_flatten(self) -> tuple[Iterable[Array], tuple[str, ...]]:
        return vars(self).values(), tuple(vars(self))

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: Iterable[Array]) -> Self:
        return cls(**dict(zip(names, values, strict=True)))

    @property
    def key(self) -> tuple[Array, Array]:
        return self.seed, self.replica


class Example(NamedTuple):
    """Everything that a rule may ask of one example, in the units of the scaled error."""

    prediction: Array  # w · x
    label: Array  # y
    misfit: Array  # w · x − y, found without subtracting two near-equal numbers
    threshold: Array  # θ


class Seen(NamedTuple):
    """One example as drawn."""

    along_axis: Array  # axis · x
    along_error: Array  # e · x
    label_noise: Array | float  # ε
    heads: Array | bool  # the mixture's coin


def _relu_teacher(seen: Seen, p: Parameters, unit: Array) -> Example:
    target = (p.teacher_norm * unit) * seen.along_axis
    noise = (p.noise * unit) * seen.label_noise
    misfit = seen.along_error + jnp.minimum(target, 0) - noise
    label = jnp.maximum(target, 0) + noise
    return Example(target + seen.along_error, label, misfit, p.theta * unit)


def _linear_teacher(seen: Seen, p: Parameters, unit: Array) -> Example:
    target = (p.teacher_norm * unit) * seen.along_axis
    noise = (p.noise * unit) * seen.label_noise
    misfit = seen.along_error - noise
    return Example(target + seen.along_error, target + noise, misfit, p.theta * unit)


def _class_label(seen: Seen, p: Parameters, unit: Array) -> Example:
    label = jnp.where(seen.heads, unit, 0)
    return Example(seen.along_error, label, seen.along_error - label, p.theta * unit)


@dataclass(frozen=True)
class Task:
    example: Callable[[Seen, Parameters, Array], Example]
    has_teacher: bool = True  # otherwise a coin picks each input's class
    noisy: bool = False
    gated: bool = True

    def shift_and_spread(
        self, heads: Array | bool, p: Parameters
    ) -> tuple[Array | float, Array | float]:
        if self.has_teacher:
            return 0.0, 1.0
        shift = jnp.where(heads, p.mixture_mean, -p.mixture_mean)
        return shift, jnp.where(heads, p.mixture_sigma1, p.mixture_sigma0)


TASKS = {
    "realizable": Task(_relu_teacher),
    "mixture": Task(_class_label, has_teacher=False),
    "noisy": Task(_relu_teacher, noisy=True),
    "regression": Task(_linear_teacher, noisy=True, gated=False),
}


@dataclass(frozen=True)
class Rule:
    """Which examples take part in a step."""

    takes_part: Callable[[Example], Array]
    # Declares that the rule is exactly w · x > 0, or y > θ. Theory and the reduced engine's short
    # cuts know only those two, and keep away from a rule that declares neither.
    gate: Literal["prediction", "label"] | None = None


RULES = {
    "sgd": Rule(lambda example: example.prediction > 0, "prediction"),
    "linear-update": Rule(lambda example: example.label > example.threshold, "label"),
}


def residual(task: Task, rule: Rule, seen: Seen, p: Parameters, unit: Array) -> Array:
    """r in the step w ← w − (η/b) Σ r x. `unit` is what 1 comes to in the scaled error's units."""
    example = task.example(seen, p, unit)
    return jnp.where(rule.takes_part(example), example.misfit, 0) if task.gated else example.misfit
