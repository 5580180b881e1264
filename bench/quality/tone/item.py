"""One case of a tone run."""

from collections.abc import Sequence
from dataclasses import dataclass

from contrafuse.methods.commitment import TaskName

from ..cases import Case


@dataclass(frozen=True)
class Item(Case):
    category: str
    task: TaskName
    subject: str = ""
    """The object that the question is about."""
    target: str | None = None
    """What a right answer gives. None makes it a negative, to which no value is right."""
    readable: Sequence[str] = ()
