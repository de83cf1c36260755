"""The layout of a text table, from its first lines: separator, header and numeric columns."""

import csv
import re
import statistics
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from relutail.checks import InputError
from relutail.readers.numbers import is_number, is_text, parse, quoted

WHOLE_LINE, SPACES = "\x1f", " "  # no table holds the first, so it splits nothing
_COMMENT = "\x1e"  # stands in for a comment, to keep the line numbers
_MOST_LINES_ABOVE = 50
_HOLDS_A_NUMBER = re.compile(r"(?<![\w.])\d|^#")

Row = tuple[int, list[str]]  # the line number, and the cells


@dataclass(frozen=True)
class Layout:
    separator: str
    first_line: int  # of the data, which may start with blank lines
    names: list[str]  # of every column; its position, from 1, if it has no other
    numeric: list[int]
    lines_above: int  # that hold something, besides the header


def split(lines: Iterable[str], separator: str) -> Iterator[Row]:
    if separator == SPACES:
        lines = (line.replace("\t", " ").strip() for line in lines)
    elif separator == WHOLE_LINE:
        lines = (line.rstrip(",; \t\r\n") for line in lines)
    lines = (_COMMENT if _is_comment(line, separator) else line for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=False)
    line = 1
    try:
        for cells in reader:
            if reader.line_num > line + _MOST_LINES_ABOVE:
                raise csv.Error("a quotation mark is not closed")
            if cells != [_COMMENT]:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"Line {line} cannot be read: {error}. Check its quotes.") from None


def find(head: list[str], column: str | None, decimal: str | None) -> Layout:
    separator = _separator(head, column, decimal)
    rows = _filled_rows(head, separator)
    width = _usual_width(rows)
    numeric = [place for place in range(width) if _mostly_numbers(rows, place)]
    if not numeric:
        example = f" Line {rows[-1][0]} is {quoted(head[rows[-1][0] - 1])}." if rows else ""
        raise InputError(
            f"No column of numbers was found.{example} "
            "The file must be UTF-8 text, CSV or TSV, or .npy or .npz."
        )
    start = _first_data_row(rows, numeric, column)
    above = [cells for _, cells in rows[:start]]
    first_line = rows[start - 1][0] + 1 if start else rows[0][0]
    # NumPy writes its header as a comment.
    comments = [line[2:] for line in head[: rows[start][0]] if line.startswith("# ")]
    names = _header(above or [cells for _, cells in _filled_rows(comments, separator)], column)
    if len(names) != width and (separator == SPACES or not above or _filled(names) < len(numeric)):
        names = []  # a title
    lines_above = max(len(above) - bool(names), 0)
    names = [name.removeprefix("# ").strip() for name in names] or [""] * width
    labels = [name or str(place) for place, name in enumerate(names, 1)]
    numeric = [place for place in numeric if place < len(labels)]
    return Layout(separator, first_line, labels, numeric, lines_above)


def same_name(a: str, b: str) -> bool:
    a, b = (" ".join(unicodedata.normalize("NFKC", name).casefold().split()) for name in (a, b))
    return a == b


def _is_comment(line: str, separator: str) -> bool:
    """A line with cells in it may be a row whose first cell starts with #."""
    return line.startswith(("# ", "```")) and (separator == SPACES or separator not in line)


def _separator(head: list[str], column: str | None, decimal: str | None) -> str:
    for separator in "\t;|":
        if _splits_numbers(_filled_rows(head, separator)):
            return separator
    whole = _filled_rows(head, WHOLE_LINE)
    if _mostly_numbers(whole, 0):
        asked = decimal and column is None and parse(whole[-1][1][0], decimal) is not None
        if asked or not _is_also_a_table(head, whole):
            return WHOLE_LINE
    # Commas inside space-separated numbers are decimal marks.
    spaced = _filled_rows(head, SPACES)
    if _splits_numbers(spaced) and all(
        _mostly_numbers(spaced, place) for place in range(_usual_width(spaced))
    ):
        return SPACES
    if _splits_numbers(spaced) and not _splits_numbers(_filled_rows(head, ",")):
        return SPACES
    return ","


def _is_also_a_table(head: list[str], whole: list[Row]) -> bool:
    """Whether lines such as 12,5 or 1 234 may well be two columns."""
    start = next(place for place, (_, cells) in enumerate(whole) if is_number(cells[0]))
    for separator in (",", SPACES):
        widths = [_filled(cells) for _, cells in _filled_rows(head, separator)]
        data = [
            width for width, (_, cells) in zip(widths, whole, strict=False) if is_number(cells[0])
        ]
        header = widths[start - 1] if start else None
        if min(data) == max(data) > 1 and header in (None, data[0]):
            return True
        if separator == "," and header == max(data) > 1:
            return True
    return False


def _filled_rows(lines: list[str], separator: str) -> list[Row]:
    try:
        return [(line, cells) for line, cells in split(lines, separator) if _filled(cells)]
    except InputError:
        if separator == ",":  # the last resort, so the user must hear of it
            raise
        return []


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _usual_width(rows: list[Row]) -> int:
    widths = [len(cells) for _, cells in rows if any(map(is_number, cells))]
    return max(statistics.multimode(widths), default=0)


def _splits_numbers(rows: list[Row]) -> bool:
    split_rows = sum(_filled(cells) > 1 and any(map(is_number, cells)) for _, cells in rows)
    unsplit = sum(len(cells) == 1 and any(map(str.isdigit, cells[0])) for _, cells in rows)
    return split_rows > unsplit


def _mostly_numbers(rows: list[Row], place: int) -> bool:
    cells = [cells[place] for _, cells in rows if place < len(cells)]
    first = next((index for index, cell in enumerate(cells) if is_number(cell)), len(cells))
    rest = cells[min(first, _MOST_LINES_ABOVE) :]
    return sum(map(is_number, rest)) > sum(map(is_text, rest))


def _first_data_row(rows: list[Row], numeric: list[int], column: str | None) -> int:
    """The place of the row after the titles and headers. Text below that row is an error."""
    top = rows[:_MOST_LINES_ABOVE]
    start = 0
    for place, (line, cells) in enumerate(top[:-1]):
        # Details above a header, such as "Rows,300", are narrower than it is.
        if any(_filled(earlier) >= _filled(cells) for _, earlier in top[start:place]):
            break
        held = [cells[each] for each in numeric if each < len(cells)]
        heading = any(map(is_text, held))
        line_above, above = top[start - 1]
        if heading and start and line_above == line - 1 and _filled(above) == _filled(cells):
            # Right below what may be the header, this may be a spoilt row of data.
            wordy = not any(_HOLDS_A_NUMBER.search(cell.strip()) for cell in held)
            below_title = len(cells) == 1 and not _names(above, column)
            heading = wordy and (below_title or len(held) > 1)
        if heading or _names(cells, column):
            start = place + 1
    return start


def _names(cells: list[str], column: str | None) -> bool:
    """Whether `cells` hold the name `column`, and it is not a position."""
    if column is None or (column.isdecimal() and int(column) <= len(cells)):
        return False
    return any(same_name(cell.removeprefix("# "), column) for cell in cells)


def _header(above: list[list[str]], column: str | None) -> list[str]:
    """The row that names `column`, or else the fullest, and the lowest of those."""
    return max(
        reversed(above), key=lambda cells: (_names(cells, column), _filled(cells)), default=[]
    )
