"""Which of a row's fields is which, and templates that name them."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from ..errors import InputError
from .rows import Row

PLACEHOLDER = "{prompt}"
USUAL = {
    "prompt": ("prompt", "text", "question"),
    "image": ("image", "images"),
    "messages": ("messages",),
    "id": ("id",),
    "candidates": ("candidates",),
}
# These are read only where the row has none of the usual names, since they often mean something else.
FALLBACKS = {"prompt": ("query",), "messages": ("conversations",), "id": ("question_id", "custom_id")}

_REFERENCE = re.compile(r"\{\{(\w+)\}\}|\{([^{}\n]+)\}")


class MissingFieldError(InputError):
    @classmethod
    def of(cls, row: Row, wanted: str, way_out: str) -> Self:
        columns = ", ".join(map(repr, row.fields))[:400] or "no fields"
        return cls(f"the row needs a value for {wanted}; it has {columns}; {way_out}")


@dataclass(frozen=True)
class Columns:
    mapped: Mapping[str, str] = field(default_factory=dict)
    """The column that `--field` gives for each of our names. With "", the rows have no such field."""
    first_wins: bool = False
    """Whether a row may give different values under two usual names, as in a run of version 1."""

    def __post_init__(self) -> None:
        if unknown := self.mapped.keys() - USUAL.keys():
            raise InputError(f"--field: {min(unknown)!r} is none of {', '.join(USUAL)}")

    @classmethod
    def parse(cls, pairs: Sequence[str]) -> Self:
        for pair in pairs:
            if "=" not in pair:
                raise InputError(f"--field {pair!r} is not of the form NAME=COLUMN, as in prompt=query")
        return cls(
            {name.strip(): column.strip() for name, _, column in (pair.partition("=") for pair in pairs)}
        )

    def get(self, row: Row, name: str, fallback: bool = True) -> Any:
        """Returns None for a value that is missing or blank. A mapped column at least has to be there."""
        if (column := self.mapped.get(name)) is None:
            names = self._free(USUAL[name])
            usual = map(row.get, names) if self.first_wins else [row.get(*names)]
            others = (row.get(own) for own in self._free(FALLBACKS.get(name, ())) if fallback)
            return next((value for value in (*usual, *others) if value is not None), None)
        if column and not row.has(column):
            raise MissingFieldError.of(row, repr(column), f"correct --field {name}={column}")
        return row.named(column) if column else None

    def _free(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name not in map(str.lower, self.mapped.values())]


def named_in(template: str) -> list[str]:
    return [match[2] for match in _REFERENCE.finditer(template) if match[2]]


def filled(template: str, row: Row, prompt: str | None) -> str:
    """Replaces `{prompt}` and each `{field}`, in one pass, so that braces in their values stay text."""

    def value(match: re.Match[str]) -> str:
        if match[1]:
            return f"{{{match[1]}}}"
        if match[0] == PLACEHOLDER and prompt is not None:
            return prompt
        if row.has(match[2]):
            own = row.named(match[2])
            if isinstance(own, str | None):
                return own or ""
            return json.dumps(own, ensure_ascii=False, default=str)
        if match[2].isidentifier():
            raise MissingFieldError.of(
                row, f"{match[0]} in the template", f"write {{{match[0]}}} if that is text"
            )
        return match[0]

    return _REFERENCE.sub(value, template)
