"""Which files in a folder are one run's log."""

from pathlib import Path

from relutail.checks import InputError
from relutail.readers.names import listed, quoted

_LOG_NAMES = ("trainer_state.json", "metrics.csv")


def is_event_file(file: Path) -> bool:
    return "tfevents" in file.name and file.suffix != ".profile-empty"


def find_run(folder: Path) -> tuple[list[Path], list[str]]:
    """One run's event files, or else one log; and remarks on the choice."""
    runs: dict[Path, list[Path]] = {}
    for file in sorted(folder.rglob("*")):
        if is_event_file(file) and file.is_file():
            runs.setdefault(file.parent, []).append(file)
        elif file.name in _LOG_NAMES:
            runs[file] = [file]
    if not runs:
        raise InputError(
            f"The folder {quoted(str(folder), 200)} holds no TensorBoard event file, "
            f"{' or '.join(_LOG_NAMES)}. Pass the file itself."
        )
    shown = {run: run.relative_to(folder).as_posix() for run in runs}
    own = (
        [folder]
        if folder in runs
        else [run for run in runs if run.parent == folder and run.is_file()]
    )
    choices = own or list(runs)
    if len(choices) > 1:
        raise InputError(
            f"The folder holds {len(choices):,} logs: {listed(shown[run] for run in choices)}. "
            "Pass one of them."
        )
    chosen = choices[0]
    remarks = [] if chosen == folder else [f"Read {quoted(shown[chosen], 200)} in the folder."]
    if others := [name for run, name in shown.items() if run != chosen]:
        remarks.append(f"The folder's other logs were not read: {listed(others)}.")
    return runs[chosen], remarks
