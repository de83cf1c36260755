"""NumPy's .npy and .npz."""

import io
import tokenize
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from relutail.checks import InputError
from relutail.readers import foreign, limits, names
from relutail.readers.data import Data, Request
from relutail.readers.names import quoted
from relutail.readers.table import Column, Table, select

SIGNATURES = (np.lib.format.MAGIC_PREFIX, b"PK\x03\x04")
_DAMAGE = (ValueError, OSError, EOFError, MemoryError, RuntimeError, SyntaxError)


def read(content: bytes, request: Request) -> Data:
    try:
        if content.startswith(SIGNATURES[0]):
            return _from_array(np.load(io.BytesIO(content), allow_pickle=False), request)
        return _from_archive(zipfile.ZipFile(io.BytesIO(content)), request)
    except InputError:
        raise
    except (*_DAMAGE, zipfile.BadZipFile, zlib.error, tokenize.TokenError):
        raise InputError(
            "The file is damaged, or is not an array of numbers. Save it again, as plain floats."
        ) from None


def _from_array(array: np.ndarray, request: Request) -> Data:
    if fields := list(array.dtype.names or ()):
        numeric = [place for place, name in enumerate(fields) if array.dtype[name].kind in "iuf"]
        table = _table(fields, numeric, lambda place: array[fields[place]], "column")
        return select(table, request)
    if request.column is None and (request.counts is None or array.ndim != 2):
        if request.counts is not None:
            raise InputError(
                f"An array of shape {array.shape} has no column of counts. Leave out --counts."
            )
        return Data(_floats(array))
    if array.ndim != 2:
        raise InputError(f"An array of shape {array.shape} has no columns. Leave out --column.")
    places = list(range(array.shape[1]))
    table = _table([str(place + 1) for place in places], places, array.T.__getitem__, "column")
    return select(table, replace(request, vectors=request.vectors and request.column is None))


def _from_archive(archive: zipfile.ZipFile, request: Request) -> Data:
    members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
    if not members:
        raise foreign.archive_error(archive.namelist())
    keys = [member.filename.removesuffix(".npy") for member in members]

    def load(place: int) -> np.ndarray:
        limits.check_bytes(members[place].file_size, unpacked=True)
        return np.lib.format.read_array(archive.open(members[place]))

    def shape(place: int) -> tuple[int, ...]:
        with archive.open(members[place]) as stream:
            if np.lib.format.read_magic(stream) == (1, 0):
                return np.lib.format.read_array_header_1_0(stream)[0]
            return np.lib.format.read_array_header_2_0(stream)[0]

    places = list(range(len(keys)))
    counted = None if request.counts is None else names.find(keys, places, request.counts, "array")
    if request.column is not None:
        chosen = names.find(keys, places, request.column, "array")
    else:
        others = [place for place in places if place != counted] or places
        hint = " If one counts how often the other occurs, pass --counts." * (len(keys) == 2)
        chosen = names.only(keys, names.candidates(keys, others) or others, request, "array", hint)
    if not (rows := shape(chosen)[:1]):
        raise InputError(f"{quoted(keys[chosen])} is a single number. Choose another array.")
    if counted is not None and shape(counted) != rows:
        raise InputError(
            f"The counts have shape {shape(counted)}, not {rows}. Give one count a value."
        )
    # Only an array with one entry a value can be their steps.
    beside = [keys[place] if place == chosen or shape(place) == rows else "" for place in places]
    table = _table(beside, [place for place in places if beside[place]], load, "array")
    return select(table, replace(request, vectors=False))


def _table(
    keys: list[str], numeric: list[int], load: Callable[[int], np.ndarray], what: str
) -> Table:
    def column(place: int) -> Column:
        values = _floats(np.atleast_1d(load(place)))
        return Column(values, np.zeros(len(values), bool))

    return Table(keys, numeric, column, load, what=what)


def _floats(array: np.ndarray) -> np.ndarray:
    limits.check_count(array.size)
    if array.dtype.kind not in "biuf":
        held = "text" if array.dtype.kind in "SU" else array.dtype.name
        raise InputError(f"The data must be real numbers, not {held}. Save them as floats.")
    return array.astype(np.float64, copy=False)
