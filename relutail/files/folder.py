"""A run's folder: one writer at a time, whole files only, and no other run's result replaced."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, Self

import filelock
import xarray as xr

from relutail.checks import InputError
from relutail.files.results import RESULT_FILE, config_of, encode, load

_REMEDY = "Choose another --out, or pass --overwrite to replace it."


class ResultFolder:
    """Holds the folder's lock while open.

    `previous` is the result saved there by a run of the same `kind` and `config`, if any. The
    saved configuration may have further keys: those are free to differ between the two runs.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        kind: str,
        config: dict[str, Any],
        overwrite: bool = False,
    ) -> None:
        self.path = Path(path)
        self.previous: xr.Dataset | None = None
        self.overwrite = overwrite
        self._kind, self._config = kind, json.loads(json.dumps(config))
        self._lock = filelock.FileLock(self.path / ".lock", blocking=False)

    def __enter__(self) -> Self:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except filelock.Timeout:
            raise InputError(
                f"Another run is writing to {self.path}. Wait for it, or choose another --out."
            ) from None
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.path}: {error.strerror}. Choose another --out."
            ) from error
        try:
            check_writable(self.path / RESULT_FILE)
            self.previous = None if self.overwrite else self._same_run()
        except BaseException:
            self._lock.release()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def save(self, result: xr.Dataset) -> None:
        self.write(RESULT_FILE, encode(result))

    def write(self, name: str, data: bytes) -> None:
        write_whole(self.path / name, lambda file: file.write(data))

    def _same_run(self) -> xr.Dataset | None:
        if not (self.path / RESULT_FILE).exists():
            for name in ("table.csv", "figure.png"):
                if (self.path / name).exists():
                    raise InputError(f"{self.path} already holds a {name}. {_REMEDY}")
            return None
        try:
            saved = load(self.path)
        except InputError as error:
            raise InputError(f"{error} {_REMEDY}") from error
        theirs = config_of(saved) | {"kind": saved.attrs["kind"]}
        for key, value in ({"kind": self._kind} | self._config).items():
            if theirs.get(key) != value:
                raise InputError(
                    f"{self.path} holds a different run ({key} is {theirs.get(key)!r} there, "
                    f"{value!r} here). {_REMEDY}"
                )
        return saved


def check_writable(path: Path) -> None:
    """Refuse now a file that could not be written after the computing."""
    if path.is_dir():
        raise InputError(f"Cannot write {path}: it is a folder. Choose another path.")
    try:
        _partial(path).touch()
        _partial(path).unlink()
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error


def write_whole(path: Path, write: Callable[[BinaryIO], object]) -> None:
    """Write `path` so that it holds either all of the old contents or all of the new."""
    partial = _partial(path)
    try:
        with partial.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise InputError(
            f"Cannot write {path}: {error.strerror}. What was saved before is intact; "
            "make room, and the same command carries on."
        ) from error


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")
