"""How much memory a run may use, so that one too large is refused before it starts."""

import sys
from collections.abc import Iterator
from pathlib import Path

import jax
import psutil

from relutail.checks import InputError

_MEMBERSHIPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_SMALL_BYTES = 2**26  # not worth reading the limits for


def check_host_memory(needed: int, what: str, remedy: str) -> None:
    if needed > _SMALL_BYTES:
        check_memory_limit(needed, *min(_host_limits()), what, remedy)


def check_device_memory(needed: int, what: str, remedy: str) -> None:
    """Against an accelerator's memory, or the host's where that is the device."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        check_memory_limit(needed, limit, "JAX's share of the accelerator is", what, remedy)
    else:
        check_host_memory(needed, what, remedy)


def check_memory_limit(needed: int, limit: int, whose: str, what: str, remedy: str) -> None:
    if needed > limit:
        raise InputError(
            f"{what} needs about {needed / 1e9:,.1f} GB of memory, and {whose} "
            f"{max(limit, 0) / 1e9:,.1f} GB. {remedy}"
        )


def _host_limits() -> Iterator[tuple[int, str]]:
    yield psutil.virtual_memory().total, "this machine has"
    if sys.platform != "linux":
        return
    process = psutil.Process()
    used = process.memory_info()
    for kind, taken, flag in (
        (psutil.RLIMIT_AS, used.vms, "v"),
        (psutil.RLIMIT_DATA, used.data, "d"),
    ):
        if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
            yield limit - taken, f"ulimit -{flag} leaves"
    for limit in _cgroup_limits():
        yield limit - used.rss, "the limit of this container or job leaves"


def _cgroup_limits() -> Iterator[int]:
    """Of this process's control group and of each above it, which is where Slurm sets its own."""
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):  # version 2, or version 1
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in Path(group), *Path(group).parents:
                file = _CGROUPS / controllers / folder.relative_to("/") / name
                if file.exists() and (text := file.read_text().strip()).isdigit():
                    yield int(text)
