"""The benchmark from start to end: load, warm up, take turns, then weigh."""

import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import torch

from contrafuse.bench.baseline.loop import now
from contrafuse.bench.latency import bandwidth, cases, entrants, memory
from contrafuse.bench.latency.cases import Case
from contrafuse.bench.latency.figures import Report, Row, Subject, compare
from contrafuse.bench.latency.instructions import restricted
from contrafuse.bench.latency.sample import Run, Sample
from contrafuse.bench.latency.settings import Entrant, Settings
from contrafuse.bench.latency.workload import Workload, load
from contrafuse.bench.machine import Machine
from contrafuse.cli.console import busy, note
from contrafuse.engine import Engine
from contrafuse.errors import InputError
from contrafuse.methods import HTDC
from contrafuse.methods.registry import describe
from contrafuse.runtime.reply import Step


@dataclass
class _Lane:
    """One entrant on one method."""

    case: Case
    entrant: Entrant
    run: Run
    first_run_s: float = 0.0
    samples: list[Sample] = field(default_factory=list)


def measure(settings: Settings) -> Report:
    with restricted(settings.instruction_set), ExitStack() as resources:
        report, timed, device = _time(settings, resources)
    if not (settings.memory and memory.is_measurable(device)):
        return report
    # By now this process has let go of the model, so the device need not hold two.
    torch.compiler.reset()
    memory.release(device)
    peaks: dict[tuple[str, str], int] = {}
    for entrant in settings.entrants():
        own = [case for case in timed if entrants.takes_part(entrant, case)]
        if own and entrant.kind != "llama" and not entrant.warm:
            with busy(f"Measuring the memory of {entrant.name}"):
                found = memory.peaks(settings, entrant, [case.method for case in own])
            peaks |= {(case.label, entrant.name): peak for case, peak in zip(own, found, strict=True)}
    rows = [replace(row, peak_bytes=peaks.get((row.method, row.entrant))) for row in report.rows]
    return replace(report, rows=rows, memory_means=memory.MEANINGS[device.type])


def _time(settings: Settings, resources: ExitStack) -> tuple[Report, list[Case], torch.device]:
    methods, starters = cases.parse(settings.methods, settings.parameters), settings.entrants()
    with busy(f"Loading {settings.model or settings.shape}"):
        began = time.perf_counter()
        workload = load(settings)
        load_s = now(workload.model) - began
    model = workload.model

    engines: dict[str, Engine] = {}
    wrap_s, setups = {}, {}
    shared: dict[tuple[str, str], Engine] = {}
    for entrant in (entrant for entrant in starters if entrant.kind == "engine"):
        if (key := (entrant.backend, entrant.runner)) not in shared:
            began = now(model)
            shared[key] = engine = entrants.wrap(workload, entrant)
            wrap_s[entrant.name] = now(model) - began
            setups[entrant.name] = f"{engine.backend} backend, {engine.runner} runner"
        engines[entrant.name] = shared[key]

    with busy("Choosing HTDC's thresholds"):
        timed = cases.expand(methods, settings, _answer(workload, engines[starters[0].name], starters[0]))

    def run_of(case: Case, entrant: Entrant) -> Run:
        if entrant.kind == "engine":
            return entrants.engine_run(workload, engines[entrant.name], entrant, case.method)
        if entrant.kind != "llama":
            return entrants.peer_run(workload, entrant, case.method)
        from contrafuse.bench.latency.llama import best_run  # an optional extra

        run, setups[entrant.name] = best_run(workload, resources)
        return run

    with busy("Preparing the requests"):
        lanes = [_Lane(c, e, run_of(c, e)) for c in timed for e in starters if entrants.takes_part(e, c)]
    decoder_bytes = bandwidth.decoder_bytes(model)
    weight_bytes = sum(weight.nbytes for weight in model.parameters())
    rate = _take_turns(lanes, settings, model.device, decoder_bytes or weight_bytes)

    rows = [
        Row.of(lane.case.label, lane.entrant, lane.samples, lane.first_run_s, decoder_bytes) for lane in lanes
    ]
    subject = Subject(
        weights="random" if settings.shape else "pretrained",
        dtype=str(model.dtype).removeprefix("torch."),
        weight_bytes=weight_bytes,
        decoder_bytes=decoder_bytes,
        prompt_tokens=workload.prompt_tokens,
        methods={case.label: describe(case.method) for case in timed},
        entrants=setups,
    )
    facts = Machine.of(model.device), settings.without_paths(), subject
    return (
        Report(*facts, rate, None, load_s, wrap_s, rows, *compare(rows, timed, wrap_s)),
        timed,
        model.device,
    )


def _answer(workload: Workload, engine: Engine, entrant: Entrant) -> cases.Answer:
    def answer(method: HTDC) -> list[Step]:
        engine.clear_cache()  # as in the timed runs, since a reused prefix can round differently
        return entrants.asker(workload, engine, replace(entrant, requests=1), method)()[0].steps

    return answer


def _take_turns(
    lanes: Sequence[_Lane], settings: Settings, device: torch.device, size: int
) -> tuple[float, float]:
    """Fills the lanes, and returns the least and the most read bandwidth that a run met."""
    read_bandwidth = bandwidth.meter(device, size)
    for lane in lanes:
        with busy(f"Warming up: {lane.case.label}, {lane.entrant.name}"):
            began = time.perf_counter()
            _checked(lane, settings)
            lane.first_run_s = time.perf_counter() - began
    # A later method can make the engine's pool grow, which drops the CUDA graphs of the earlier ones.
    for lane in lanes if device.type == "cuda" else ():
        if lane.entrant.kind == "engine":
            lane.run()
    rates = [read_bandwidth()]
    for number in range(1, settings.rounds + 1):
        if sys.stderr.isatty():
            note(f"Round {number} of {settings.rounds}")
        for lane in lanes:  # without a spinner, whose thread would run on the clock
            sample = _checked(lane, settings)
            rates.append(read_bandwidth())
            lane.samples.append(replace(sample, read_bytes_per_s=max(rates[-2:])))
    return min(rates), max(rates)


def _checked(lane: _Lane, settings: Settings) -> Sample:
    sample = lane.run()
    if len(sample.token_ids) != settings.new_tokens:
        raise InputError(
            f"{lane.entrant.name} made {len(sample.token_ids)} of {settings.new_tokens} tokens with "
            f"{lane.case.label}, as the model's context is full; lower --new-tokens or --prompt-tokens"
        )
    return sample
