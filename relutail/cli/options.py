"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, TypeVar

from typer import Option

from relutail.checks import InputError

T = TypeVar("T")

Out = Annotated[
    Path | None,
    Option(
        metavar="DIR",
        help="Folder for result.nc, table.csv and figure.png. [default: under results/]",
    ),
]
Json = Annotated[bool, Option("--json", help="Print one JSON document instead of a table.")]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Start afresh, replacing the result in the folder.")
]
Seed = Annotated[int, Option(help="The same seed gives the same numbers.")]


def parse_list(name: str, text: str, convert: Callable[[str], T]) -> list[T]:
    """The values of a comma-separated option; `convert` is int, float or str."""
    try:
        return [convert(item.strip()) for item in text.split(",")]
    except ValueError:
        wanted = "whole numbers" if convert is int else "numbers"
        raise InputError(f"{name} must be {wanted} separated by commas, not {text!r}.") from None
