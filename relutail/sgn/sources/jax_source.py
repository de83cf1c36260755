"""A JAX model's gradients, folded in the program that makes them."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax import lax

from relutail import devices
from relutail.adapters.jax_model import JaxModel, Problem
from relutail.sgn.factors import factored_gradient
from relutail.sgn.sketch import Folded, Sketch, fold
from relutail.sgn.sources.source import Block, Source, even_share
from relutail.sgn.streams import Batches

# Work is cut into pieces that stay in a CPU's cache, or that fill an accelerator.
_CPU_PIECE_BYTES = 2**24
_ACCELERATOR_PIECE_BYTES = 2**30
_ACCELERATOR_EXAMPLES_A_CALL = 2**16  # in real minibatches, taken one after another
_MOST_BATCHES_A_CALL = 1024


class JaxSource(Source):
    model: JaxModel

    def __init__(self, model: JaxModel, sketch: Sketch) -> None:
        super().__init__(model, sketch)
        self._folds = jax.device_put(sketch.folds)

    @property
    def _given(self) -> tuple[Problem, Any]:
        return self.model.problem, self._folds

    def batches(self, groups: Iterable[Batches]) -> Iterator[Block]:
        groups = iter(groups)
        first = next(groups)
        count, b = first.rows.shape
        pairs = (
            pair for group in itertools.chain([first], groups) for pair in zip(*group, strict=True)
        )
        # A CPU takes one a call, since XLA runs convolutions slowly inside a loop there.
        most = np.clip(_ACCELERATOR_EXAMPLES_A_CALL // b, 1, _MOST_BATCHES_A_CALL)
        size = even_share(count, int(most)) if devices.on_accelerator() else 1
        while stack := list(itertools.islice(pairs, size)):
            batches = Batches(*map(np.array, zip(*stack, strict=True)))
            yield Block(_batch_gradients(*self._given, _filled(batches, size)), len(stack))

    def piece_size(self) -> int:
        accelerated = devices.on_accelerator()
        budget = _ACCELERATOR_PIECE_BYTES if accelerated else _CPU_PIECE_BYTES
        each = self.model.example_bytes() + 4 * sum(self.sketch.widths)
        # Below 8 examples a piece, the time goes on reading the weights.
        most = max(8, budget // (2 * each + 4 * self.sketch.spectrum.nbytes))
        return even_share(self.model.examples, min(most, self.most_gradients(accelerated)))

    def vectorised(self, piece: Batches, size: int) -> Block:
        return Block(_example_gradients(*self._given, _filled(piece, size)), len(piece.rows))


def _filled(batches: Batches, size: int) -> Batches:
    return Batches(*(np.resize(part, (size, *part.shape[1:])) for part in batches))


@jax.jit
def _example_gradients(problem: Problem, folds: Any, examples: Batches) -> Folded:
    def one(example: Any, seed: Any) -> Folded:
        def loss(params: Any, batch: Any) -> jax.Array:
            return problem.loss(params, batch, jax.random.key(seed))

        return fold(folds, factored_gradient(loss, problem.params, example))

    return jax.vmap(one)(problem.batch(examples.rows), examples.seeds)


@jax.jit
def _batch_gradients(problem: Problem, folds: Any, batches: Batches) -> Folded:
    def one(batch: Batches) -> Folded:
        gradient = jax.grad(problem.at)(problem.params, *batch)
        return fold(folds, jax.tree.leaves(gradient))

    if len(batches.rows) == 1:
        return jax.tree.map(lambda part: part[None], one(jax.tree.map(lambda x: x[0], batches)))
    # In turn: `vmap` would hold a whole gradient for each, and not every loss can be batched.
    return lax.map(one, batches)
