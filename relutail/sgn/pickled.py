"""CIFAR-10's Python version, read without running any code that its pickles name."""

import io
import pickle
from pathlib import Path
from typing import Any

import numpy as np

from relutail.checks import InputError

_PIXELS = 3 * 32 * 32


class _Inert:
    """Stands for every class and function, and only keeps the state that it is given."""

    def __init__(self, *_: Any) -> None:
        self.state: Any = ()

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Inert


def as_records(content: bytes, file: Path) -> bytes:
    """A pickled batch, as the binary version has it: each image after its label."""
    try:
        batch = _Unpickler(io.BytesIO(content), encoding="bytes").load()
        _, shape, _, by_columns, pixels = batch[b"data"].state  # how NumPy pickles an array
        images = np.frombuffer(pixels, np.uint8).reshape(shape, order="F" if by_columns else "C")
        labels = np.frombuffer(bytes(batch[b"labels"]), np.uint8)
        return np.column_stack([labels, images.reshape(len(labels), _PIXELS)]).tobytes()
    except Exception as error:  # a damaged pickle may fail in any way
        raise InputError(
            f"{file} is truncated, or is not a batch of CIFAR-10's Python version "
            f"({type(error).__name__}). Fetch it again, or leave out data_dir."
        ) from error
