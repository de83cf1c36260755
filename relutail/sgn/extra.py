"""The packages that only the study needs."""

import contextlib
from collections.abc import Iterator

from relutail.checks import InputError


@contextlib.contextmanager
def from_extra() -> Iterator[None]:
    """Around an import from the `sgn` extra: says how to install it."""
    try:
        yield
    except ImportError as error:
        raise InputError(
            f"The gradient-noise study needs the sgn extra ({error}). "
            'In a clone of relutail, run: pip install ".[sgn]"'
        ) from error
