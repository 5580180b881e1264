"""The stored form of a run, and reading it back. This needs neither a model nor torch."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from ..errors import InputError

FORMAT = 1
KEY = "contrafuse"

# Characters that UTF-8 cannot hold, that some readers take for a line's end, or that drive a terminal.
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


@dataclass(frozen=True)
class Saved:
    """One row of an output file."""

    fields: Mapping[str, Any]
    """The fields of the input's row."""
    result: Mapping[str, Any]
    """The `contrafuse` object: `text`, `finish_reason` and the counters, or else `error`."""

    @property
    def error(self) -> str | None:
        return self.result.get("error")

    def encode(self) -> bytes:
        text = json.dumps({**self.fields, KEY: self.result}, ensure_ascii=False)
        return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text).encode() + b"\n"

    @classmethod
    def decode(cls, line: bytes) -> Self | None:
        """Returns None unless the line is a complete row that contrafuse wrote."""
        try:
            fields = json.loads(line)
        except (ValueError, RecursionError):
            return None
        result = fields.pop(KEY, None) if isinstance(fields, dict) else None
        return cls(fields, result) if isinstance(result, dict) else None


@dataclass(frozen=True)
class Manifest:
    """What a run was made from. It is stored beside the output."""

    settings: Mapping[str, Any]
    rows: int
    """How many rows the input has. The run is complete when the output has as many."""
    input_sha256: str
    """A digest of the rows' fields, so that line endings and blank rows do not count."""
    loaded: Mapping[str, Any] = field(default_factory=dict)
    """What is known only once the model has loaded: its dtype, its commit and a digest of its weights."""
    defaults_version: int = 1
    """The version of the methods' defaults with which the run was begun. The first was not stored."""

    @staticmethod
    def path(output: Path) -> Path:
        return beside(stored_at(output), "run.json")

    def encode(self) -> bytes:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=2).encode() + b"\n"

    @classmethod
    def read(cls, output: Path) -> Self:
        path = cls.path(output)
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] == FORMAT:
                settings, loaded = dict(stored["settings"]), dict(stored["loaded"])
                version = int(stored.get("defaults_version", 1))
                return cls(settings, stored["rows"], stored["input_sha256"], loaded, version)
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            raise InputError(
                f"{output} is not a contrafuse run, as {path.name} is missing or damaged; name another output"
            ) from None
        raise InputError(f"{output} is in format {stored['format']!r}, not {FORMAT}; upgrade contrafuse")


@dataclass
class Summary:
    rows: int = 0
    errors: int = 0
    first_error: str | None = None
    cut_off: int = 0
    """Answers that reached the token limit."""
    steps: int = 0
    triggered_steps: int = 0

    @classmethod
    def of(cls, rows: Iterable[Saved]) -> Self:
        total = cls()
        for row in rows:
            total.rows += 1
            total.errors += row.error is not None
            total.first_error = total.first_error or row.error
            total.cut_off += row.result.get("finish_reason") == "length"
            total.steps += row.result.get("steps", 0)
            total.triggered_steps += row.result.get("triggered_steps", 0)
        return total


def beside(output: Path, suffix: str) -> Path:
    output = output.resolve()
    return output.with_name(f"{output.name}.{suffix}")


def stored_at(output: Path) -> Path:
    """Returns the file of a run's rows. A CSV is made from one beside it, unless it is itself such a file."""
    if output.suffix.lower() != ".csv":
        return output
    is_exported = beside(output, "jsonl.run.json").exists()
    if output.is_file() and beside(output, "run.json").exists() and not is_exported:
        with output.open("rb") as file:
            if file.read(1) in (b"", b"{"):
                return output
    return beside(output, "jsonl")


def read_results(output: Path) -> Iterator[Saved]:
    """The rows written so far, in input order. A torn last line is not one; `Manifest.rows` is the total."""
    with stored_at(output).open("rb") as file:
        for number, line in enumerate(file, 1):
            if row := Saved.decode(line):
                yield row
            elif line.isspace() and all(map(bytes.isspace, file)):  # an editor may add these at the end
                return
            elif not _is_torn(line):
                raise InputError(
                    f"{output}, line {number}: not a row that contrafuse wrote; "
                    "remove it and the lines after it, or name another output"
                )


def _is_torn(line: bytes) -> bool:
    """Whether the line is a row that was cut short, or the zeros that a power cut can leave."""
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        # We write no carriage return. With one, this may be a whole file of answers, saved by something else.
        return line.startswith((b"{", b"\0")) and not line.endswith(b"\n") and b"\r" not in line
    return False
