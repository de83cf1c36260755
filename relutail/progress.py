"""How far a long run has got: a bar in a notebook or a terminal, and sparse lines in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from relutail.options import Progress

_QUIET_SECONDS = 1.0  # a short call shows nothing
_SECONDS_BETWEEN_BARS, _SECONDS_BETWEEN_LOG_LINES = 0.2, 15
_BAR = 30
_UNITS = {"years": 365.25 * 86400, "days": 86400, "hours": 3600, "minutes": 60}


def in_words(seconds: float) -> str:
    for unit, length in _UNITS.items():
        if (count := seconds / length) >= 1.2:
            return f"{count:.1f} {unit}" if count < 10 else f"{count:,.0f} {unit}"
    return f"{seconds:.0f} s"


def notebook() -> Any:
    """IPython's shell, if this is a notebook's kernel."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell if hasattr(shell, "kernel") else None


@contextmanager
def shown(description: str, progress: Progress | bool | None = None) -> Iterator[Progress]:
    """Yields `report(done, total)`: the user's own `progress`, or silence for False, or ours."""
    if callable(progress) or progress is False:
        yield progress or (lambda done, total: None)
        return
    display = _Display(description)
    try:
        yield display.report
    finally:
        display.clear()


class _Display:
    def __init__(self, description: str) -> None:
        self._description, self._handle, self._width = description, None, 0
        self._live = bool(notebook()) or (sys.stderr is not None and sys.stderr.isatty())
        self._due = time.monotonic() + (
            _QUIET_SECONDS if self._live else _SECONDS_BETWEEN_LOG_LINES
        )
        self._first: tuple[float, float] | None = None  # which comes after compilation

    def report(self, done: float, total: float) -> None:
        now = time.monotonic()
        began, done_then = self._first = self._first or (now, done)
        if now < self._due or done <= done_then:
            return
        self._due = now + (_SECONDS_BETWEEN_BARS if self._live else _SECONDS_BETWEEN_LOG_LINES)
        left = (now - began) * max(total - done, 0) / (done - done_then)
        text = f"{self._description}: {done / total:.0%}, about {in_words(left)} left"
        if notebook():
            self._in_notebook(f'<progress value="{done / total:.3f}"></progress> {text}')
        elif self._live:
            line = f"[{'#' * int(_BAR * done / total):{_BAR}}] {text}"
            print(f"\r{line:{self._width}}", end="", file=sys.stderr, flush=True)
            self._width = len(line)
        else:
            print(text, file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._handle:
            self._in_notebook("")
        elif self._width:
            print(f"\r{'':{self._width}}\r", end="", file=sys.stderr, flush=True)

    def _in_notebook(self, html: str) -> None:
        from IPython.display import HTML, display

        if self._handle:
            self._handle.update(HTML(html))
        else:
            self._handle = display(HTML(html), display_id=True)
