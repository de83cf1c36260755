"""What a training loop prints: `loss=3.2`, `loss: 3.2` or `loss 3.2`, among other lines."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import pandas as pd

from relutail.readers import limits, names, numbers
from relutail.readers.data import Data, Request
from relutail.readers.numbers import JOINT
from relutail.readers.table import Column, Table, select, text_column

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
_UNIT = re.compile(r"(?<=[\d.])(?:[^\W\d]+|%)(?=\0|$)")
_CHARACTERS_AT_ONCE = 2**22


def keys_in(sample: str) -> tuple[list[str], bool]:
    """The keys that recur in `sample`, and whether it is plainly a log."""
    found = [_key(gap) for gap in _VALUE.split(_COLOUR.sub("", "\n" + sample))[:-1:2]]
    seen = Counter(key for key, _ in found if key)
    keys = [key for key, times in seen.items() if times > 1]
    signed = any(sign and seen[key] > 1 for key, sign in found)
    return keys, signed or bool(names.step_places(keys))


def read(text: str, request: Request) -> Data:
    blocks, lines = _values_by_key(text)
    keys = list(blocks)
    # What is printed only once is a setting, or a number in a sentence; 12:30 is a time of day.
    numeric = [
        at for at, key in enumerate(keys) if len(lines[key]) > 1 and ":" not in blocks[key][0]
    ]
    shown = list(keys)
    # llm.c calls the step `s`. Elsewhere that may be seconds, which are not whole.
    counts_steps = "s" in keys and blocks["s"][0].replace(JOINT, "").isdecimal()
    if (
        counts_steps
        and request.column != "s"
        and not names.step_places([keys[at] for at in numeric])
    ):
        shown[keys.index("s")] = "step"
    is_row = np.zeros(text.count("\n") + 2, bool)
    for place in numeric:
        is_row[lines[keys[place]]] = True
    for place in names.matches(shown, request.column) if request.column else []:
        is_row[lines[keys[place]]] = True
    rows = np.flatnonzero(is_row)

    def spread(key: str, cells: np.ndarray, fill: object) -> np.ndarray:
        """The first value of `key` on each line."""
        by_line = np.full(len(is_row), fill, cells.dtype)
        by_line[lines[key][::-1]] = cells[::-1]
        return by_line[rows]

    def column(place: int) -> Column:
        key = keys[place]
        found = text_column(shown[place], _without_unit(blocks[key]), lines[key], request.decimal)
        unlogged = spread(key, np.zeros(len(lines[key]), bool), True)
        remarks = found.remarks
        for line in lines[key][1:][np.diff(lines[key]) == 0][:1]:
            remarks += (
                f"Line {line} holds {names.quoted(key)} more than once. The first is always read.",
            )
        return Column(spread(key, found.numbers, np.nan), unlogged, remarks)

    def labels(place: int) -> np.ndarray:
        return spread(keys[place], numbers.cells_of(blocks[keys[place]]), "")

    return select(Table(shown, numeric, column, labels, rows, is_log=True, what="key"), request)


def _values_by_key(text: str) -> tuple[dict[str, list[str]], dict[str, np.ndarray]]:
    """Each key's values in joined blocks, and their lines."""
    blocks, lines = defaultdict(list), defaultdict(list)
    count = 0
    for line, chunk in _chunks(text):
        parts = np.array(_VALUE.split(_COLOUR.sub("", "\n" + chunk)), dtype=object)
        values = parts[1::2]
        limits.check_count(count := count + len(values))
        # The text between two numbers repeats from line to line, so each kind is parsed once.
        which, gaps = pd.factorize(parts[:-1:2])
        at = line - 1 + np.cumsum(np.array([gap.count("\n") for gap in gaps], int)[which])
        key_of_gap, keys = pd.factorize(np.array([_key(gap)[0] for gap in gaps], dtype=object))
        key_of_value = key_of_gap[which]
        by_key = np.split(
            np.argsort(key_of_value, kind="stable"), np.cumsum(np.bincount(key_of_value))
        )
        for key, places in zip(keys, by_key, strict=False):
            if key:
                blocks[key].append(JOINT.join(values[places].tolist()))
                lines[key].append(at[places])
    return dict(blocks), {key: np.concatenate(each) for key, each in lines.items()}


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


def _without_unit(blocks: list[str]) -> list[str]:
    """Takes off a unit that every value has. Mixed units stay, to be refused as text."""
    unit = _UNIT.search(blocks[0].partition(JOINT)[0])
    if unit is None:
        return blocks
    ending = unit[0] + JOINT
    ended = [block + JOINT for block in blocks]
    if any(block.count(ending) != block.count(JOINT) for block in ended):
        return blocks
    return [block.replace(ending, JOINT)[:-1] for block in ended]
