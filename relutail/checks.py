"""Checks of what users pass in. Plain Python, so that a refusal comes before any computing."""

import difflib
import math
import numbers
from collections.abc import Collection, Iterable
from typing import Any


class InputError(ValueError):
    """Something the user gave cannot be used. The message names the cause and the remedy."""


def whole(name: str, value: Any, minimum: int = 1, maximum: int | None = None) -> int:
    """`value` as an int, if it is a whole number within the bounds."""
    if not _is_finite_number(value) or value != int(value):
        raise InputError(f"{name} must be a whole number, not {value!r}.")
    if value < minimum:
        raise InputError(f"{name} must be at least {minimum:,}, not {int(value):,}.")
    if maximum is not None and value > maximum:
        raise InputError(f"{name} must be at most {maximum:,}, not {int(value):,}.")
    return int(value)


def finite(name: str, value: Any) -> float:
    """`value` as a float, if it is a finite number."""
    if not _is_finite_number(value):
        raise InputError(f"{name} must be a finite number, not {value!r}.")
    return float(value)


def positive(name: str, value: Any) -> float:
    """`value` as a float, if it is finite and above zero."""
    if finite(name, value) <= 0:
        raise InputError(f"{name} must be above 0, not {value!r}.")
    return float(value)


def switch(name: str, value: Any) -> bool:
    """`value`, if it is True or False: any text, "no" too, would count as true."""
    if value not in (True, False):
        raise InputError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def seed(value: Any) -> int:
    """A seed that JAX will not silently wrap."""
    return whole("seed", value, 0, 2**32 - 1)


def choice(name: str, value: Any, options: Collection[str]) -> str:
    """`value`, if it is one of `options`."""
    if not isinstance(value, str) or value not in options:
        raise InputError(
            f"{name} must be one of {', '.join(options)}; not {value!r}.{suggest(value, options)}"
        )
    return value


def is_list(value: Any) -> bool:
    one = isinstance(value, str) or hasattr(value, "init")  # an Optax optimiser is a named tuple
    return isinstance(value, Iterable) and not one and getattr(value, "ndim", 1) > 0


def plain(given: Any) -> Any:
    """An array, or a coordinate of an earlier result, as Python's own values."""
    if hasattr(given, "tolist"):  # first, since NumPy cannot read a tensor on a GPU
        return given.tolist()
    return given.__array__().tolist() if hasattr(given, "__array__") else given


def listed(name: str, given: Any) -> list[Any]:
    """The values of an option that takes one or several."""
    values = plain(given)
    values = list(values) if is_list(values) else [values]
    if not values:
        raise InputError(f"{name} has no values. Give at least one.")
    return values


def suggest(value: Any, options: Collection[str]) -> str:
    """A sentence naming the option that `value` resembles, or nothing."""
    text = str(value).lower()
    swapped = [option for option in options if sorted(option) == sorted(text)]
    close = difflib.get_close_matches(text, swapped or options, n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def _is_finite_number(value: Any) -> bool:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return False
    return isinstance(value, numbers.Integral) or math.isfinite(value)
