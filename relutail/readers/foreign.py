"""Formats that are not read: each is named, with the way to one that is."""

import re
from collections.abc import Sequence

from relutail.checks import InputError

_AS_CSV = "Save the numbers as CSV."
_AS_NPY = "Load it in Python and call relutail.estimate, or save the numbers with numpy.save."
_UNPACK = "Unpack it first; only gzip is read as it is."
_SIGNATURES = [
    (rb"\xd0\xcf\x11\xe0", "an Excel workbook, or another Office file", _AS_CSV),
    (rb":W&B", "W&B's own record of a run", "Export the run's history as CSV or JSON Lines."),
    (rb"\x89HDF|CDF[\x01\x02]", "HDF5 or netCDF", _AS_NPY),
    (rb"MATLAB \d\.\d MAT-file", "a MATLAB file", _AS_CSV),
    (rb"\x80[\x02-\x05]", "a Python pickle", _AS_NPY),
    (rb"ARROW1\0|FEA1\0", "an Arrow or Feather file", "Save it as Parquet or CSV."),
    (rb"SQLite format 3\0", "an SQLite database", "Export the table as CSV."),
    (rb"(RDX\d\n)?X\n\0\0", "an R data file", "Save the numbers with write.csv."),
    (rb"BZh\d1AY&SY", "packed with bzip2", _UNPACK),
    (rb"\xfd7zXZ", "packed with xz", _UNPACK),
    (rb"\x28\xb5\x2f\xfd", "packed with Zstandard", _UNPACK),
    (rb"7z\xbc\xaf", "a 7-Zip archive", _UNPACK),
    (rb"(?s).{257}ustar(\0|  \0)", "a tar archive", _UNPACK),
    (rb"%PDF-", "a PDF document", _AS_CSV),
    (rb"\x89PNG|\xff\xd8\xff", "a picture", _AS_CSV),
]
_MEMBERS = [
    ("xl/workbook.xml", "an Excel workbook (xlsx)", _AS_CSV),
    ("content.xml", "an OpenDocument workbook", _AS_CSV),
    ("data.pkl", "a PyTorch file", _AS_NPY),
]
_WIDE = re.compile(r"(?s)\ufffd\ufffd.*\0|\0?([^\0]\0){4}")
_CONTROL = re.compile(r"[\x01-\x08\x0e-\x19]")


def refuse_known(content: bytes) -> None:
    for signature, name, remedy in _SIGNATURES:
        if re.match(signature, content):
            raise InputError(f"The file is {name}. {remedy}")


def archive_error(members: Sequence[str]) -> InputError:
    for ending, name, remedy in _MEMBERS:
        if any(member.endswith(ending) for member in members):
            return InputError(f"The file is {name}. {remedy}")
    return InputError(f"The file is a zip archive. {_UNPACK}")


def refuse_binary(text: str) -> None:
    head = text[:4000]
    is_binary = len(_CONTROL.findall(head)) > max(2, len(head) / 50)
    if not is_binary and _WIDE.match(head):
        raise InputError(
            "The file looks like UTF-16 text. Pass --encoding utf-16, or save it as UTF-8."
        )
    if is_binary or head.count("\0") > len(head) * 0.7:
        raise InputError(
            "The file is binary, in a format that is not read. Save the numbers as CSV or .npy; "
            "or if it is text, pass its --encoding."
        )
