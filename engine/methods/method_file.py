"""The stored form of a method: its description, and what it was tuned on."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from ..errors import InputError
from ..text_files import read_json

FORMAT = 1
_MAX_BYTES = 2**20
_SHAPE = '{"format": 1, "method": {"name": "devils", "alpha": 0.5}}'


@dataclass(frozen=True)
class MethodFile:
    method: Mapping[str, Any]
    """The method as `describe` gives it."""
    tuned_on: Mapping[str, Any] = field(default_factory=dict)
    """The model, the data and the result. Only its `checkpoint` is ever read, by the method "tuned"."""

    def write(self, path: Path) -> None:
        text = json.dumps({"format": FORMAT, **asdict(self)}, indent=2, allow_nan=False)
        path.write_text(text + "\n", encoding="utf-8")

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            if not path.is_file():
                cause = "is not a regular file" if path.exists() else "does not exist"
                raise InputError(f"the method file {path} {cause}; `contrafuse-bench tune` writes one")
            stored = read_json(path) if path.stat().st_size <= _MAX_BYTES else None
        except OSError as error:
            raise InputError(f"cannot read the method file {str(path)[:200]}: {error.strerror}") from None
        if not isinstance(stored, dict) or "format" not in stored:
            raise InputError(f"{path} is not a method file, which is small and looks like {_SHAPE}")
        if type(stored["format"]) is bool or stored["format"] != FORMAT:
            raise InputError(
                f"{path} has the format {stored['format']!r:.40}, and this release reads {FORMAT}; "
                "correct it, or upgrade contrafuse"
            )
        method, tuned_on = stored.get("method"), stored.get("tuned_on") or {}
        if not isinstance(method, dict) or not isinstance(tuned_on, dict):
            raise InputError(f"{path}: 'method' and any 'tuned_on' must be objects, as in {_SHAPE}")
        # A parameter that is written beside the method would otherwise be lost without a word.
        if stray := stored.keys() - {"format", "method", "tuned_on"}:
            raise InputError(
                f"{path} has the unknown key {min(stray)[:40]!r}; "
                "put parameters in 'method', and notes in 'tuned_on'"
            )
        return cls(method, tuned_on)
