"""The user's own data: text, CSV, TSV, .npy or .npz, from a file or from standard input."""

import io
import re
import sys
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from relutail import checks
from relutail.checks import InputError
from relutail.readers import layout as layouts
from relutail.readers.layout import Layout, Row
from relutail.readers.numbers import DECIMAL_MARKS, NumberReader, quoted
from relutail.tails.sample import MAX_VALUES

MAX_BYTES = 10**9
_HEAD_LINES, _HEAD_CHARACTERS = 500, 200_000
_ZIP = b"PK\x03\x04"
_CHUNK = 1000
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)


@dataclass(frozen=True)
class Data:
    values: np.ndarray  # (n,) or (n, d), with NaN where a value is missing
    column: str | None  # its name, if the file has several or a header
    remarks: tuple[str, ...] = ()  # on how the file was read


def read(
    file: str, column: str | None = None, decimal: str | None = None, vectors: bool = False
) -> Data:
    """`column` is a name, or a position from 1. With `vectors`, each row of a table is a vector."""
    if decimal is not None and decimal not in DECIMAL_MARKS:
        raise InputError(f"decimal must be . or , and not {quoted(decimal)}.")
    content = _content(file)
    if content.startswith((np.lib.format.MAGIC_PREFIX, _ZIP)):
        return _read_arrays(content, column)
    if vectors and column is not None:
        raise InputError("--vectors reads every numeric column. Leave out --column, or --vectors.")
    return _read_table(content, column, decimal, vectors)


def _content(file: str) -> bytes:
    too_large = InputError(
        f"The limit is {MAX_BYTES / 1e9:g} GB of data. Pass a random part of it."
    )
    try:
        if file == "-":
            content = sys.stdin.buffer.read(MAX_BYTES + 1)
        elif Path(file).stat().st_size > MAX_BYTES:
            raise too_large
        else:
            with open(file, "rb") as stream:
                content = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise too_large
    if not content:
        raise InputError(f"{'Standard input' if file == '-' else file} is empty.")
    return content


def _read_arrays(content: bytes, column: str | None) -> Data:
    try:
        if content.startswith(_ZIP):
            return _from_archive(zipfile.ZipFile(io.BytesIO(content)), column)
        loaded = np.load(io.BytesIO(content), allow_pickle=False)
    except InputError:
        raise
    except (ValueError, OSError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"The file is damaged, or is not an array of numbers: {error}") from None
    if loaded.dtype.names:
        names = list(loaded.dtype.names)
        numeric = [place for place, name in enumerate(names) if loaded.dtype[name].kind in "iuf"]
        name = names[_choose(names, numeric, column)]
        return Data(loaded[name], name)
    if column is None:
        return Data(loaded, None)
    if loaded.ndim != 2:
        raise InputError(f"An array of shape {loaded.shape} has no columns. Leave out --column.")
    places = list(range(loaded.shape[1]))
    return Data(loaded[:, _choose([str(place + 1) for place in places], places, column)], column)


def _from_archive(archive: zipfile.ZipFile, column: str | None) -> Data:
    members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
    if not members:
        raise InputError("The file is a zip archive or a workbook. Save the numbers as CSV.")
    names = [member.filename.removesuffix(".npy") for member in members]
    place = _choose(names, list(range(len(names))), column, "array")
    if members[place].file_size > MAX_BYTES:
        raise InputError(f"The limit is {MAX_BYTES / 1e9:g} GB of data, once it is unpacked.")
    return Data(np.lib.format.read_array(archive.open(members[place])), names[place])


def _choose(names: list[str], numeric: list[int], column: str | None, what: str = "column") -> int:
    if column is None:
        if len(numeric) != 1:
            raise InputError(
                f"There are {len(numeric):,} numeric {what}s: {_listed(names, numeric)}. "
                "Choose one with --column."
            )
        return numeric[0]
    matches = [place for place, name in enumerate(names) if name == column] or [
        place for place, name in enumerate(names) if layouts.same_name(name, column)
    ]
    if len(matches) > 1:
        positions = " or ".join(str(place + 1) for place in matches)
        raise InputError(f"Several columns are named {quoted(column)}. Pass --column {positions}.")
    if matches:
        return matches[0]
    if column.isdecimal() and 1 <= int(column) <= len(names):
        return int(column) - 1
    raise InputError(
        f"There is no {what} {quoted(column)}. The numeric ones are {_listed(names, numeric)}."
        + checks.suggest(column, names)
    )


def _listed(names: list[str], places: list[int]) -> str:
    return ", ".join(quoted(names[place]) for place in places[:12]) + ", …" * (len(places) > 12)


