"""Hessian-vector products of a PyTorch model."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from relutail.adapters.out_of_memory import shortage_behind
from relutail.adapters.products import Derivatives, Products, even_size
from relutail.adapters.torch_model import TorchModel
from relutail.memory import check_memory_limit

_KEPT_GRAPH_BYTES = 2**28  # of activations; the gradient's graph holds about three times as much


class TorchProducts(Products):
    def __init__(self, model: TorchModel, seed: int) -> None:
        super().__init__(model, seed, model.device.type == "cpu")
        self._torch, self._weights = model, model.flat(model.leaves)
        self.dtype = self._weights.dtype
        self._most_kept_rows = min(
            _KEPT_GRAPH_BYTES // max(model.example_bytes() + 1, 64), model.most_rows
        )
        self._kept: tuple[bytes, list[Any]] = b"", []
        self._vectorised = True

    def weights(self) -> np.ndarray:
        return self._weights

    def batch(
        self, rows: np.ndarray, vector: np.ndarray | None, shift: np.ndarray | None = None
    ) -> Derivatives:
        tangent = None if vector is None else self._torch.unflat(vector)
        loss, gradient, product = 0.0, np.zeros_like(self._weights), np.zeros_like(self._weights)
        for share, value, leaves, slope in self._graphs(rows, shift):
            loss += share * value
            gradient += share * self._torch.flat(slope)
            if tangent is not None:
                product += share * self._torch.flat(_pull_back(slope, leaves, tangent))
        return Derivatives(loss, gradient, product)

    def each(self, rows: np.ndarray, vector: torch.Tensor) -> torch.Tensor:
        model = self._torch
        parts = vector.split([leaf.numel() for leaf in model.leaves])
        tangent = [v.to(leaf).view(leaf.shape) for v, leaf in zip(parts, model.leaves, strict=True)]
        if self._vectorised:
            try:
                return self._together(rows, tangent).to(vector.dtype)
            except RuntimeError as error:  # `torch.func` takes only some layers, and no branch
                if shortage_behind(error):
                    raise
                self._vectorised = False
        products = []
        for row in rows[:, None]:
            _, leaves, slope = self._graph(row, None)
            products.append(torch.cat([p.ravel() for p in _pull_back(slope, leaves, tangent)]))
        return torch.stack(products).to(vector.dtype)

    def check_room(self, needed: int, what: str, remedy: str) -> None:
        if (device := self._torch.device).type == "cuda":
            # What PyTorch has taken from the card and is not using is free for us too.
            idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            free = torch.cuda.mem_get_info(device)[0] + idle
            check_memory_limit(needed, free, f"what is free on {device} is", what, remedy)

    def put(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.array(array, self.dtype)).to(self._torch.device)

    def project(self, products: Any, basis: Any, shares: Any) -> tuple[np.ndarray, np.ndarray]:
        return self.get(products @ basis.T), self.get(shares @ products)

    def get(self, array: torch.Tensor) -> np.ndarray:
        return array.cpu().numpy()

    def _together(self, rows: np.ndarray, tangent: list[torch.Tensor]) -> torch.Tensor:
        model = self._torch
        leaves = [leaf.detach() for leaf in model.leaves]

        def product(single: Any) -> torch.Tensor:
            pull_back = torch.func.vjp(
                lambda at: torch.func.grad(model.loss_at)(at, single), leaves
            )
            return torch.cat([part.ravel() for part in pull_back[1](tangent)[0]])

        with self._running(rows), torch.no_grad(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            singles = model.data.singles(rows % model.examples)
            return torch.func.vmap(product, randomness="different")(singles)

    def _graphs(self, rows: np.ndarray, shift: np.ndarray | None) -> Any:
        """Those of the last rows are kept, so that a further product needs no forward pass."""
        name = rows.tobytes()
        if shift is None and name == self._kept[0]:
            return self._kept[1]
        self._kept = b"", []
        size = even_size(len(rows), self._batch_rows)
        parts = [rows[start : start + size] for start in range(0, len(rows), size)]
        graphs = ((len(part) / len(rows), *self._graph(part, shift)) for part in parts)
        small = len(rows) <= self._most_kept_rows and 4 * len(parts) * self.size < _KEPT_GRAPH_BYTES
        if shift is not None or not small:
            return graphs
        self._kept = name, list(graphs)
        return self._kept[1]

    def _graph(self, rows: np.ndarray, shift: np.ndarray | None) -> tuple[float, Any, Any]:
        model = self._torch
        moved = model.leaves if shift is None else model.unflat(self._weights + shift)
        leaves = [leaf.detach().requires_grad_() for leaf in moved]
        with self._running(rows):
            value = model.loss_at(leaves, model.data.batch(rows % model.examples))
            slope = _pull_back([value], leaves, [torch.ones_like(value)], create_graph=True)
        return value.item(), leaves, slope

    @contextmanager
    def _running(self, rows: np.ndarray) -> Iterator[None]:
        seed = (self._seed + 1_000_003 * int(rows[0]) + int(rows[-1])) % 2**32
        # Fused attention has no second derivative.
        plain_attention = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
        with self._torch.running(seed), plain_attention:
            yield


def _pull_back(
    outputs: Sequence[Any], leaves: Sequence[Any], tangents: Sequence[Any], **options: bool
) -> Sequence[torch.Tensor]:
    live = [pair for pair in zip(outputs, tangents, strict=True) if pair[0].requires_grad]
    if not live:
        return [torch.zeros_like(leaf) for leaf in leaves]
    values, weights = zip(*live, strict=True)
    found = torch.autograd.grad(
        values, leaves, weights, retain_graph=True, materialize_grads=True, **options
    )
    return [part.to_dense() for part in found]
