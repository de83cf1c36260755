"""Printing. Results go to standard output, progress and warnings to standard error."""

import codecs
import sys
import textwrap
import unicodedata
from collections.abc import Iterable, Sequence
from shutil import get_terminal_size
from typing import TextIO

SPELL = "relutail-spell"  # what to do with a character that a stream's encoding lacks
_SPELLINGS = {
    "‖": "||",
    "−": "-",
    "×": "x",
    "±": "+/-",
    "√": "sqrt ",
    "∞": "inf",
    "≥": ">=",
    "≤": "<=",
}


def _spell(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    character = error.object[error.start]
    name = unicodedata.name(character, "")
    plain = unicodedata.normalize("NFKC", character)
    spelt = name.split()[-1].lower() if name.startswith("GREEK") else ascii(plain)[1:-1]
    return _SPELLINGS.get(character, spelt), error.start + 1


codecs.register_error(SPELL, _spell)


def say(text: str = "") -> None:
    _write(text, sys.stdout)


def warn(text: str) -> None:
    _write(text, sys.stderr)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """A table of ready-formatted text. It is never squeezed, since a cut number is a wrong one."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for index, column in enumerate(columns):
        table.add_column(Text(_printable(column, sys.stdout)), justify="right" if index else "left")
    for row in rows:
        table.add_row(*(Text(_printable(cell, sys.stdout)) for cell in row))
    Console(width=1000).print(table)


def _write(text: str, stream: TextIO) -> None:
    """Lines are wrapped for a terminal only, so that a program can search the piped ones."""
    for line in _printable(text, stream).split("\n"):
        if stream.isatty():
            width = min(get_terminal_size().columns, 100)
            line = textwrap.fill(line, width, break_long_words=False, break_on_hyphens=False)
        print(line, file=stream, flush=True)


def _printable(text: str, stream: TextIO) -> str:
    """Users' text stays text: a terminal would obey its control characters."""
    text = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
    return text.encode(stream.encoding, SPELL).decode(stream.encoding)
