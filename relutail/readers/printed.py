"""What a training loop prints: `loss=3.2`, `loss: 3.2` or `loss 3.2`, among other lines."""

import contextlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import pandas as pd

from relutail.readers import limits, names, numbers
from relutail.readers.data import Data, Request
from relutail.readers.table import Table, select

# With its unit, and with every mark between digits, so that 12:30 or 1,234 is not cut short.
_VALUE = re.compile(
    r"((?=[-+.\dnNiI])(?<![\w.+-])[-+]?+"
    r"(?:\.?\d++(?:[.,:]\d++)*+\.?+(?:[eE][-+]?\d++)?+[\w%]*+|(?i:nan|inf(?:inity)?)\b))"
)
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_WORD = r"[^\W\d][\w/.@-]*+"
_KEY = re.compile(
    rf"(?<![\w/.@=-])(?P<words>(?:{_WORD} ){{0,3}}{_WORD})(?: ?\([^()]*\))?['\"]?"
    r"(?:\s*+(?P<sign>[=:])\s*+(?:['\"\[]|[\w.]+\()?|\s++\[?)$"
)
_LEVEL = re.compile(r"DEBUG|INFO|WARN(ING)?|ERROR")
_QUALIFIER = re.compile(r"(?i)train(ing)?|val(id(ation)?)?|eval|test|grad(ient)?|avg|best")
_UNIT = re.compile(r"(?<=[\d.])(?:[^\W\d]+|%)$")
_CHARACTERS_AT_ONCE = 2**22


def keys_in(sample: str) -> tuple[list[str], bool]:
    """The keys that recur in `sample`, and whether it is plainly a log."""
    found = [_key(gap) for gap in _VALUE.split(_COLOUR.sub("", "\n" + sample))[:-1:2]]
    seen = Counter(key for key, _ in found if key)
    keys = [key for key, times in seen.items() if times > 1]
    signed = any(sign and seen[key] > 1 for key, sign in found)
    return keys, signed or bool(names.step_places(keys))


def read(text: str, request: Request) -> Data:
    found = _values_by_key(text)
    # What is printed only once is a setting, or a number in a sentence; 12:30 is a time of day.
    logged = [
        key for key, cells in found.items() if len(cells) > 1 and ":" not in str(cells.iloc[0])
    ]
    columns = [_without_unit(cells[~cells.index.duplicated()]) for cells in found.values()]
    numeric = [place for place, key in enumerate(found) if key in logged]
    # llm.c calls the step `s`. Elsewhere that may be seconds, which are not whole.
    s_counts = "s" in found and all(str(cell).isdecimal() for cell in found["s"].head(1000))
    if s_counts and request.column != "s" and not names.step_places(logged):
        columns[list(found).index("s")].name = "step"
    is_row = np.zeros(text.count("\n") + 2, bool)
    for place in numeric + (names.matches(list(found), request.column) if request.column else []):
        is_row[columns[place].index] = True
    marks = numbers.Marks(request.decimal)
    table = Table(columns, numeric, int(is_row.sum()), marks, is_log=True, what="key")
    data = select(table, request)
    if data.column in found and not (lines := found[data.column].index).is_unique:
        return data.after(
            f"Line {lines[lines.duplicated()][0]} holds {names.quoted(data.column)} "
            "more than once. The first is always read."
        )
    return data


def _values_by_key(text: str) -> dict[str, pd.Series]:
    """Each key's values, by line."""
    found, count = defaultdict(list), 0
    for line, chunk in _chunks(text):
        parts = np.array(_VALUE.split(_COLOUR.sub("", "\n" + chunk)), dtype=object)
        limits.check_count(count := count + len(parts) // 2)
        # The text between two numbers repeats from line to line, so each kind is parsed once.
        which, gaps = pd.factorize(parts[:-1:2])
        lines = line - 1 + np.cumsum(np.array([gap.count("\n") for gap in gaps], int)[which])
        keys = np.array([_key(gap)[0] or None for gap in gaps], dtype=object)[which]
        values = pd.Series(parts[1::2], pd.Index(lines, name="line"), object)
        for key, cells in values.groupby(keys, sort=False):
            found[key].append(_compact(cells))
    return {key: pd.concat(each).rename(key) for key, each in found.items()}


def _compact(cells: pd.Series) -> pd.Series:
    """As floats, which take an eighth of the room, if that leaves nothing to decide."""
    if numbers.proven_mark(cells.head(20)) == ".":
        with contextlib.suppress(ValueError):
            return cells if (floats := cells.astype(float)).hasnans else floats
    return cells


def _chunks(text: str) -> Iterator[tuple[int, str]]:
    start, line = 0, 1
    while start < len(text):
        end = text.find("\n", start + _CHARACTERS_AT_ONCE) + 1 or len(text)
        yield line, text[start:end]
        start, line = end, line + text.count("\n", start, end)


def _key(gap: str) -> tuple[str, bool]:
    """The key with which `gap` ends, if any, and whether = or : follows it."""
    return _key_at_end(gap.rpartition("\n")[2][-200:])


@lru_cache(maxsize=4096)
def _key_at_end(text: str) -> tuple[str, bool]:
    found = _KEY.search(text)
    # train.py:88, or a traceback's `line 88`, is a place in the code.
    if not found or found["words"].endswith(".py") or found["words"] == "line":
        return "", False
    *before, last = found["words"].split(" ")
    if (
        re.search(r"(^|\s)[\w/]+: ?$", text[: found.start()])
        and before[:1]
        and not _QUALIFIER.fullmatch(before[0])
    ):
        before = before[1:]  # the value of the key before, as in `mode: fast loss: 3.2`
    before = [word for word in before if not _LEVEL.fullmatch(word)]
    if names.step_places([last]) and before[-1:] not in (["per"], ["global"], ["Global"]):
        before = []
    elif found["sign"] == "=":  # such keys are single words, but `val loss` is not `loss`
        before = [word for word in before[-1:] if _QUALIFIER.fullmatch(word)]
    return " ".join([*before, last]), bool(found["sign"])


def _without_unit(cells: pd.Series) -> pd.Series:
    """Takes off a unit that every value has. Mixed units stay, to be refused as text."""
    unit = _UNIT.search(str(cells.iloc[0]))
    if unit and all(str(cell).endswith(unit[0]) for cell in cells):
        return cells.str.removesuffix(unit[0])
    return cells
