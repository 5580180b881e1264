"""Reads text and JSON files, with faults that name the file and the line."""

import json
from pathlib import Path
from typing import Any

from .errors import InputError


class KeyCheckingDecoder(json.JSONDecoder):
    """If an object in the value that was last decoded gives a key two values, `fault` then names the key."""

    def __init__(self) -> None:
        super().__init__(object_pairs_hook=self._object)
        self.fault: str | None = None

    def raw_decode(self, s: str, idx: int = 0) -> tuple[Any, int]:
        self.fault = None
        return super().raw_decode(s, idx)

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = dict(pairs)
        for key, value in pairs if len(fields) < len(pairs) else ():
            if value != fields[key] and value is not fields[key]:  # NaN differs from itself.
                self.fault = f"a JSON object has the key {key[:200]!r} twice, with different values; keep one"
        return fields


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text; save the file in UTF-8") from None


def read_json(path: Path) -> Any:
    decoder, text = KeyCheckingDecoder(), read_text(path)
    try:
        content = decoder.decode(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from None
    except (ValueError, RecursionError):
        raise InputError(f"{path} is nested too deeply, or holds a number that is too long") from None
    if decoder.fault:
        raise InputError(f"{path}: {decoder.fault}")
    return content
