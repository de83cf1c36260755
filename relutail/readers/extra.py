"""The large packages that only some formats need."""

import contextlib
from collections.abc import Iterator

from relutail.checks import InputError


@contextlib.contextmanager
def from_extra(what: str) -> Iterator[None]:
    """Around an import from the `logs` extra: says how to install it."""
    try:
        yield
    except ImportError as error:
        raise InputError(
            f"Reading {what} needs the logs extra, since {error.name or 'a package'} does not "
            'import. In a clone of relutail, run: pip install ".[logs]"'
        ) from error
