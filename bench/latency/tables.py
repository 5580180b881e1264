"""A latency report as text."""

from collections.abc import Sequence

from contrafuse.decoding import GREEDY

from ..output import cell, table
from .figures import Ratio, Report, Row


def headline(report: Report) -> str:
    settings, subject = report.settings, report.subject
    facts = [
        f"{settings.shape} shape, random weights" if settings.shape else str(settings.model),
        subject.dtype,
        f"{subject.prompt_tokens} prompt tokens, {settings.new_tokens} new",
        f"{settings.image_count} image{'s' * (settings.image_count != 1)}",
    ]
    if settings.batch > 1:
        facts.append(f"{settings.batch} requests at once")
    if settings.decoding != GREEDY:
        facts.append(", ".join(f"{name}={value}" for name, value in settings.decoding.arguments().items()))
    if settings.instruction_set:
        facts.append(f"{settings.instruction_set} ops")
    return "; ".join(facts)


def render(report: Report) -> str:
    least, most = (rate / 1e9 for rate in report.read_bytes_per_s)
    settings = report.settings
    where = "on" if settings.interface == "chat" else "before"
    notes = [
        headline(report),
        f"{report.machine}; reads {least:.0f} to {most:.0f} GB/s",
        f"Through {settings.interface}, so preprocessing is {where} the clock for all. "
        f"Medians of {settings.rounds} round{'s' * (settings.rounds > 1)}.",
        *(f"{name}: {setup}" for name, setup in report.subject.entrants.items()),
        *([f"Peak memory is {report.memory_means}, with the weights."] if report.memory_means else []),
    ]
    wrapping = ", ".join(f"{seconds:.2f} s" for seconds in report.wrap_s.values())
    start_up = f"Start-up: loading {report.load_s:.1f} s, wrapping {wrapping}"
    if report.tuning_s is not None:
        start_up += f", choosing HTDC's thresholds and compiling what that takes {report.tuning_s:.1f} s"
    order = "first token / decoding / whole request"
    parts = [
        "\n".join(notes),
        _figures("With empty caches", [row for row in report.rows if not row.warm], settings.batch > 1),
        _ratios(f"Times as fast as … ({order})", report.speedups),
        _ratios(f"Times as long as … ({order})", report.costs),
        _figures(
            "The same request again, with warm caches", [r for r in report.rows if r.warm], settings.batch > 1
        ),
        _start_up(start_up, report.rows),
    ]
    return "\n\n".join(filter(None, parts))


def _figures(title: str, rows: Sequence[Row], batched: bool) -> str:
    header = ["method", "entrant", "first token ms", "ms a token", "p95", "mean", "request ms"]
    header += [
        "at once",
        "requests/s",
        "decoded tokens/s",
        "passes a token",
        "triggered",
        "peak MB",
        "of bandwidth",
    ]
    cells = (
        [
            row.method,
            row.entrant,
            cell(row.first_token_ms, ".1f"),
            *(cell(ms, ".2f") for ms in (row.step_median_ms, row.step_p95_ms, row.step_mean_ms)),
            cell(row.request_ms, ".1f"),
            cell(row.requests if batched else None, ".0f"),
            cell(row.requests_per_s if batched else None, ".2f"),
            cell(row.decoded_tokens_per_s if batched else None, ".0f"),
            cell(row.passes_per_token, ".2f"),
            cell(row.trigger_rate, ".1%"),
            cell(row.peak_bytes, ".0f", 1e-6),
            cell(row.bandwidth_share, ".0%"),
        ]
        for row in rows
    )
    return table(title, header, cells)


def _ratios(title: str, ratios: Sequence[Ratio]) -> str:
    rivals = list(dict.fromkeys(ratio.against for ratio in ratios))
    rows: dict[tuple[str, str], dict[str, str]] = {}
    for ratio in ratios:
        figures = (cell(value, ".2f") or "–" for value in (ratio.first_token, ratio.decoding, ratio.request))
        rows.setdefault((ratio.method, ratio.entrant), {})[ratio.against] = " / ".join(figures)
    cells = ([*key, *(row.get(rival, "") for rival in rivals)] for key, row in rows.items())
    return table(title, ["method", "entrant", *rivals], cells)


def _start_up(title: str, rows: Sequence[Row]) -> str:
    first_runs = {(row.method, row.entrant): row.first_run_s for row in rows if not row.warm}
    methods, names = (list(dict.fromkeys(column)) for column in zip(*first_runs, strict=True))
    cells = ([method, *(cell(first_runs.get((method, name)), ".2f") for name in names)] for method in methods)
    return table(
        f"{title}. Seconds for the first run, with any compilation", ["method", *names], cells, labels=1
    )
