"""From samples to the figures that are reported."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any, Self

import numpy as np

from ..machine import Machine
from .cases import Case
from .sample import Sample
from .settings import TWINS, Entrant, Settings

FASTEST = "fastest transformers"
OWN_PLAIN = "its own plain"


@dataclass(frozen=True)
class Row:
    """One entrant on one method. Times are medians over the rounds."""

    method: str
    entrant: str
    kind: str
    warm: bool
    requests: int
    first_token_ms: float | None
    step_median_ms: float | None
    step_p95_ms: float | None
    step_mean_ms: float | None
    """Ratios use the mean, since the median hides HTDC's triggered steps."""
    request_ms: float | None
    request_ms_by_round: list[float]
    step_mean_ms_by_round: list[float]
    read_bytes_per_s_by_round: list[float | None]
    requests_per_s: float | None
    decoded_tokens_per_s: float | None
    passes_per_token: float
    trigger_rate: float | None
    bandwidth_share: float | None
    """The decoder's weights, once a pass, against the read bandwidth. KV reads are not counted."""
    first_run_s: float
    """The warm-up, with any compilation. It is in no other figure."""
    peak_bytes: int | None = None

    @classmethod
    def of(
        cls,
        label: str,
        entrant: Entrant,
        samples: Sequence[Sample],
        first_run_s: float,
        decoder_bytes: int | None,
    ) -> Self:
        decoded = [sample for sample in samples if sample.steps]
        totals = [1e3 * sample.total_s for sample in samples if sample.total_s is not None]
        mean = _median(fmean(sample.steps) for sample in decoded)
        return cls(
            label,
            entrant.name,
            entrant.kind,
            entrant.warm,
            entrant.requests,
            first_token_ms=_median((sample.first_token_s for sample in samples), 1e3),
            step_median_ms=_median((median(sample.steps) for sample in decoded), 1e3),
            step_p95_ms=_median((float(np.percentile(sample.steps, 95)) for sample in decoded), 1e3),
            step_mean_ms=mean and 1e3 * mean,
            request_ms=_median(totals),
            request_ms_by_round=totals,
            step_mean_ms_by_round=[1e3 * fmean(sample.steps) for sample in decoded],
            read_bytes_per_s_by_round=[sample.read_bytes_per_s for sample in decoded],
            requests_per_s=_quotient(1e3 * entrant.requests, _median(totals)),
            decoded_tokens_per_s=_median(sample.width / fmean(sample.steps) for sample in decoded),
            passes_per_token=median(sample.forward_passes / len(sample.token_ids) for sample in samples),
            trigger_rate=_median(sample.trigger_rate for sample in samples),
            bandwidth_share=_median(
                _quotient(_quotient(decoder_bytes, sample.pass_s), sample.read_bytes_per_s)
                for sample in decoded
            ),
            first_run_s=first_run_s,
        )


@dataclass(frozen=True)
class Ratio:
    method: str
    entrant: str
    against: str
    first_token: float | None
    decoding: float | None
    request: float | None


@dataclass(frozen=True)
class Subject:
    """The model and the work, as they turned out."""

    weights: str
    dtype: str
    weight_bytes: int
    decoder_bytes: int | None
    prompt_tokens: int
    methods: dict[str, dict[str, Any]]
    entrants: dict[str, str]
    """How those with a choice ran: the engine's backend and runner, llama.cpp's settings."""


@dataclass(frozen=True)
class Report:
    machine: Machine
    settings: Settings
    subject: Subject
    read_bytes_per_s: tuple[float, float]
    """The least and the most that a run met."""
    memory_means: str | None
    load_s: float
    wrap_s: dict[str, float]
    tuning_s: float | None
    """Choosing HTDC's thresholds, on the first engine. Its kernels compile here, and not in its first run."""
    rows: list[Row]
    speedups: list[Ratio]
    """How many times as fast as `against`. Above 1, the engine leads."""
    costs: list[Ratio]
    """How many times as long as `against`, which is the engine itself."""


def compare(
    rows: Sequence[Row], cases: Sequence[Case], engines: Iterable[str]
) -> tuple[list[Ratio], list[Ratio]]:
    """The speed-ups and the costs of these engines."""
    found = {(row.method, row.entrant): row for row in rows}
    speedups, costs = [], []
    for engine in engines:
        for case in cases:
            own = found[case.label, engine]
            peers = [r for r in rows if r.method == case.judged_by and r.kind not in ("engine", "llama")]
            rivals = {row.entrant: [row] for row in peers} | ({FASTEST: peers} if peers else {})
            rivals |= {row.entrant: [row] for row in rows if row.kind == "llama" and own.requests == 1}
            if alone := found.get((case.label, f"{engine}, one at a time")):
                rivals["one at a time"] = [alone]
            speedups += [
                Ratio(case.label, engine, name, *_speedups(own, them)) for name, them in rivals.items()
            ]
            twins = {OWN_PLAIN: ("plain", engine), "greedy": (case.label, f"{engine}, greedy")}
            for name, key in twins.items():
                if found.get(key, own) is not own:
                    costs.append(Ratio(case.label, engine, name, *_speedups(found[key], [own])))
            for twin in filter(None, (found.get((case.label, f"{engine}, {name}")) for name in TWINS)):
                costs.append(Ratio(case.label, twin.entrant, engine, *_speedups(own, [twin])))
    return speedups, costs


def _speedups(own: Row, rivals: Sequence[Row]) -> list[float | None]:
    """Each figure against whichever rival is best at it."""
    rates: list[Callable[[Row], float | None]] = [
        lambda row: _quotient(1, row.first_token_ms) if row.requests == own.requests else None,
        lambda row: row.decoded_tokens_per_s,
        lambda row: row.requests_per_s,
    ]
    return [_quotient(rate(own), max(rate(rival) or 0.0 for rival in rivals)) for rate in rates]


def _median(values: Iterable[float | None], scale: float = 1.0) -> float | None:
    known = [value for value in values if value is not None]
    return scale * median(known) if known else None


def _quotient(above: float | None, below: float | None) -> float | None:
    return above / below if above and below else None
