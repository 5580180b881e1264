"""Tables for a spreadsheet and for a paper."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_HEADER = "table", "row", "measure", "value", "low", "high", "versus", "difference"
_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"${character}$" for character in "<>|"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "Δ": r"$\Delta$",
    "−": "$-$",
}


def as_csv(tables: Iterable[Mapping[str, Any]]) -> str:
    """Takes the tables' summaries, and gives a line for each figure, so that all tables share one header."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow([*_HEADER, "difference_low", "difference_high"])
    for table in tables:
        for label, row in table["rows"].items():
            for name, entry in row.items():
                difference = entry.get("difference", {})
                names = map(_inert, (table["title"], label, name))
                versus = _inert(table["versus"]) if difference else None
                writer.writerow([*names, *_numbers(entry), versus, *_numbers(difference)])
    return text.getvalue()


def as_latex(title: str, header: Sequence[str], body: Iterable[Sequence[str]]) -> str:
    """A `table` for the booktabs package."""

    def line(label: str, *cells: str) -> str:
        figures = (re.sub(r"-(?=\d)", "$-$", _escaped(cell)) for cell in cells)
        # The braces keep the line break before a label from taking its [ or * as an argument.
        return " & ".join([f"{{{_escaped(label)}}}", *figures]) + r" \\"

    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_escaped(title)}}}",
        rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}",
        r"\toprule",
        line(*header),
        r"\midrule",
        *(line(*row) for row in body),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _numbers(entry: Mapping[str, Any]) -> list[float | None]:
    return [entry.get(key) for key in ("value", "low", "high")]


def _inert(text: str) -> str:
    """Puts an apostrophe before what would start a formula, even where cells are split at semicolons."""
    return re.sub(r"""(^|;)(?=[ "]*[=+\-@＝＋－＠])""", r"\1'", " ".join(text.split()))


def _escaped(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in " ".join(text.split()))
