"""JSON: a record a line, a Hugging Face trainer_state.json, a list of records, or lists by name."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from relutail.checks import InputError
from relutail.readers import limits, names, numbers
from relutail.readers.data import Data, Request
from relutail.readers.names import listed, quoted
from relutail.readers.table import Column, Table, select

_WRAPPING = re.compile(r"^(```|//).*", re.MULTILINE)
_OPENING = re.compile(r'\s*(\{\s*"|\[\s*\{)')
_RECORD = re.compile(r'\{\s*(".*)?\},?')
_decode = json.JSONDecoder().raw_decode

Cells = dict[str, tuple[list[int], list[Any]]]  # for each key, its rows and its values


def read(text: str, head: str, request: Request) -> Data | None:
    """None if `text` is not JSON."""
    if _WRAPPING.match(head):  # a code fence, or a comment
        text, head = _WRAPPING.sub("", text), _WRAPPING.sub("", head)
    lines = [line.strip() for line in head.split("\n") if line.strip()]
    whole = [bool(_RECORD.fullmatch(line)) for line in lines]
    bracketed = bool(lines) and lines[0][0] in "{["
    by_line = any(whole[:1]) or sum(whole) > len(lines) / 2
    try:
        if bracketed:
            try:
                return _from_document(json.loads(text), request)
            except json.JSONDecodeError as error:
                if _OPENING.match(text) and not by_line:
                    raise _broken(error.lineno, error.msg) from None
        if by_line:
            return _from_lines(text, request)
    except InputError:
        raise
    except (RecursionError, ValueError, OverflowError):
        raise InputError(
            "The JSON is nested too deeply, or holds a number too large for float64. Correct it."
        ) from None
    return None


def _broken(line: int, cause: str) -> InputError:
    cause = cause.removesuffix(" at").removesuffix(" starting")
    return InputError(
        f"Line {line} is not valid JSON: {cause}. Correct it, or save the file again."
    )


def _from_lines(text: str, request: Request) -> Data:
    lines: list[int] = []
    broken: list[tuple[int, str]] = []
    skipped: list[int] = []

    def records() -> Iterator[dict[str, Any]]:
        for number, line in enumerate(text.split("\n"), 1):
            if not (line := line.strip()):
                continue
            if line[0] != "{":
                skipped.append(number)
                continue
            try:
                record, end = _decode(line)
                if line[end:] not in ("", ","):
                    raise json.JSONDecodeError("Extra data", line, end)
            except json.JSONDecodeError as error:
                broken.append((number, error.msg))
            else:
                lines.append(number)
                yield record

    cells, count = _by_key(records())
    # A kill cuts one line short, and a restart may write on after it. More is another fault.
    if len(broken) > max(1, count / 100):
        raise _broken(*broken[0])
    remarks = []
    if broken:
        remarks.append(
            f"Lines that are cut off or broken were skipped: {_some(at for at, _ in broken)}."
        )
    if skipped:
        remarks.append(f"Lines that are not JSON records were skipped: {_some(skipped)}.")
    return select(_table(cells, count, np.array(lines)), request).after(*remarks)


def _some(lines: Iterable[int]) -> str:
    first, *rest = lines
    return f"line {first}" + (f" and {len(rest):,} more" if rest else "")


def _from_document(document: Any, request: Request) -> Data:
    if isinstance(document, dict):
        lists = dict(_lists_in({"data": document} if _is_numbered(document) else document))
        lists.pop("schema.fields", None)  # pandas' description of the columns
        logs = [key for key, items in lists.items() if isinstance(items[0], dict)]
        if "log_history" in document:
            document = document["log_history"]
        elif {"columns", "data"} <= set(lists) and isinstance(lists["data"][0], list):
            document = [
                dict(zip(map(str, lists["columns"]), row, strict=False))
                for row in lists["data"]
                if isinstance(row, list)
            ]
        elif len(logs) > 1:
            raise InputError(f"The JSON holds several logs: {listed(logs)}. Save one alone.")
        elif logs:
            document = lists[logs[0]]
        elif lists:
            return _from_lists(lists, request)
        else:
            document = [document]
    if not isinstance(document, list) or not document:
        raise InputError("The JSON holds no records and no numbers. Pass a log with some steps.")
    is_log = isinstance(document[0], dict)
    return select(_table(*_by_key(map(_as_record, document)), is_log=is_log), request)


def _as_record(item: Any) -> dict[str, Any]:
    if isinstance(item, dict):
        return item
    return {str(at): cell for at, cell in enumerate(item if isinstance(item, list) else [item], 1)}


def _is_numbered(mapping: dict[str, Any]) -> bool:
    """pandas saves a list as a mapping from its row numbers."""
    return bool(mapping) and all(map(str.isdecimal, mapping))


def _lists_in(document: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, list[Any]]]:
    for key, value in document.items():
        if isinstance(value, dict) and _is_numbered(value):
            yield prefix + key, list(value.values())
        elif isinstance(value, dict):
            yield from _lists_in(value, f"{prefix}{key}.")
        elif isinstance(value, list) and value:
            yield prefix + key, value


def _from_lists(lists: dict[str, list[Any]], request: Request) -> Data:
    """Only lists as long as the chosen one can hold its steps or counts."""
    keys = list(lists)
    numeric = [place for place, key in enumerate(keys) if _is_numeric(lists[key])]
    if request.column is not None:
        length = len(lists[keys[names.find(keys, numeric, request.column, "key")]])
    else:
        places = names.candidates(keys, numeric) or [0]
        if len({len(lists[keys[place]]) for place in places}) > 1:
            names.only(keys, places, request, "key")
        length = len(lists[keys[places[0]]])
    rows = list(range(length))
    cells = {
        key: (rows, items) if len(items) == length else ([], []) for key, items in lists.items()
    }
    return select(_table(cells, length, is_log=False), request)


def _by_key(records: Iterable[dict[str, Any]]) -> tuple[Cells, int]:
    """The records' values under their keys, nested ones as `a.b`, and the number of records."""
    cells: Cells = defaultdict(lambda: ([], []))

    def add(record: dict[str, Any], row: int, prefix: str) -> None:
        for key, value in record.items():
            if type(value) is dict:
                add(value, row, f"{prefix}{key}.")
            else:
                rows, values = cells[prefix + key]
                rows.append(row)
                values.append(value)

    count = 0
    for count, record in enumerate(records, 1):
        add(record, count - 1, "")
    limits.check_count(count)
    return dict(cells), count


