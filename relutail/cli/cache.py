"""JAX's cache of compiled programs, which the commands turn on and keep in working order."""

import os
import re
import socket
import warnings
from contextlib import suppress
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any

from platformdirs import user_cache_path

_MOST_BYTES = 2**30
_FOLDER, _LIMIT = "JAX_COMPILATION_CACHE_DIR", "JAX_COMPILATION_CACHE_MAX_SIZE"
# JAX's warning, with the name of the program and an error of zlib, Zstandard or XLA's own reader.
_DAMAGED = (
    r"Error reading persistent compilation cache entry for '([\w<>.-]+)': "
    r"(error|ZstdError|\w+RuntimeError):"
)


def keep_compiled_programs() -> None:
    """Turn the cache on, unless the user has set it up. JAX reads this when it is imported."""
    # Hosts may share a home folder, and one processor's machine code may not run on another.
    own = user_cache_path("relutail") / "compiled" / socket.gethostname()
    with suppress(OSError):
        own.mkdir(parents=True, exist_ok=True)
    if _FOLDER not in os.environ and os.access(own, os.W_OK):
        os.environ[_FOLDER] = str(own)
        os.environ.setdefault(_LIMIT, str(_MOST_BYTES))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
    if folder := os.environ.get(_FOLDER):
        _mend(Path(folder))


def write_from_every_process() -> None:
    """JAX writes to its cache from process 0 only, so the other hosts would compile in every run.

    It has no setting for that, so its writer is told that this is process 0. If a release of JAX
    renames the writer, this does nothing, and only time is lost.
    """
    from jax._src import compiler

    write = getattr(compiler, "_cache_write", None)
    if isinstance(write, FunctionType) and "://" not in os.environ.get(_FOLDER, ""):
        first = SimpleNamespace(global_state=SimpleNamespace(process_id=0))
        names = write.__globals__ | {"distributed": first}
        compiler._cache_write = FunctionType(write.__code__, names, argdefs=write.__defaults__)


def _mend(folder: Path) -> None:
    """JAX writes an entry in place and never replaces one, so a kill can spoil it for ever."""
    if os.environ.get(_LIMIT, "-1") != "-1":
        # Under a limit, an entry's time of use is written after it. While one lacks that file, JAX
        # can add no other.
        for entry in folder.glob("*-cache"):
            if not _time_of_use(entry).exists():
                _remove(entry)
    show = warnings.showwarning

    def remove_or_show(message: Warning | str, *where: Any, **more: Any) -> None:
        """JAX warns just before it compiles the program, and then writes the entry afresh. The
        warning does not say which entry it was, so all of that name go."""
        damaged = re.match(_DAMAGED, str(message))
        if not (damaged and all(map(_remove, folder.glob(f"{damaged[1]}-*-cache")))):
            show(message, *where, **more)

    warnings.filterwarnings("always", _DAMAGED)
    warnings.showwarning = remove_or_show


def _time_of_use(entry: Path) -> Path:
    return entry.with_name(entry.name.removesuffix("-cache") + "-atime")


def _remove(entry: Path) -> bool:
    """Whether it is gone. A folder that others share may be read-only."""
    with suppress(OSError):
        entry.unlink(missing_ok=True)
        _time_of_use(entry).unlink(missing_ok=True)
        return True
    return False
