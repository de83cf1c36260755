"""An estimate in words, the same in the terminal, the notebook and the figure."""

import math
from collections.abc import Mapping
from typing import Any


def headline(result: Mapping[str, Any]) -> str:
    """The verdict first, then the number if there is one."""
    size = f"{result['method']}, n = {result['n']:,}"
    if not _defined(result["alpha"]):
        return f"{result['verdict']} ({size})"
    alpha, interval, _ = describe(result)
    supposing = "" if result["verdict"] == "power-law" else "if it were a power law, "
    return f"{result['verdict']}: {supposing}α = {alpha}, 95% interval {interval} ({size})"


def describe(fit: Mapping[str, Any]) -> tuple[str, str, str]:
    """α, its interval and k, as table cells."""
    alpha, low, high, k = (fit[key] for key in ("alpha", "alpha_low", "alpha_high", "k"))
    interval = "-"
    if _defined(low):
        interval = f"{_number(low)} to {_number(high) if _defined(high) else '∞'}"
    return _number(alpha), interval, f"{int(k):,}" if _defined(k) else "-"


def _number(value: float | None) -> str:
    if value is None or not _defined(value):
        return "-"
    return f"{value:.3f}" if value < 10 else f"{value:.3g}"


def _defined(value: float | None) -> bool:
    return value is not None and math.isfinite(value)
