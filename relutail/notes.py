"""What a result has to say beside its numbers."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

_WARNING = "Warning: "


class Note(NamedTuple):
    text: str
    # A warning makes numbers unsafe to use. "absent" says why a task never has some field.
    kind: Literal["remark", "warning", "absent"] = "remark"

    def __str__(self) -> str:
        return _WARNING + self.text if self.kind == "warning" else self.text


def warnings_among(notes: Iterable[str]) -> list[str]:
    """The texts of the warnings, among notes as they are printed."""
    return [note.removeprefix(_WARNING) for note in notes if note.startswith(_WARNING)]
