"""A PyTorch model's gradients, folded on its own device. Only the folds leave it."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch

from relutail import devices
from relutail.adapters.torch_model import TorchModel
from relutail.sgn.sketch import Folded, Sketch
from relutail.sgn.sources.source import Block, Source, even_share
from relutail.sgn.streams import Batches

_CPU_PIECE_BYTES, _ACCELERATOR_PIECE_BYTES = 2**25, 2**30
# For a larger block, XLA's scratch memory on a CPU is mapped afresh in each call.
_CPU_BLOCK_BYTES, _ACCELERATOR_BLOCK_BYTES = 2**22, 2**24
_MOST_ROWS, _PASSES = 1024, 32


class TorchSource(Source):
    model: TorchModel

    def __init__(self, model: TorchModel, sketch: Sketch) -> None:
        super().__init__(model, sketch)
        self._signs = [torch.from_numpy(f.signs).to(model.device) for f in sketch.folds]
        self._picks = [torch.from_numpy(f.picks).long().to(model.device) for f in sketch.folds]
        budget = _ACCELERATOR_BLOCK_BYTES if devices.on_accelerator() else _CPU_BLOCK_BYTES
        self._rows = even_share(
            model.examples, int(np.clip(budget // (4 * sum(sketch.widths)), 1, _MOST_ROWS))
        )

    def batches(self, groups: Iterable[Batches]) -> Iterator[Block]:
        pairs = (pair for group in groups for pair in zip(*group, strict=True))
        gradients = (self.model.loss_and_gradient(rows, int(seed))[1] for rows, seed in pairs)
        return self._gathered(self._fold([g[None] for g in leaves]) for leaves in gradients)

    def examples(self, rows: np.ndarray, seeds: np.ndarray) -> Iterator[Block]:
        return self._gathered(super().examples(rows, seeds))

    def piece_size(self) -> int:
        accelerated = self.model.device.type != "cpu"
        budget = _ACCELERATOR_PIECE_BYTES if accelerated else _CPU_PIECE_BYTES
        each = self.model.example_bytes() + 4 * self.model.size
        if each > budget:  # `vmap` would then be slower than plain backpropagation
            return 1
        return min(max(8, budget // each), self.most_gradients(accelerated), _MOST_ROWS)

    def vectorised(self, piece: Batches, size: int) -> Block:
        return self._fold(self.model.example_gradients(piece.rows[:, 0], int(piece.seeds[0])))

    def _fold(self, leaves: Sequence[torch.Tensor]) -> Block:
        sums, coordinates = [], []
        for leaf, signs, picks in zip(leaves, self._signs, self._picks, strict=True):
            flat = leaf.reshape(len(leaf), -1)
            coordinates.append(flat.index_select(1, picks).float())
            sums.append(_signed_sums(flat, signs))
        parts = (torch.cat(part, 1).numpy(force=True) for part in (sums, coordinates))
        return Block(Folded(*parts), len(leaves[0]))

    def _gathered(self, blocks: Iterable[Block]) -> Iterator[Block]:
        """In blocks of one shape: JAX then compiles once, and seldom takes the cores."""
        held, count = None, 0
        for folded, live in blocks:
            start = 0
            while start < live:
                held = held or Folded(
                    *(np.zeros((self._rows, p.shape[1]), p.dtype) for p in folded)
                )
                taken = min(live - start, self._rows - count)
                for whole, part in zip(held, folded, strict=True):
                    whole[count : count + taken] = part[start : start + taken]
                start, count = start + taken, count + taken
                if count == self._rows:
                    yield Block(held, count)
                    held, count = None, 0
        if held:
            yield Block(held, count)


def _signed_sums(flat: torch.Tensor, signs: torch.Tensor) -> torch.Tensor:
    """Of each row, cut into layers. A few at a time are added in place, so no row is copied."""
    layers, width = signs.shape
    span = width * math.ceil(layers / _PASSES)
    sums = flat.new_zeros((len(flat), span), dtype=torch.float32)
    for part, own in zip(flat.split(span, dim=1), signs.view(-1).split(span), strict=False):
        sums[:, : part.shape[1]].addcmul_(part.float(), own[: part.shape[1]])
    return sums if span == width else sums.view(len(flat), -1, width).sum(1)
