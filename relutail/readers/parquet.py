"""Parquet, which tells a missing value from a NaN, and gives up one column at a time."""

import numpy as np

from relutail.checks import InputError
from relutail.readers import limits
from relutail.readers.data import Data, Request
from relutail.readers.extra import from_extra
from relutail.readers.names import quoted
from relutail.readers.table import Column, Table, select


def recognises(content: bytes) -> bool:
    return content.startswith(b"PAR1") and (content.endswith(b"PAR1") or content[4:5] == b"\x15")


def read(content: bytes, request: Request) -> Data:
    with from_extra("Parquet"):
        import pyarrow as pa
    try:
        return select(_table(content), request)
    except (pa.ArrowException, OSError, UnicodeError):
        raise InputError(
            "The Parquet file is damaged, or its writer never closed it. Save it again."
        ) from None


def _table(content: bytes) -> Table:
    with from_extra("Parquet"):
        import pyarrow as pa
        import pyarrow.parquet as pq

    file = pq.ParquetFile(pa.BufferReader(content))
    count = file.metadata.num_rows
    limits.check_count(count)

    def flat(table: pa.Table) -> pa.Table:
        while any(map(pa.types.is_struct, table.schema.types)):
            table = table.flatten()
        return table

    schema = flat(file.schema_arrow.empty_table()).schema
    # pandas saves an evenly spaced index as its bounds alone.
    indexes = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
    ranges = [index for index in indexes if isinstance(index, dict) and index.get("name")]
    keys = [*schema.names, *(str(index["name"]) for index in ranges)]
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    numeric = [at for at, kind in enumerate(schema.types) if any(test(kind) for test in tests)]
    numeric += range(len(schema), len(keys))

    def load(place: int) -> pa.Array:
        if place >= len(schema):
            index = ranges[place - len(schema)]
            return pa.array(index["start"] + index["step"] * np.arange(count))
        table = flat(file.read([keys[place]]))
        same_name = table.schema.get_all_field_indices(keys[place])
        return table.column(same_name[keys[:place].count(keys[place])]).combine_chunks()

    def column(place: int) -> Column:
        if place not in numeric:
            raise InputError(
                f"{quoted(keys[place])} holds {quoted(str(schema.types[place]))}, not numbers. "
                "Choose another column."
            )
        cells = load(place)
        empty = cells.is_null().to_numpy(zero_copy_only=False)
        return Column(cells.to_numpy(zero_copy_only=False).astype(np.float64), empty, empty=empty)

    def labels(place: int) -> np.ndarray:
        return np.array(
            ["" if cell is None else str(cell) for cell in load(place).to_pylist()], dtype=object
        )

    return Table(keys, numeric, column, labels, hint=" If each row is a vector, pass --vectors.")
