"""A model that runs out of memory is tried again on fewer examples at a time."""

import re
from collections.abc import Callable
from typing import TypeVar

from relutail.adapters.model import ANY_NUMBER, cause_of
from relutail.checks import InputError

T = TypeVar("T")
_LIMITS = ANY_NUMBER, 256, 64, 16, 4, 1  # on the examples that are taken at once
# PyTorch on a CPU, cuBLAS, cuDNN and XLA all raise a plain error, which only its text tells apart.
_WORDS = "out of memory|can't allocate memory|not enough memory|ALLOC_FAILED|RESOURCE_EXHAUSTED"


def shortage_behind(error: BaseException | None) -> BaseException | None:
    """The failure to allocate that is `error` or caused it, if there is one."""
    while error is not None:
        if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
            return error
        if not isinstance(error, InputError) and re.search(_WORDS, str(error), re.IGNORECASE):
            return error
        error = error.__cause__
    return None


def in_pieces_that_fit(work: Callable[[int], T], remedy: str) -> T:
    """`work(most_rows)`, at the first of ever lower limits for which there is memory.

    What a loss needs is known only roughly, and the user's own tensors take an unknown share.
    """
    for most_rows in _LIMITS:
        try:
            return work(most_rows)
        except Exception as error:
            if (shortage := shortage_behind(error)) is None:
                raise
            # Only the text is kept, since a traceback holds on to the arrays of its frames.
            cause = cause_of(shortage)
            del shortage
    raise InputError(
        f"The model ran out of memory, even on the fewest examples at a time ({cause}). {remedy}"
    )