def _number(value: Any) -> float | None:
    """W&B writes NaN as a string, and some loggers every number."""
    if isinstance(value, str):
        return numbers.parse(value, ".")
    return np.nan if value is None else value if type(value) in (int, float) else None


def _is_numeric(values: list[Any]) -> bool:
    sample = list(islice((value for value in values if value is not None and value != ""), 200))
    return sum(_number(value) is not None for value in sample) > len(sample) / 2


def _table(cells: Cells, count: int, lines: np.ndarray | None = None, is_log: bool = True) -> Table:
    keys = list(cells)

    def column(place: int) -> Column:
        rows, values = cells[keys[place]]
        found, unlogged, empty = np.full(count, np.nan), np.ones(count, bool), np.zeros(count, bool)
        if not set(map(type, values)) <= {int, float}:
            parsed = list(map(_number, values))
            if None in parsed:
                at = parsed.index(None)
                where = f"record {rows[at] + 1}" if lines is None else f"line {lines[rows[at]]}"
                raise InputError(
                    f"There is text among the numbers of {quoted(keys[place])}: {where} holds "
                    f"{quoted(str(values[at]))}. Make it a number, or null."
                )
            empty[rows] = [
                x != x and "nan" not in str(value).lower()
                for x, value in zip(parsed, values, strict=True)
            ]
            values = parsed
        places = np.array(rows, int)
        found[places], unlogged[places] = values, empty[places]
        return Column(found, unlogged, empty=empty)

    def labels(place: int) -> np.ndarray:
        rows, values = cells[keys[place]]
        found = np.full(count, "", dtype=object)
        found[rows] = ["" if value is None else str(value) for value in values]
        return found

    numeric = [place for place, key in enumerate(keys) if _is_numeric(cells[key][1])]
    hint = " If each row is a vector, pass --vectors."
    return Table(keys, numeric, column, labels, lines, is_log, what="key", hint=hint)
