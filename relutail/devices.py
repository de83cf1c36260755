"""What JAX is running on."""

import jax


def describe_devices() -> str:
    """The devices in words, such as "cpu" or "2 × NVIDIA H100 80GB HBM3 (gpu) in 2 processes"."""
    first, count = jax.devices()[0], jax.device_count()
    name = "cpu" if first.platform == "cpu" else f"{first.device_kind} ({first.platform})"
    processes = f" in {jax.process_count()} processes" if jax.process_count() > 1 else ""
    return (f"{count} × {name}" if count > 1 else name) + processes
