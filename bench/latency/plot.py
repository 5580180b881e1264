"""A latency report as a picture."""

from collections.abc import Callable
from pathlib import Path

from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from .figures import Report, Row
from .tables import headline

_PEER_COLOURS = {
    "generate": "#d9a066",
    "loop": "#8c8c8c",
    "batched": "#c4c4c4",
    "compiled": "#4d4d4d",
    "llama": "#5fa877",
}
_Panels = dict[str, Callable[[Row], float | None]]
_SINGLE: _Panels = {
    "ms a token (mean)": lambda row: row.step_mean_ms,
    "ms to the first token": lambda row: row.first_token_ms,
    "ms for the whole request": lambda row: row.request_ms,
}
_BATCHED: _Panels = {
    "decoded tokens a second": lambda row: row.decoded_tokens_per_s,
    "requests a second": lambda row: row.requests_per_s,
}


def plot(report: Report, path: Path) -> None:
    rows = [row for row in report.rows if not row.warm]
    methods = list(dict.fromkeys(row.method for row in rows))
    places = [at + 0.8 * methods.index(row.method) for at, row in enumerate(rows)]
    engines = list(dict.fromkeys(row.entrant for row in rows if row.kind == "engine"))
    colours = {name: colormaps["Blues"](0.8 - 0.55 * at / len(engines)) for at, name in enumerate(engines)}
    legend = {row.entrant: colours.get(row.entrant) or _PEER_COLOURS[row.kind] for row in rows}
    panels = _BATCHED if report.settings.batch > 1 else _SINGLE

    figure = Figure(figsize=(11, 2.0 + 0.19 * places[-1]), layout="constrained")
    axes = figure.subplots(1, len(panels), sharey=True)
    for panel, (title, read) in zip(axes, panels.items(), strict=True):
        for place, row in zip(places, rows, strict=True):
            if (value := read(row)) is not None:
                bar = panel.barh(place, value, height=0.9, color=legend[row.entrant])
                panel.bar_label(bar, [f"{value:,.0f}" if value >= 100 else f"{value:.3g}"], padding=2, size=8)
        panel.set_title(title, size=10, loc="left")
        panel.margins(x=0.14, y=0.01)
        panel.tick_params(left=False, bottom=False, labelbottom=False)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    groups = [[at for at, row in zip(places, rows, strict=True) if row.method == name] for name in methods]
    axes[0].set_yticks([sum(group) / len(group) for group in groups], methods)
    axes[0].invert_yaxis()
    handles = [Patch(color=colour, label=name) for name, colour in legend.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=6, frameon=False, fontsize=9)
    figure.suptitle(f"{headline(report)}\n{report.machine}", size=10)
    figure.savefig(path, dpi=130)
