"""The layout of a text table, from its first lines: separator, header and numeric columns."""

import csv
import io
import re
import statistics
from dataclasses import dataclass

from relutail.checks import InputError
from relutail.readers.names import folded
from relutail.readers.numbers import is_number, is_text, parse, proven_mark

WHOLE_LINE, SPACES = "\x1f", " "  # no table holds the first, so it splits nothing
COMMENT = "\x1e"  # stands in for a comment, to keep the line numbers
MOST_LINES = 50  # above a table, or within one row
_HOLDS_A_NUMBER = re.compile(r"(?<![\w.])\d|^#")
_YEAR = re.compile(r"19\d\d|20[0-4]\d")

Row = tuple[int, list[str]]  # the line number, and the cells


@dataclass(frozen=True)
class Layout:
    separator: str
    first_line: int  # of the data, which may start with blank lines
    header: list[str]  # of every column; empty where it has no name
    numeric: list[int]
    marks: list[str | None]  # each column's decimal mark, if its first numbers prove one
    row_numbers: bool  # in the first column
    remarks: list[str]


def tidy(text: str, separator: str) -> str:
    """`text` without its comments. A line with cells in it may be a row that starts with #."""
    if separator == SPACES:
        text = re.sub(r"\n +", "\n", "\n" + text.replace("\t", " "))[1:]
        if '""' in text:  # or an empty cell would look like a short row
            text = re.sub(r'(?<= )""(?!\S)|(?<!\S)""(?= )', "NA", text)
    if separator in (SPACES, WHOLE_LINE):
        ends = " " if separator == SPACES else ",; \t"
        if any(end in text for end in ends):
            text = re.sub(rf"(?m)(?<![{ends}])[{ends}]++$", "", text)
    rest = ".*" if separator == SPACES else f"[^{separator}\n]*"
    return re.sub(rf"\n(# |```){rest}(?![^\n])", "\n" + COMMENT, "\n" + text)[1:]


