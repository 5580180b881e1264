"""The report of a run: tables in Markdown, CSV and LaTeX, every figure in JSON, and a plot."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from contrafuse.cli.console import note, printable

from .exports import as_csv
from .plot import plot
from .saved import Run
from .tables import Table

_LEGEND = (
    "Rates are in percent. Brackets hold 95% intervals: Wilson's for a rate, and for anything else "
    "one from resampling the images. Differences are paired."
)


def publish(run: Run, tables: Sequence[Table], verdict: str | None = None) -> None:
    facts = [
        f"- {key}: {json.dumps(value, ensure_ascii=False)}"
        for key, value in run.settings.items()
        if value is not None
    ]
    text = "\n\n".join(
        ["\n".join(facts), *(table.markdown() for table in tables), _LEGEND, *filter(None, [verdict])]
    )
    summary: dict[str, Any] = {
        "settings": run.settings,
        "arms": {label: asdict(arm) for label, arm in run.arms.items()},
        "tables": [table.summary() for table in tables],
        **({"verdict": verdict} if verdict else {}),
    }
    (run.folder / "report.md").write_text(text + "\n", encoding="utf-8")
    (run.folder / "summary.json").write_text(json.dumps(summary, allow_nan=False) + "\n", encoding="utf-8")
    # Without the byte-order mark, Excel reads the file in the system's code page.
    (run.folder / "tables.csv").write_text(as_csv(summary["tables"]), encoding="utf-8-sig", newline="")
    (run.folder / "tables.tex").write_text("\n".join(table.latex() for table in tables), encoding="utf-8")
    if plotted := [table for table in tables if table.headline]:
        plot(plotted, run.folder / "plot.png")
    print(printable(text))
    note(f"wrote report.md, and its tables as JSON, CSV and LaTeX, in {run.folder}")
