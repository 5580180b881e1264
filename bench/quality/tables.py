"""A table of measures, with their intervals and their differences from one row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from contrafuse.errors import InputError

from .cases import Case
from .exports import as_latex
from .intervals import Estimated, Interval, Tally, each, tally
from .saved import Answers

Measures = dict[str, Tally]


class Cell(NamedTuple):
    tally: Tally
    estimate: Interval | None
    difference: Interval | None


@dataclass(frozen=True)
class Table:
    title: str
    rows: Mapping[str, Measures]
    headline: Sequence[str] = ()
    """The measures whose intervals and differences are printed and plotted. The JSON has them all."""
    versus: str | None = None

    @cached_property
    def cells(self) -> dict[str, dict[str, Cell]]:
        if self.versus is not None and self.versus not in self.rows:
            raise InputError(f"--versus {self.versus!r} is not a row; choose from {', '.join(self.rows)}")
        base = self.rows.get(self.versus or "", {})
        return {
            label: {
                name: Cell(
                    own, own.estimate(), own.minus(base[name]) if name in base and row is not base else None
                )
                for name, own in row.items()
            }
            for label, row in self.rows.items()
        }

    def columns(self) -> list[list[str]]:
        """The printed text, with each column's heading first."""
        names = dict.fromkeys(name for row in self.rows.values() for name in row)
        columns = [["", *self.rows]]
        for name in names:
            cells = [row.get(name) for row in self.cells.values()]
            if not any(cell and cell.estimate for cell in cells):
                continue
            estimated = any(cell and isinstance(cell.tally, Estimated) for cell in cells)
            full = name in self.headline or estimated or len(self.rows) == 1
            columns.append([name, *(_shown(cell, cell and cell.estimate, full) for cell in cells)])
            if name in self.headline and self.versus:
                differences = (_shown(cell, cell and cell.difference, True, "+") for cell in cells)
                columns.append([f"Δ from {self.versus}", *differences])
        return columns

    def latex(self) -> str:
        header, *body = zip(*self.columns(), strict=True)
        return as_latex(self.title, header, body)

    def markdown(self) -> str:
        columns = [[text.replace("|", "\\|") for text in column] for column in self.columns()]
        padded = [[text.ljust(max(3, *map(len, column))) for text in column] for column in columns]
        header, *body = zip(*padded, strict=True)
        rule = ["-" * len(text) for text in header]
        return "\n".join(
            [f"### {self.title}", "", *(f"| {' | '.join(line)} |" for line in (header, rule, *body))]
        )

    def summary(self) -> dict[str, Any]:
        rows = {
            label: {name: _entry(cell) for name, cell in row.items()} for label, row in self.cells.items()
        }
        return {"title": self.title, "versus": self.versus, "rows": rows}


def effort(cases: Sequence[Case], answers: Answers) -> Measures:
    """How often a method applied, and how often the budget ended its answer."""
    own = [(case.image, answers[case.id]) for case in cases]
    return {
        "Cut off": each("count", ((image, answer.cut_off) for image, answer in own)),
        "Triggered": tally("rate", ((image, answer.triggered, answer.steps) for image, answer in own)),
    }


def _shown(cell: Cell | None, interval: Interval | None, full: bool, sign: str = "") -> str:
    if not cell or not interval:
        return ""
    digits = {"count": 0, "value": 3, "mean": 2 if abs(cell.tally.value or 0) < 10 else 1}.get(
        cell.tally.kind, 1
    )
    value, *ends = (f"{number:{sign}z.{digits}f}" for number in interval if number is not None)
    return f"{value} [{', '.join(ends)}]" if full and ends else value


def _entry(cell: Cell) -> dict[str, Any]:
    entry: dict[str, Any] = {"value": None}
    if cell.estimate:
        entry = _rounded(cell.estimate)
    if cell.tally.kind == "rate":
        entry["count"], entry["of"] = map(round, cell.tally.sums)
    return entry | ({"difference": _rounded(cell.difference)} if cell.difference else {})


def _rounded(interval: Interval) -> dict[str, Any]:
    return {key: round(number, 4) for key, number in interval._asdict().items() if number is not None}
