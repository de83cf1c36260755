"""The adapter for whatever the user brought."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax

from relutail import devices
from relutail.adapters.data import is_from_torch, is_torch_data_set
from relutail.adapters.jax_model import JaxModel
from relutail.adapters.model import Model
from relutail.checks import InputError


@contextmanager
def adapted(loss: Any, params: Any, data: Any, size: int, most_examples: int) -> Iterator[Model]:
    """The model, tried on a batch of this size, under our settings of JAX.

    `most_examples` bounds what is read from a PyTorch data set.
    """
    in_torch = is_from_torch(params, "torch.nn.Module")
    if (line := devices.start()) and not in_torch:
        warnings.warn(line, stacklevel=4)
    with devices.own_settings(), devices.without_mesh():
        if in_torch:
            from relutail.adapters.torch_model import TorchModel

            with TorchModel.of(loss, params, data, size, most_examples) as model:
                yield model
            return
        if any(is_from_torch(leaf, "torch.Tensor") for leaf in jax.tree.leaves(params)):
            raise InputError("params holds PyTorch tensors. Give the torch.nn.Module itself.")
        if is_torch_data_set(data):
            raise InputError(
                "A JAX model takes its data as arrays with the examples first. For a PyTorch data "
                "set: data = jax.tree.map(np.asarray, default_collate(list(dataset)))."
            )
        yield JaxModel.of(loss, params, data, size)
