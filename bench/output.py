"""How the speed benchmarks print tables and write JSON."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from contrafuse.errors import InputError


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 2) -> str:
    """Markdown that also reads well on a terminal. The first `labels` columns align left, the rest right."""
    rows = list(rows)
    filled = [at for at in range(len(header)) if any(row[at] for row in rows)]
    widths = {at: max(3, *(len(row[at]) for row in [header, *rows])) for at in filled}
    rule = [("-" if at < labels else ":").rjust(widths.get(at, 0), "-") for at in range(len(header))]

    def line(row: Sequence[str]) -> str:
        cells = (f"{row[at]:{'<' if at < labels else '>'}{widths[at]}}" for at in filled)
        return f"| {' | '.join(cells)} |"

    return "\n".join([title, "", *map(line, [header, rule, *rows])]) if rows else ""


def cell(value: float | None, form: str, scale: float = 1.0) -> str:
    return "" if value is None else format(value * scale, form)


def reserve(path: Path) -> None:
    """Fails before the measuring rather than after it."""
    if path.suffix != ".json" or path.is_dir():
        raise InputError(f"--output: {str(path)!r} must name a .json file")
    path.parent.mkdir(parents=True, exist_ok=True)


def write_json(path: Path, report: Any) -> None:
    """`report` is a dataclass. Six digits are more than any timing holds."""
    rounded = json.loads(json.dumps(asdict(report)), parse_float=lambda text: float(f"{float(text):.6g}"))
    path.write_text(json.dumps(rounded, indent=1) + "\n")