def _rows(text: str, separator: str, last_resort: bool = False) -> list[Row]:
    """The rows that hold something. They may differ in width, which pandas would not tell."""
    lines = io.StringIO(tidy(text, separator))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows, line = [], 1
    try:
        for cells in reader:
            if reader.line_num > line + MOST_LINES:
                raise csv.Error("a quotation mark is not closed")
            if _filled(cells):
                rows.append((line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        if last_resort:
            raise InputError(f"Line {line} cannot be read: {error}. Check its quotes.") from None
        return []
    return rows


def find(head: str, column: str | None, decimal: str | None) -> Layout | None:
    """None if there is no column of numbers."""
    separator = _separator(head, column, decimal)
    rows = _rows(head, separator, last_resort=True)
    width = _usual_width(rows)
    numeric = [place for place in range(width) if _mostly_numbers(rows, place)]
    if not numeric:
        return None
    start, remarks = _first_data_row(rows, numeric, column), []
    if not start and _numbers_are_names(rows, numeric):
        start, remarks = 1, [f"Line {rows[0][0]} was read as the header. If it is data, add one."]
    above = [cells for _, cells in rows[:start]]
    # NumPy writes its header as a comment.
    comments = [line[2:] for line in head.split("\n")[: rows[start][0]] if line.startswith("# ")]
    offered = above or [cells for _, cells in _rows("\n".join(comments), separator)]
    # The row that names `column`, or else the fullest, and the lowest of those.
    header = max(offered[::-1], key=lambda row: (_names(row, column), _filled(row)), default=[])
    firsts = [cells[0].strip() for _, cells in rows[start:]]
    numbered = width > 1 and all(map(str.isdecimal, firsts))
    named = separator != "," and _names(header, column)  # an extra comma may be a decimal mark
    if above and len(header) == width - 1 and _has_row_names(head, rows[start:], named):
        header = ["", *header]
    if len(header) != width and (
        separator == SPACES or not above or _filled(header) < len(numeric)
    ):
        header = []  # a title
    first_line = rows[start - 1][0] + 1 if start else rows[0][0]
    if len(above) > bool(header):
        remarks.append(f"The data start at line {first_line}; the text above was skipped.")
    numbered = numbered and bool(header) and not header[0].strip()
    header = [name.removeprefix("# ").strip() for name in header] or [""] * width
    numeric = [place for place in numeric if place < len(header)]
    marks = [
        proven_mark(_cells(rows[start:], at)) if at in numeric else None
        for at in range(len(header))
    ]
    return Layout(separator, first_line, header, numeric, marks, numbered, remarks)


def _separator(head: str, column: str | None, decimal: str | None) -> str:
    for separator in "\t;|,":
        rows = _rows(head, separator)
        if (separator != "," and _splits_numbers(rows)) or _fills_one_column(rows):
            return separator
    whole, spaced = _rows(head, WHOLE_LINE), _rows(head, SPACES)
    if _mostly_numbers(whole, 0):
        asked = decimal and column is None and parse(whole[-1][1][0], decimal) is not None
        if asked or not _is_also_a_table(head, whole):
            return WHOLE_LINE
    # Commas inside space-separated numbers are decimal marks.
    all_numbers = all(_mostly_numbers(spaced, place) for place in range(_usual_width(spaced)))
    if _splits_numbers(spaced) and (all_numbers or not _splits_numbers(_rows(head, ","))):
        return SPACES
    return ","


def _fills_one_column(rows: list[Row]) -> bool:
    """Whether a header names several columns, and all but one are empty."""
    shapes = {(len(cells), _filled(cells)) for _, cells in rows[1:]}
    return bool(shapes) and _filled(rows[0][1]) > 1 and shapes == {(len(rows[0][1]), 1)}


def _is_also_a_table(head: str, whole: list[Row]) -> bool:
    """Whether lines such as 12,5 or 1 234 may well be two columns."""
    numbers = [place for place, (_, cells) in enumerate(whole) if is_number(cells[0])]
    above = [line for line, cells in whole[: numbers[0]] if not is_number(cells[0].strip(","))]
    for separator in (",", SPACES):
        widths = {line: _filled(cells) for line, cells in _rows(head, separator)}
        data = {widths.get(whole[place][0], 0) for place in numbers}
        header = widths.get(above[-1]) if above else None
        even = len(data) == 1 and header in (None, *data)
        if max(data) > 1 and (even or (separator == "," and header == max(data))):
            return True
    return False


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _usual_width(rows: list[Row]) -> int:
    widths = [len(cells) for _, cells in rows if any(map(is_number, cells))]
    return max(statistics.multimode(widths), default=0)


def _splits_numbers(rows: list[Row]) -> bool:
    split_rows = sum(_filled(cells) > 1 and any(map(is_number, cells)) for _, cells in rows)
    unsplit = sum(len(cells) == 1 and any(map(str.isdigit, cells[0])) for _, cells in rows)
    return split_rows > unsplit


def _cells(rows: list[Row], place: int) -> list[str]:
    return [cells[place] for _, cells in rows if place < len(cells)]


def _mostly_numbers(rows: list[Row], place: int) -> bool:
    cells = _cells(rows, place)
    first = next((index for index, cell in enumerate(cells) if is_number(cell)), len(cells))
    rest = cells[min(first, MOST_LINES) :]
    return sum(map(is_number, rest)) > sum(map(is_text, rest))


def _first_data_row(rows: list[Row], numeric: list[int], column: str | None) -> int:
    """The place of the row after the titles and headers. Text below that row is an error."""
    top, start = rows[:MOST_LINES], 0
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
            heading = wordy and (len(held) > 1 or (len(cells) == 1 and not _names(above, column)))
        if heading or _names(cells, column):
            start = place + 1
    return start


def _numbers_are_names(rows: list[Row], numeric: list[int]) -> bool:
    """Whether a first row with no text above the numbers is a header all the same."""
    first, *rest = (cells for _, cells in rows)
    if len(rest) < 2:
        return False
    if not first[0] and all(first[1:]) and all(cells[0].isdecimal() for cells in rest):
        return numeric == [0] or first[1] == "0" or rest[0][0] == "0"  # above pandas' index
    years = [all(at < len(row) and _YEAR.fullmatch(row[at]) for at in numeric) for _, row in rows]
    fractions = any(not cell.isdecimal() and is_number(cell) for cell in rest[0] + rest[1])
    if years[0] and not all(years[1:3]):
        return len(numeric) > 1 or (not any(years[1:]) and (fractions or len(first) > 1))
    return fractions and len(first) > 2 and first == list(map(str, range(len(first))))


def _has_row_names(head: str, rows: list[Row], named: bool) -> bool:
    """Whether a row that is one name short is the header of R's write.table, and no title."""
    firsts = [cells[0] for _, cells in rows]
    counted = any(firsts == [str(start + at) for at in range(len(rows))] for start in (0, 1))
    in_quotes = all(line[:1] == '"' for line in head.split("\n")[rows[0][0] - 2 : rows[0][0]])
    alike = all(map(str.isdecimal, firsts)) or all(map(is_text, firsts))
    return counted or ((in_quotes or named) and alike and len(set(firsts)) == len(rows))


def _names(cells: list[str], column: str | None) -> bool:
    """Whether `cells` hold the name `column`, and it is not a position."""
    if column is None or (column.isdecimal() and len(column) < 10 and int(column) <= len(cells)):
        return False
    return any(folded(cell.removeprefix("# ")) == folded(column) for cell in cells)
