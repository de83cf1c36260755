"""The job for a request: the engines that `auto` takes, unless its folder was begun on another.

A seed gives other numbers on another engine, so a run must end on the one that it began on. The
releases that had no projected engine ran momentum and optimisers on the direct one.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from relutail import devices
from relutail.api.gate_job import GateJob, checkpoint_file
from relutail.checks import InputError
from relutail.gate.options import takes_plain_steps
from relutail.results.format import config_of
from relutail.results.gate.cells import records_of
from relutail.results.views import as_stored


def choose_job(
    command: str,
    given: dict[str, Any],
    samples: bool | Path,
    overwrite: bool,
    folder_of: Callable[[GateJob], Path | None],
) -> GateJob:
    """`folder_of` says where a job would save. The other arguments are `GateJob`'s."""
    job = GateJob(command, given, samples)
    if folder_of(job) is not None and given.get("engine") in (None, "auto"):
        # Its default folder has another name only if some cell would change its engine.
        differs = any(_has_a_faster_engine(vars(cell)) for cell in job.cells)
        earlier = job.on_direct_engine() if differs else job
        begun = devices.is_leader() and _was_begun(earlier, folder_of(earlier), overwrite)
        job = job.on_direct_engine() if devices.from_leader(begun) else job
    job.check(overwrite)
    return job


def _was_begun(job: GateJob, folder: Path | None, only_unfinished: bool) -> bool:
    assert folder is not None
    moved = [cell for cell in job.cells if _has_a_faster_engine(vars(cell))]
    if any((folder / checkpoint_file(cell)).is_file() for cell in moved):
        return True
    with suppress(InputError, KeyError):  # there is no result, or `jobs.run` will say what is wrong
        saved = as_stored(folder)
        if saved.attrs["kind"] != job.kind or "engine_asked_for" in saved.attrs:
            return False
        if "direct" not in config_of(saved)["engine"]:  # one name, or a list of them
            return False
        settings = (record.settings for record in records_of(saved))
        engines = {one["engine"] for one in settings if _has_a_faster_engine(one)}
        return engines == {"direct"} and ("unfinished" in saved.attrs or not only_unfinished)
    return False


def _has_a_faster_engine(settings: dict[str, Any]) -> bool:
    return settings["inputs"] == "normal" and not takes_plain_steps(settings)