def _read_table(content: bytes, column: str | None, decimal: str | None, vectors: bool) -> Data:
    if re.fullmatch(rb"[-+\d.,;eE \t]++\s*", content):  # a list on one line
        spaced = re.search(rb"\S[; \t]+\S", content)
        content = re.sub(rb",?[; \t]+" if spaced else rb",", b"\n", content)
    if content.count(b"\n") > MAX_VALUES:
        raise InputError(f"The limit is {MAX_VALUES:,} lines. Pass a random part of the file.")
    layout = layouts.find(list(_head(_lines(content))), column, decimal)
    places = layout.numeric if vectors else [_choose_in_table(layout, column)]
    values, mark, last = _numbers(content, layout, places, decimal)
    _refuse_total(last, values[:, 0])

    remarks = ["Read the comma as the decimal mark."] * (mark == "," and decimal is None)
    if layout.lines_above:
        remarks.append(f"The data start at line {layout.first_line}; the text above was skipped.")
    if vectors:
        remarks.append(f"The vectors are the columns {_listed(layout.names, places)}.")
    name = None if vectors or layout.names == ["1"] else layout.names[places[0]]
    return Data(values, name, tuple(remarks))


def _lines(content: bytes) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig", errors="replace")


def _numbers(
    content: bytes, layout: Layout, places: list[int], decimal: str | None
) -> tuple[np.ndarray, str, Row]:
    """The chosen columns, their decimal mark, and the last row."""
    reader = NumberReader(decimal, point_is_usual=layout.separator != ";")
    rows = _data_rows(_lines(content), layout)
    last: Row = (0, [])
    while chunk := list(islice(rows, _CHUNK // len(places) + 1)):
        reader.add(
            [cells[place] for _, cells in chunk for place in places],
            [line for line, _ in chunk for _ in places],
        )
        unambiguous = not last[0] and (reader.marks == ["."] or b"." not in content)
        if unambiguous and (table := _plain_table(content, layout)) is not None:
            return table[:, places], ".", (layout.first_line + len(table) - 1, [])
        last = chunk[-1]
    numbers, mark = reader.finish()
    return numbers.reshape(-1, len(places)), mark, last


def _plain_table(content: bytes, layout: Layout) -> np.ndarray | None:
    """The table, read five times as fast by NumPy, if every line is a full row of plain numbers."""
    separator = None if layout.separator == layouts.SPACES else layout.separator
    above = layout.first_line - 1
    try:
        table = np.loadtxt(
            _lines(content), comments=None, delimiter=separator, skiprows=above, ndmin=2
        )
    except ValueError:
        return None
    shape = (content.rstrip().count(b"\n") + 1 - above, len(layout.names))
    return table if table.shape == shape and not np.isinf(table).any() else None


def _head(lines: Iterator[str]) -> Iterator[str]:
    """Enough of the first lines to show the layout."""
    length = 0
    for count, line in enumerate(islice(lines, _HEAD_LINES)):
        if count > 10 and length > _HEAD_CHARACTERS:
            return
        length += len(line)
        yield line


def _choose_in_table(layout: Layout, column: str | None) -> int:
    try:
        return _choose(layout.names, layout.numeric, column)
    except InputError as error:
        if column is not None:
            raise
        one = len(layout.names) == 2 and layout.separator in (",", layouts.SPACES)
        raise InputError(
            f"{error} If each row is a vector, pass --vectors"
            + ("; if it is one number, pass --decimal with its decimal mark." if one else ".")
        ) from None


def _data_rows(lines: Iterator[str], layout: Layout) -> Iterator[Row]:
    """The rows below the header, each as wide as it.

    Blank rows are left out, but inside a single column they are how an empty cell is saved.
    """
    width = len(layout.names)
    blank: list[Row] = []
    for line, cells in layouts.split(lines, layout.separator):
        if line < layout.first_line:
            continue
        if not "".join(cells).strip() and (width, cells) != (1, [""]):
            if width == 1:
                blank.append((line, [""]))
            continue
        if blank:
            yield from blank
            blank.clear()
        if len(cells) != width:
            shifted = layout.separator == layouts.SPACES or "".join(cells[width:]).strip()
            if shifted:
                raise InputError(
                    f"Line {line} has {len(cells)} cells, where the table has {width} columns. "
                    "Correct it, and put quotes around a cell that holds the separator."
                )
            cells += [""] * (width - len(cells))
        yield line, cells


def _refuse_total(last: Row, values: np.ndarray) -> None:
    """A row of totals would pass for the largest value, where it does the most harm."""
    line, cells = last
    rest = values[:-1][~np.isnan(values[:-1])]
    with np.errstate(over="ignore", invalid="ignore"):
        adds_up = len(rest) > 10 and values[-1] > rest.max()
        adds_up = adds_up and bool(np.isclose(values[-1], rest.sum(), rtol=1e-9, atol=0))
    if adds_up or any(_TOTAL.fullmatch(cell.strip()) for cell in cells):
        raise InputError(f"Line {line} looks like a row of totals, not data. Remove it.")
