"""A run's state as the bytes of a checkpoint file."""

import io
import zipfile
from collections.abc import Callable

import numpy as np


def packed(snapshot: dict[str, np.ndarray]) -> bytes:
    file = io.BytesIO()
    np.savez(file, **snapshot)  # type: ignore[arg-type]
    return file.getvalue()


def unpacked(read: Callable[[str], bytes], name: str) -> dict[str, np.ndarray] | None:
    """Passing over a damaged checkpoint loses only time: training gives the same state."""
    try:
        with np.load(io.BytesIO(read(name))) as saved:
            return dict(saved)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        return None
