"""TensorBoard's event files.

TensorBoard's own classes decode each event. Its loaders are not used: without TensorFlow they
compute every checksum in Python, which takes several times as long.
"""

import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from relutail.checks import InputError
from relutail.readers import names, steps
from relutail.readers.data import Data, Request
from relutail.readers.extra import from_extra
from relutail.readers.names import quoted

# A record is its length, the length's checksum, an event, and the event's checksum.
_HEADER, _CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")
_PLACEHOLDER = "hp_metric"  # Lightning logs it once, as -1

Scalars = dict[str, list[float]]  # for each tag: step, value, time, step, value, time, …


def recognises(content: bytes) -> bool:
    return content[:64].find(b"brain.Event:", _HEADER.size) > 0 and b"\0" in content[:8]


def read(files: Sequence[tuple[str, bytes]], request: Request) -> Data:
    """`files` are the names and contents of one run's event files."""
    if request.vectors or request.counts is not None:
        raise InputError("An event file holds one number a step. Leave out --vectors and --counts.")
    # Decoding is most of the cost, so try first with only the records that hold the tag's bytes.
    for wanted in dict.fromkeys([request.column or "", ""]):
        remarks: list[str] = []
        parts = [_scalars(name, content, wanted, remarks) for name, content in files]
        tags = list(dict.fromkeys(tag for part in parts for tag in part))
        if wanted in tags:
            break
    places = list(range(len(tags)))
    if not tags:
        raise InputError(
            " ".join([*remarks, "No scalars were found. Log some, and flush the writer."])
        )
    if request.column is None:
        offered = [at for at in names.candidates(tags, places) if tags[at] != _PLACEHOLDER]
        tag = tags[names.only(tags, offered or places, request, "tag")]
    else:
        tag = tags[names.find(tags, places, request.column, "tag")]
    remarks += names.remarks_on_choice(tag, request.column, "tag")

    runs = [np.reshape(part[tag], (-1, 3)) for part in parts if tag in part]
    runs.sort(key=lambda run: run[0, 2])  # by the clock: names also hold hosts and process numbers
    if any(later[0, 2] < earlier[-1, 2] for earlier, later in pairwise(runs)):
        remarks.append(
            "Some event files were written at the same time, as by several ranks or runs. "
            "To follow one of them, pass its file."
        )
    at, values, _ = np.concatenate(runs).T
    order = steps.arrange(at, values, {}, is_log=True)
    return Data(values[order.kept], tag, (*remarks, *order.remarks), order.steps)


def _scalars(name: str, content: bytes, wanted: str, remarks: list[str]) -> Scalars:
    with from_extra("TensorBoard's files"):
        from google.protobuf.message import DecodeError
        from tensorboard.compat.proto import types_pb2
        from tensorboard.compat.proto.event_pb2 import Event

    # For each type of tensor: the field of its values, and their format if they are packed.
    kinds = {
        types_pb2.DT_FLOAT: ("float_val", "<f"),
        types_pb2.DT_DOUBLE: ("double_val", "<d"),
        types_pb2.DT_INT32: ("int_val", "<i"),
        types_pb2.DT_INT64: ("int64_val", "<q"),
    }
    found: Scalars = defaultdict(list)
    needle = wanted.encode(errors="replace")
    try:
        for record in _records(name, content, remarks):
            if needle not in record:
                continue
            event = Event.FromString(record)
            for value in event.summary.value:
                kind = value.WhichOneof("value")
                if kind == "simple_value":
                    found[value.tag] += event.step, value.simple_value, event.wall_time
                elif kind == "tensor":
                    tensor = value.tensor
                    plugin = value.metadata.plugin_data.plugin_name
                    if (
                        tensor.dtype not in kinds
                        or tensor.tensor_shape.dim
                        or plugin not in ("", "scalars")
                    ):
                        continue
                    field, packing = kinds[tensor.dtype]
                    packed = tensor.tensor_content
                    held = struct.unpack(packing, packed) if packed else getattr(tensor, field)
                    found[value.tag] += event.step, held[0] if held else 0, event.wall_time
    except (DecodeError, struct.error):
        raise InputError(
            f"{quoted(name, 120)} holds records that are not events. Pass TensorBoard's file."
        ) from None
    return found


def _records(name: str, content: bytes, remarks: list[str]) -> Iterator[bytes]:
    with from_extra("TensorBoard's files"):
        from google_crc32c import value as crc32c

    start, size = 0, len(content)
    while start < size:
        end = size
        if start + _HEADER.size <= size:
            end = start + _HEADER.size + _HEADER.unpack_from(content, start)[0]
        if end + _CHECKSUM.size > size:
            fault = "is cut off in a record"
            break
        record = content[start + _HEADER.size : end]
        crc = crc32c(record)
        # TensorFlow stores a checksum rotated, and with a constant added.
        if ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF != _CHECKSUM.unpack_from(
            content, end
        )[0]:
            fault = "is damaged"
            break
        yield record
        start = end + _CHECKSUM.size
    else:
        return
    remarks.append(
        f"{quoted(name, 120)} {fault} at byte {start:,} of {size:,}, and was read up to there."
    )
