"""Which kind of text a file is: JSON, a table, or a printed log."""

import io
import re

from relutail.checks import InputError
from relutail.readers import delimited, foreign, layout, limits, names, printed, records
from relutail.readers.data import Data, Request
from relutail.readers.names import quoted

_HEAD_LINES, _HEAD_CHARACTERS = 500, 200_000
_SAMPLE = 20_000


def read(content: bytes, encoding: str, request: Request) -> Data:
    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding, errors="replace").read()
    except (LookupError, ValueError):
        raise InputError(
            f"The file cannot be read with --encoding {quoted(encoding)}. "
            "Name a text encoding such as utf-8, cp1252, utf-16 or utf-16-le."
        ) from None
    foreign.refuse_binary(text)
    text = text.removeprefix("\ufeff").replace("\0", "\ufffd")  # pandas would end a cell at a NUL
    try:
        return _read(text, request)
    except InputError as error:
        if "\ufffd" not in str(error):
            raise
        raise InputError(
            f"{error} Some bytes are not {quoted(encoding)} text: "
            "name the file's encoding, as in --encoding cp1252."
        ) from None


def _read(text: str, request: Request) -> Data:
    if re.fullmatch(r"[-+\d.,;eE \t]++\s*", text):  # a list on one line
        text = re.sub(r",?[; \t]+" if re.search(r"\S[; \t]+\S", text) else ",", "\n", text)
    if not text or text.isspace():
        raise InputError("The file is empty, but for blank lines.")
    limits.check_count(text.count("\n"), "lines")
    head = _head(text)
    if (data := records.read(text, head, request)) is not None:
        return data
    # A log may open with pages of settings, and close with a traceback.
    starts = {0} if len(text) < 4 * _SAMPLE else {len(text) * part // 4 for part in (1, 2, 3)}
    sample = "\n".join(text[start : start + 4 * _SAMPLE // len(starts)] for start in starts)
    keys, is_log = printed.keys_in(sample)
    asked = (
        request.column is not None
        and not request.column.isdecimal()
        and bool(names.matches(keys, request.column))
    )
    try:
        table = layout.find(head, request.column, request.decimal)
    except InputError:
        if not (is_log or asked):
            raise
        table = None
    if table is not None and not _is_rather_a_log(table, keys, is_log, asked, request):
        return delimited.read(text, table, request)
    if is_log or asked:
        return printed.read(text, request)
    lines = head.rstrip().split("\n")
    raise InputError(
        f"No column of numbers was found. Line {len(lines)} is {quoted(lines[-1])}. Pass a table "
        "of bare numbers, without units, or a log with lines such as step=1 loss=2.5."
    )


def _head(text: str) -> str:
    """Enough of the first lines to show the layout."""
    end = 0
    for count in range(_HEAD_LINES):
        if count > 10 and end > _HEAD_CHARACTERS:
            break
        end = text.find("\n", end) + 1 or len(text)
    return text[:end]


def _is_rather_a_log(
    table: layout.Layout, keys: list[str], is_log: bool, asked: bool, request: Request
) -> bool:
    """`step 1 loss 2.5` is also four columns, and a table's text cells may hold `lr=0.1`."""
    if asked and table.separator == layout.SPACES:
        return True
    if request.column is not None:
        if request.column.isdecimal() or set(names.matches(table.header, request.column)) & set(
            table.numeric
        ):
            return False
        if asked:
            return True
    if not is_log or len(keys) < 2 or request.vectors:
        return False
    if table.separator == layout.SPACES:
        return len(table.numeric) > 1 or "s" in keys or bool(names.step_places(keys))
    return not any(table.header) and bool(names.step_places(keys))
