"""CSV, TSV and other text tables."""

import re
from dataclasses import replace

import numpy as np

from relutail.checks import InputError
from relutail.readers import cells, limits, names, numbers
from relutail.readers.data import Data, Request
from relutail.readers.layout import COMMENT, SPACES, Layout, tidy
from relutail.readers.numbers import JOINT
from relutail.readers.table import COMMA_REMARK, Column, Table, select, text_column

_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)


def read(text: str, layout: Layout, request: Request) -> Data:
    if request.vectors:
        limits.check_count(text.count("\n") * len(layout.numeric))
    *above, body = text.split("\n", layout.first_line - 1)
    header = [name or str(place) for place, name in enumerate(layout.header, 1)]
    if above and above[-1].strip() and names.step_places(header):  # a restart repeats the header
        body = body.replace(f"\n{above[-1]}\n", f"\n{COMMENT}\n")
    body = tidy(body, layout.separator).rstrip()
    plain = cells.as_numbers(body, layout) if request.decimal != "," else None
    table, remarks = (
        _from_text(body, header, layout, request)
        if plain is None
        else (_from_numbers(plain, header, layout), [])
    )
    # A log may fill a column long after its first lines.
    numeric = table.numeric if names.step_places(header) else layout.numeric
    halves = len(header) == 2 and layout.separator in (",", SPACES)
    hint = (
        " If each row is a vector, pass --vectors"
        + "; if it is one number, pass --decimal with its decimal mark" * halves
        + "."
    )
    data = select(
        replace(table, numeric=numeric, row_numbers=[0] * layout.row_numbers, hint=hint), request
    )
    if (
        data.steps is None
        and data.counts is None
        and data.lines is not None
        and _ends_in_its_sum(data.values)
    ):
        raise _totals(data.lines[-1])
    return replace(data, remarks=(*data.remarks, *remarks, *layout.remarks))


def _from_numbers(plain: np.ndarray, header: list[str], layout: Layout) -> Table:
    empty = np.isnan(plain)
    return Table(
        header,
        np.flatnonzero(~empty.all(axis=0)).tolist(),
        lambda place: Column(plain[:, place].copy(), empty[:, place], empty=empty[:, place]),
        lambda place: np.where(empty[:, place], "", plain[:, place].astype(object)),
        layout.first_line + np.arange(len(plain)),
    )


def _from_text(
    body: str, header: list[str], layout: Layout, request: Request
) -> tuple[Table, list[str]]:
    blocks, lines = cells.as_text(body, layout)
    if any(_TOTAL.fullmatch(each[-1].rpartition(JOINT)[2].strip()) for each in blocks if each):
        raise _totals(lines[-1])
    decimal, point_is_usual = request.decimal, layout.separator != ";"
    if request.vectors and decimal is None:  # one column's 2,5 settles another's 1.234
        together = [block for place in layout.numeric for block in blocks[place]]
        _, decimal = numbers.read(
            together, np.tile(lines, len(layout.numeric)), None, point_is_usual
        )
    table = Table(
        header,
        sorted(
            {*layout.numeric, *(at for at, each in enumerate(blocks) if _opens_with_number(each))}
        ),
        lambda place: text_column(header[place], blocks[place], lines, decimal, point_is_usual),
        lambda place: numbers.cells_of(blocks[place]),
        lines,
    )
    return table, [COMMA_REMARK] * (decimal == "," and request.decimal is None)


def _opens_with_number(blocks: list[str]) -> bool:
    first = next(filter(None, (block.lstrip(JOINT) for block in blocks)), "")
    return numbers.is_number(first.partition(JOINT)[0])


def _ends_in_its_sum(values: np.ndarray) -> bool:
    values = values if values.ndim == 1 else values[:, 0]
    rest = values[:-1][~np.isnan(values[:-1])]
    if len(rest) <= 10 or not rest.max() < values[-1] < np.inf:
        return False
    with np.errstate(over="ignore", invalid="ignore"):
        return bool(np.isclose(values[-1], rest.sum(), rtol=1e-9, atol=0))


def _totals(line: int) -> InputError:
    """A row of totals would pass for the largest value, where it does the most harm."""
    return InputError(f"Line {line} looks like a row of totals, not data. Remove it.")
