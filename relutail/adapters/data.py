"""Checks of the user's data that hold for every framework."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from relutail.adapters.model import cause_of
from relutail.checks import InputError

ONE_DEVICE = (
    "Here the loss runs on one device. Take sharding constraints out of it, and pass sharded "
    "arrays in params or data."
)
_JOIN_THEM = (
    "If data is a list of batches or of examples, join them into arrays with all the examples on "
    "the first axis: jax.tree.map(lambda *parts: np.concatenate(parts), *batches), or torch.cat."
)


def is_from_torch(thing: Any, *kinds: str) -> bool:
    """Without importing PyTorch: if it is not loaded, `thing` cannot come from it."""
    homes = (kind.rpartition(".") for kind in kinds)
    return any(isinstance(thing, getattr(sys.modules.get(at), name, ())) for at, _, name in homes)


def is_torch_data_set(data: Any) -> bool:
    return is_from_torch(data, "torch.utils.data.Dataset", "torch.utils.data.DataLoader")


def refuse_iterator(data: Any) -> None:
    if isinstance(data, Iterator):
        raise InputError(f"data is an iterator, and the examples are needed again. {_JOIN_THEM}")


def count_examples(shapes: Sequence[tuple[int, ...]], data: Any) -> int:
    """The length that the arrays of `data`, which have these shapes, share."""
    if not shapes:
        raise InputError("data holds no arrays.")
    if len({shape[:1] for shape in shapes}) > 1 or () in shapes:
        raise InputError(
            "The arrays in data must have the same number of examples on their first axis; "
            f"their shapes are {', '.join(map(str, shapes[:8]))}.{_hint(data)}"
        )
    if not shapes[0][0]:
        raise InputError("data holds no examples.")
    return shapes[0][0]


def failed_on_a_batch(error: Exception, size: int, data: Any) -> InputError:
    about_layout = any(word in str(error).lower() for word in ("shard", "mesh"))
    hint = f" {ONE_DEVICE}" if about_layout else _hint(data)
    return InputError(f"The loss failed on a batch of {size:,} examples ({cause_of(error)}).{hint}")


def _hint(data: Any) -> str:
    if not isinstance(data, list | tuple) or not data:
        return ""
    nested = all(isinstance(part, list | tuple | Mapping) for part in data)
    alike = len(data) > 2 and len({tuple(getattr(part, "shape", ()))[1:] for part in data}) == 1
    return f" {_JOIN_THEM}" if nested or alike else ""
