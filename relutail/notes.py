"""What a result has to say beside its numbers."""

from typing import Literal, NamedTuple


class Note(NamedTuple):
    text: str
    # A warning makes numbers unsafe to use. "absent" says why a task never has some field.
    kind: Literal["remark", "warning", "absent"] = "remark"

    def __str__(self) -> str:
        return f"Warning: {self.text}" if self.kind == "warning" else self.text
