"""The adapter for whatever the user brought."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import jax

from relutail import devices
from relutail.adapters.data import is_from_torch, is_torch_data_set
from relutail.adapters.jax_model import JaxModel
from relutail.adapters.model import ANY_NUMBER, FEWEST_CHECKED, Model
from relutail.checks import InputError

_USERS_CALL = 6  # frames up from a warning in `adapted`


@contextmanager
def adapted(
    loss: Any, params: Any, data: Any, size: int, most_examples: int, most_rows: int = ANY_NUMBER
) -> Iterator[Model]:
    """The model, tried on a batch of this size, under our settings of JAX.

    `most_examples` bounds what is read from a PyTorch data set, and `most_rows` is `Model`'s.
    """
    size = min(size, max(most_rows, FEWEST_CHECKED))
    in_torch = is_from_torch(params, "torch.nn.Module")
    if (line := devices.start()) and not in_torch:
        warnings.warn(line, stacklevel=_USERS_CALL)
    with devices.own_settings(), devices.without_mesh(), ExitStack() as stack:
        model: Model
        if in_torch:
            from relutail.adapters.torch_model import TorchModel

            stack.enter_context(devices.on_the_cpu())
            model = stack.enter_context(TorchModel.of(loss, params, data, size, most_examples))
        else:
            _refuse_torch(params, data)
            model = JaxModel.of(loss, params, data, size)
        model.most_rows = most_rows
        if most_rows < ANY_NUMBER:
            note = f"Memory was short, so the examples were taken in pieces of {most_rows} or so."
            model.notes = [*model.notes, note]
        yield model


def _refuse_torch(params: Any, data: Any) -> None:
    if any(is_from_torch(leaf, "torch.Tensor") for leaf in jax.tree.leaves(params)):
        raise InputError("params holds PyTorch tensors. Give the torch.nn.Module itself.")
    if is_torch_data_set(data):
        raise InputError(
            "A JAX model takes its data as arrays with the examples first. For a PyTorch data "
            "set: data = jax.tree.map(np.asarray, default_collate(list(dataset)))."
        )
