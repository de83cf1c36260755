"""The way in for a file, a folder or standard input. The content tells the format."""

import gzip
import io
import sys
import zlib
from pathlib import Path

from relutail.checks import InputError
from relutail.readers import arrays, events, folders, foreign, limits
from relutail.readers.data import Data, Request
from relutail.readers.names import quoted

_GZIP = b"\x1f\x8b"


def read(
    file: str,
    column: str | None = None,
    decimal: str | None = None,
    vectors: bool = False,
    counts: str | None = None,
    encoding: str = "utf-8",
) -> Data:
    """`column` and `counts` are names, or positions from 1. With `vectors`, a row is a vector."""
    if decimal is not None and decimal not in (".", ","):
        raise InputError(f"decimal must be . or , and not {quoted(decimal)}.")
    request = Request(column, counts, vectors, decimal)
    remarks: list[str] = []
    try:
        if file == "-":
            sources = [("Standard input", sys.stdin.buffer.read(limits.MAX_BYTES + 1))]
        else:
            paths, remarks = (
                folders.find_run(Path(file)) if file and Path(file).is_dir() else ([Path(file)], [])
            )
            limits.check_bytes(sum(path.stat().st_size for path in paths))
            sources = [(path.name, _content(path)) for path in paths]
    except OSError as error:
        raise InputError(f"Cannot read {quoted(file, 200)}: {error.strerror}.") from None
    limits.check_bytes(sum(len(content) for _, content in sources))
    sources = [(name, _unpacked(content, remarks)) for name, content in sources]
    if not any(content for _, content in sources):
        raise InputError(f"{'Standard input' if file == '-' else quoted(file, 200)} is empty.")
    return _by_format(sources, encoding, request).after(*remarks)


def _content(path: Path) -> bytes:
    with path.open("rb") as stream:
        return stream.read(limits.MAX_BYTES + 1)  # a pipe has no size to check first


def _unpacked(content: bytes, remarks: list[str]) -> bytes:
    if not content.startswith(_GZIP):
        return content
    unpacked = io.BytesIO()
    try:
        with gzip.open(io.BytesIO(content)) as stream:
            while part := stream.read1(2**20):
                unpacked.write(part)
                limits.check_bytes(unpacked.tell(), unpacked=True)
    except EOFError:
        remarks.append("The gzip file is cut off, and was read up to its last whole line.")
        return unpacked.getvalue().rpartition(b"\n")[0]
    except (OSError, zlib.error):
        raise InputError("The gzip file is damaged. Pack or copy it again.") from None
    return unpacked.getvalue()


def _by_format(sources: list[tuple[str, bytes]], encoding: str, request: Request) -> Data:
    name, content = sources[0]
    if (
        len(sources) > 1
        or events.recognises(content)
        or (folders.is_event_file(Path(name)) and b"\0" in content[:8])
    ):
        return events.read(sources, request)
    if content.startswith(arrays.SIGNATURES):
        return arrays.read(content, request)
    if request.vectors and request.column is not None:
        raise InputError("--vectors reads every numeric column. Leave out --column, or --vectors.")
    foreign.refuse_known(content)

    from relutail.readers import frames, text  # only these pay for importing pandas

    if content.startswith(b"PAR1") and (content.endswith(b"PAR1") or content[4:5] == b"\x15"):
        return frames.read_parquet(content, request)
    return text.read(content, encoding, request)
