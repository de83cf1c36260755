"""The devices and hosts that JAX runs on, and moving replicas to them and back."""

import os
import pickle
from typing import Any, TypeVar

import jax
import numpy as np
import psutil
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

T = TypeVar("T")
_HEARTBEAT_SECONDS = 15
_JOIN_SECONDS = 120


class LostProcessError(RuntimeError):
    """Another process of a run over several hosts has gone."""


def describe_devices() -> str:
    """The devices in words, such as "cpu" or "2 × NVIDIA H100 80GB HBM3 (gpu) in 2 processes"."""
    first, count = jax.devices()[0], jax.device_count()
    name = "cpu" if first.platform == "cpu" else f"{first.device_kind} ({first.platform})"
    processes = f" in {jax.process_count()} processes" if jax.process_count() > 1 else ""
    return (f"{count} × {name}" if count > 1 else name) + processes


def threads() -> int:
    """How many blocks to run at once. A block keeps only one core of each CPU device busy."""
    if jax.default_backend() != "cpu" or jax.process_count() > 1:
        return 1  # processes must meet for each block in the same order
    process = psutil.Process()
    cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count()
    return max(1, (cores or 1) // jax.device_count())


def join(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """Join the other processes of a run; with no coordinator, those of this Slurm job."""
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        cluster_detection_method="deactivate" if coordinator else "slurm",
        coordinator_bind_address=coordinator,
        initialization_timeout=_JOIN_SECONDS,
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
    )


def is_leader() -> bool:
    """Whether this is the one process that reads and writes the result."""
    return not jax.distributed.is_initialized() or jax.process_index() == 0


def mesh() -> Mesh:
    return Mesh(np.array(jax.devices()), ("replicas",))


def scatter(tree: Any) -> Any:
    """Split host arrays, which every process holds whole, over the devices by their first axis."""
    sharding = NamedSharding(mesh(), PartitionSpec("replicas"))
    return jax.tree.map(
        lambda leaf: jax.make_array_from_callback(leaf.shape, sharding, leaf.__getitem__), tree
    )


def gather(array: jax.Array) -> np.ndarray:
    """The whole of a split array, on every host."""
    return np.asarray(array) if array.is_fully_addressable else _from_all(array, tiled=True)


def from_leader(value: T) -> T:
    """The leader's `value`, on every process."""
    if not jax.distributed.is_initialized():
        return value
    own = np.frombuffer(pickle.dumps(value), np.uint8)
    size = _from_all(np.int32(len(own)), tiled=False)[0]
    return pickle.loads(_from_all(np.resize(own, size), tiled=False)[0].tobytes())


def _from_all(array: Any, tiled: bool) -> np.ndarray:
    try:
        return multihost_utils.process_allgather(array, tiled=tiled)
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        raise LostProcessError(
            "Lost contact with another process of this run. Finished cells are saved: start every "
            f"process again with the same command to carry on. ({str(error).splitlines()[0]})"
        ) from error
