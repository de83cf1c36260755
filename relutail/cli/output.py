"""Printing. Results go to standard output, progress and warnings to standard error."""

import math
import sys
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from shutil import get_terminal_size
from typing import TextIO

_SECONDS_BETWEEN_LOG_LINES = 15


def say(text: str = "") -> None:
    _write(text, sys.stdout)


def warn(text: str) -> None:
    _write(text, sys.stderr)


def number(value: float | None, spec: str = ".2f") -> str:
    """`value` for a table, with a dash for what is undefined."""
    return "-" if value is None or not math.isfinite(value) else format(value, spec)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """A table of ready-formatted text. It is never squeezed, since a cut number is a wrong one."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for index, column in enumerate(columns):
        table.add_column(Text(_printable(column)), justify="right" if index else "left")
    for row in rows:
        table.add_row(*(Text(_printable(cell)) for cell in row))
    Console(width=1000).print(table)


class Footnotes:
    """Numbers the notes of a table's rows, so that each sentence is printed once."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def marks(self, notes: Iterable[str]) -> str:
        numbers = [self._numbers.setdefault(note, len(self._numbers) + 1) for note in notes]
        return ",".join(map(str, sorted(numbers)))

    def print(self) -> None:
        for note, mark in self._numbers.items():
            say(f"{mark}. {note}")


@contextmanager
def progress(description: str) -> Iterator[Callable[[float, float], None]]:
    """Yields `report(done, total)`: a bar with time left on a terminal, sparse lines in a log."""
    if not sys.stderr.isatty():
        yield _progress_log(description)
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _progress_log(description: str) -> Callable[[float, float], None]:
    marks: list[tuple[float, float]] = []  # the first report comes after compilation

    def report(done: float, total: float) -> None:
        now = time.monotonic()
        if not marks:
            marks.append((now, done))
        elif now - marks[-1][0] > _SECONDS_BETWEEN_LOG_LINES and done > marks[0][1]:
            marks.append((now, done))
            left = (now - marks[0][0]) * (total - done) / (done - marks[0][1])
            warn(f"{description}: {done / total:.0%}, about {left:.0f} s left")

    return report


def _write(text: str, stream: TextIO) -> None:
    """Lines are wrapped for a terminal only, so that a program can search the piped ones."""
    for line in _printable(text).split("\n"):
        if stream.isatty():
            width = min(get_terminal_size().columns, 100)
            line = textwrap.fill(line, width, break_long_words=False, break_on_hyphens=False)
        print(line, file=stream, flush=True)


def _printable(text: str) -> str:
    """Users' text stays text: a terminal would obey its control characters."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
