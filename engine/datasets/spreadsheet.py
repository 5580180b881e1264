"""A run's answers as CSV. It is made from the stored run, which is what resumes."""

import csv
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..errors import InputError
from .images import digest
from .results import KEY, beside, read_results, stored_at

_SHOWN = ("text", "finish_reason", "thought", "scores", "error")
# A spreadsheet takes a cell that starts with one of these for a formula, unless it is a plain number.
_FORMULA = re.compile(r"(?![-+]?\d+(\.\d+)?\Z)(\s*[-+=@＝＋－＠]|[\t\r])", re.ASCII)


def require_untouched(output: Path) -> None:
    """Refuses to replace a CSV that holds somebody's own work."""
    if stored_at(output) != output and output.exists() and output.stat().st_size:
        record = beside(output, "sha256")
        if digest(output) not in (record.read_text().split() if record.exists() else ()):
            raise InputError(
                f"{output} has been edited, or was not written by contrafuse; name another output"
            )


@contextmanager
def exported(output: Path) -> Iterator[None]:
    """Surrounds a run that has begun, and brings a CSV output up to date however that ends."""
    if stored_at(output) == output:
        yield
        return
    output.touch()  # A missing output would mean that the run is to start again.
    try:
        yield
    except BaseException:
        with suppress(OSError, InputError):  # The run's own error says more.
            _write(output)
        raise
    _write(output)


def _write(output: Path) -> None:
    """The record lists both the old file and the new one, so a crash between the writes is harmless."""
    names: dict[str, None] = {}
    results = {"text", "finish_reason"}
    for row in read_results(output):
        names |= dict.fromkeys(row.fields)
        results |= row.result.keys()
    shown, draft = [name for name in _SHOWN if name in results], beside(output, "draft")
    try:
        # Excel reads a file as UTF-8 only if it has the byte-order mark.
        with draft.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
            writer = csv.writer(file, quoting=csv.QUOTE_ALL)
            writer.writerow(map(_cell, [*names, *(f"{KEY}.{name}" for name in shown)]))
            for row in read_results(output):
                writer.writerow(map(_cell, [*map(row.fields.get, names), *map(row.result.get, shown)]))
        beside(output, "sha256").write_text(f"{digest(output)} {digest(draft)}")
        draft.chmod(output.stat().st_mode)
        draft.replace(output.resolve())
    finally:
        draft.unlink(missing_ok=True)


def _cell(value: Any) -> str:
    if not isinstance(value, str):
        return "" if value is None else json.dumps(value, ensure_ascii=False)
    return f"'{value}" if _FORMULA.match(value) else value
