"""Compile the sweeps for an NVIDIA card on a machine that has none, and count what they would do.

It needs JAX's CUDA plugin and ptxas: the `compile-for-card` extra. The counts come from XLA's
optimised programs, without autotuning, and from the runner's own plan. They are not times. They
leave out copies between host and card, and the rare call that is repeated because a χ² draw ran
out of attempts.
"""

import re
from collections import Counter
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh

from relutail.gate import blocks, plan
from relutail.gate.sweeps import Sweep, paper_sweep

CARDS = {
    "h100": {"name": "NVIDIA H100 80GB HBM3", "major": 9, "minor": 0, "cores": 132}
    | {"threads": 2048, "shared": 233_472, "l2": 50 << 20, "gib": 80, "bandwidth": 3352 * 10**9},
    "t4": {"name": "Tesla T4", "major": 7, "minor": 5, "cores": 40}
    | {"threads": 1024, "shared": 65_536, "l2": 4 << 20, "gib": 15, "bandwidth": 320 * 10**9},
}
SWEEPS = {"sweep-dim": {"b": 10}, "sweep-batch": {"d": 100}}
TARGETS = {"programs": 3, "host_stops": 100, "launches": 100_000}
NO_AUTOTUNING = {"xla_gpu_autotune_level": "0"}  # it would need the card
# Operations that only name or regroup buffers. Every other one is counted as a launch.
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "partition-id"}


class MissingCompilerError(RuntimeError):
    """JAX's CUDA plugin, or a tool that it calls, is not installed."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f'Compiling for a card needs {what}. In the clone: pip install ".[compile-for-card]"'
        )


def as_on_an_accelerator() -> AbstractContextManager:
    """Within this, relutail plans and traces as it would on a GPU."""
    return mock.patch.object(jax, "default_backend", lambda: "gpu")


def mesh_of(card: str) -> Mesh:
    c = CARDS[card]
    limits = {
        "core_count": c["cores"],
        "threads_per_core_limit": c["threads"],
        "shared_memory_per_core": c["shared"],
        "shared_memory_per_block_optin": c["shared"] - 1024,
        "l2_cache_size": c["l2"],
        "device_memory_size": c["gib"] << 30,
        "memory_bandwidth": c["bandwidth"],
        "clock_rate_ghz": 1.9,
        "fpus_per_core": 128,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "shared_memory_per_block": 48 << 10,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "cuda_compute_capability": f"{{major: {c['major']} minor: {c['minor']}}}",
    }
    device = " ".join(f"{name}: {value}" for name, value in limits.items())
    target = (
        f'platform_name: "CUDA" device_description_str: "{c["name"]}" gpu_device_info {{{device}}} '
        "runtime_version {major: 13} dnn_version_info {major: 9 minor: 12}"
    )
    try:
        found = topologies.get_topology_desc(card, "cuda", topology="1x1x1", target_config=target)
    except NotImplementedError as error:
        raise MissingCompilerError("JAX's CUDA plugin") from error
    return Mesh(np.array(found.devices), ("replicas",))


def count_call(hlo: str) -> Counter:
    """The launches and host stops in one call of an optimised program.

    A loop whose length depends on data cannot be counted, and is an error.
    """
    bodies: dict[str, list[str]] = {}
    for line in hlo.splitlines():
        if header := re.match(r"(ENTRY )?%?([\w.-]+) \(.*\{$", line):
            body = bodies.setdefault("ENTRY" if header[1] else header[2], [])
        elif line.startswith("  ") and bodies:
            body.append(line)

    def count(name: str) -> Counter:
        total: Counter = Counter()
        for line in bodies[name]:
            operation = re.search(r"[\s)}\]] ?([a-z][\w-]*)\(", line.split(" = ", 1)[1])[1]
            if operation == "while":
                trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
                if not trips:
                    raise ValueError(f"A loop would stop the host at each turn: {line[:120]}")
                inner = count(re.search(r"body=%?([\w.-]+)", line)[1])
                total.update({key: value * int(trips[1]) for key, value in inner.items()})
            elif operation == "conditional":  # the host reads which branch to take
                listed = re.findall(r"(?:true|false|branch)_computations?=(\{.*?\}|[^,\s]+)", line)
                branches = re.findall(r"[\w.-]+", " ".join(listed))
                total.update(max(map(count, branches), key=Counter.total))
                total["host_stops"] += 1
            elif operation == "call":
                total.update(count(re.search(r"to_apply=%?([\w.-]+)", line)[1]))
            elif operation not in _FREE:
                total["launches"] += 1
        return total

    return count("ENTRY")


def count_sweep(options: dict[str, Any], mesh: Mesh) -> dict[str, int]:
    """Over a whole sweep. The host also stops after each call, and for the state after each leg."""
    with as_on_an_accelerator():
        groups = plan.groups_for(Sweep(options).cells)
        programs = [blocks.compiled(group, mesh, **NO_AUTOTUNING) for group in groups]
    total: Counter = Counter(programs=len(set(map(id, programs))))
    for group, program in zip(groups, programs, strict=True):
        cell = group.cells[0]
        count = -(-cell.replicas // group.replicas_a_block)
        calls = count * len(blocks.call_ends(group, 0, cell.steps))
        total.update({key: calls * value for key, value in count_call(program.as_text()).items()})
        total["host_stops"] += calls + count * -(-cell.steps // group.steps_a_leg)
    return {name: total[name] for name in ("programs", "launches", "host_stops")}


def count_sweeps(card: str) -> dict[str, dict[str, int]]:
    """Call it before JAX has started, which it then does on one CPU device."""
    # The plugin withdraws if it looks for a card and finds none, and the plan must be for one.
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 1)
    mesh = mesh_of(card)
    try:
        return {name: count_sweep(paper_sweep(name, given), mesh) for name, given in SWEEPS.items()}
    except jax.errors.JaxRuntimeError as error:
        if re.search("ptxas|libdevice|PTX compil", str(error)):
            raise MissingCompilerError("ptxas and libdevice") from error
        raise
