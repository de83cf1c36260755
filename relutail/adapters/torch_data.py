"""Tensors, a `Dataset` or a `DataLoader`, as batches of any examples on the model's device."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree
from torch.utils import data as torch_data

from relutail.adapters import data as data_checks
from relutail.adapters import torch_state
from relutail.adapters.model import cause_of
from relutail.checks import InputError
from relutail.memory import check_host_memory

_AUGMENTED = "The data set draws random numbers, as augmentation does. Each example was read once."


class Examples:
    """The examples are read once, and stay on the host until a batch needs them."""

    def __init__(
        self, data: Any, device: torch.device, floats: torch.dtype, most_examples: int
    ) -> None:
        self._device, self._floats = device, floats
        self._items: Sequence[Any] = ()  # kept only if they must be collated for each batch
        self.notes: list[str] = []
        data_checks.refuse_iterator(data)
        whole = data
        if data_checks.is_torch_data_set(data):
            self._items, self._collate = self._read(data, most_examples)
            self.count = len(self._items)
            if self._collate is not torch_data.default_collate or not self._all_alike():
                return
            whole, self._items = self._collate(list(self._items)), ()
        leaves, self._tree = pytree.tree_flatten(_plain(whole))
        self._tensors = [self._tensor(leaf) for leaf in leaves]
        self.count = data_checks.count_examples([tuple(x.shape) for x in self._tensors], data)

    def batch(self, rows: np.ndarray) -> Any:
        if self._items:
            return self._on_device(self._collate([self._items[row] for row in rows.tolist()]))
        chosen = torch.from_numpy(rows.astype(np.int64))
        leaves = [_rows_of(x, chosen.to(x.device)).to(self._device) for x in self._tensors]
        return pytree.tree_unflatten(leaves, self._tree)

    def singles(self, rows: np.ndarray) -> Any:
        """Batches of one example, stacked."""
        if not self._items:
            return self.batch(rows[:, None])
        batches = [_plain(self.batch(row)) for row in rows[:, None]]
        return pytree.tree_map(lambda *parts: torch.stack(parts), *batches)

    def _read(self, data: Any, most: int) -> tuple[list[Any], Callable]:
        collate, order = torch_data.default_collate, None
        if isinstance(data, torch_data.DataLoader):
            collate, order, data = data.collate_fn, _order(data), data.dataset
        if isinstance(data, torch_data.IterableDataset):
            items, count = iter(data), 0
        else:
            rows = range(len(data)) if order is None else order
            items, count = map(data.__getitem__, rows), len(rows)
        before = torch_state.python_generators()
        try:
            with torch_state.Watch() as watch:
                read = list(itertools.islice(items, 1))
        except Exception as error:  # the user's code may fail in any way
            raise InputError(f"Cannot read an example of data ({cause_of(error)}).") from error
        if watch.draws or torch_state.python_generators() != before:
            self.notes.append(_AUGMENTED)
        each = sum(getattr(leaf, "nbytes", 0) for leaf in pytree.tree_leaves(read))
        remedy = "Give part of it, as torch.utils.data.Subset(data, range(10_000))."
        if count <= most:
            check_host_memory(2 * count * each, f"Reading {count:,} examples", remedy)
            for item in itertools.islice(items, most):
                read.append(item)
                if not count and not len(read) % 256:  # a stream does not say how long it is
                    check_host_memory(2 * len(read) * each, "This stream of examples", remedy)
        if max(count, len(read)) > most:
            raise InputError(f"data has more than the limit of {most:,} examples. {remedy}")
        if not read:
            raise InputError("data holds no examples.")
        return read, collate

    def _all_alike(self) -> bool:
        """Whether the examples are numbers in arrays of the same shapes."""
        numeric = torch.Tensor | np.ndarray | np.number | int | float
        leaves = [pytree.tree_leaves(_plain(item)) for item in self._items]
        shapes = {tuple(getattr(leaf, "shape", ()) for leaf in one) for one in leaves}
        return len(shapes) == 1 and all(isinstance(leaf, numeric) for leaf in leaves[0])

    def _tensor(self, leaf: Any) -> torch.Tensor:
        if isinstance(leaf, torch.Tensor):
            return leaf.detach()
        try:
            tensor = torch.tensor(np.ascontiguousarray(leaf) if np.ndim(leaf) else leaf)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(
                f"data must be tensors, a Dataset or a DataLoader ({cause_of(error)})."
            ) from error
        return tensor.to(self._floats) if tensor.is_floating_point() else tensor

    def _on_device(self, batch: Any) -> Any:
        return pytree.tree_map(lambda x: x.to(self._device) if hasattr(x, "to") else x, batch)


def _order(loader: torch_data.DataLoader) -> list[Any] | None:
    """The examples that its sampler draws from, where those are not simply all."""
    if loader.batch_sampler is None:
        raise InputError(
            "This DataLoader does no batching, so its examples cannot be told apart. Give a "
            "Dataset of single examples, or tensors with the examples first."
        )
    if isinstance(loader.dataset, torch_data.IterableDataset):
        return None
    if type(loader.batch_sampler) is not torch_data.BatchSampler:
        return sorted(itertools.chain.from_iterable(loader.batch_sampler))
    sampler: Any = loader.batch_sampler.sampler
    if isinstance(sampler, torch_data.SubsetRandomSampler):
        return sorted(map(int, sampler.indices))
    if isinstance(sampler, torch_data.SequentialSampler | torch_data.RandomSampler):
        return None
    # One epoch of it. The user's own generator must not move.
    own = getattr(sampler, "generator", None)
    state = own and own.get_state()
    order = sorted(sampler)
    if own:
        own.set_state(state)
    return order


def _plain(batch: Any) -> Any:
    """A tokenizer's output is a mapping that PyTorch does not look into."""
    return dict(batch) if isinstance(batch, Mapping) else batch


def _rows_of(tensor: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    # `index_select` copies rows of floats faster, but does not take every type of integer.
    if tensor.is_floating_point():
        return tensor.index_select(0, rows.ravel()).unflatten(0, rows.shape)
    return tensor[rows]
