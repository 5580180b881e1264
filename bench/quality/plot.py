"""Each headline measure with its interval, beside its paired difference."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .intervals import Interval
from .tables import Table

_METHOD, _CONTROL = "#1f5fa8", "#8a8a8a"


def plot(tables: Sequence[Table], path: Path) -> None:
    heights = [1.1 + 0.24 * len(table.rows) for table in tables]
    width = 2.6 + 4.6 * max(len(table.headline) for table in tables)
    # Labels are the user's text, in which $ is a dollar.
    with rc_context({"text.parse_math": False, "font.size": 9}):
        figure = Figure((width, sum(heights)), layout="constrained")
        parts = figure.subfigures(len(tables), 1, height_ratios=heights, squeeze=False)[:, 0]
        for table, part in zip(tables, parts, strict=True):
            part.suptitle(table.title)
            axes = part.subplots(1, 2 * len(table.headline), sharey=True)
            axes[0].set_yticks(range(len(table.rows)), list(table.rows))
            axes[0].set_ylim(len(table.rows) - 0.5, -0.5)
            for name, values, differences in zip(table.headline, axes[::2], axes[1::2], strict=True):
                cells = {label: row[name] for label, row in table.cells.items()}
                _panel(values, name, {label: cell.estimate for label, cell in cells.items()})
                _panel(
                    differences,
                    f"Δ from {table.versus}",
                    {label: cell.difference for label, cell in cells.items()},
                )
                differences.axvline(0, color="black", linewidth=0.8)
        figure.savefig(path, dpi=110)


def _panel(axes: Axes, name: str, intervals: dict[str, Interval | None]) -> None:
    for row, (label, interval) in enumerate(intervals.items()):
        colour = _CONTROL if " / " in label else _METHOD
        if interval:
            axes.plot(interval.value, row, "o", color=colour, markersize=4)
            if interval.low is not None and interval.high is not None:
                axes.hlines(row, interval.low, interval.high, color=colour)
    axes.set_xlabel(name)
    axes.grid(axis="x", alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
