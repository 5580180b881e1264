"""The benchmark from start to end: load, warm up, take turns, then weigh."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import torch

from contrafuse.cli.console import busy, note
from contrafuse.datasets.weights import dtype_name
from contrafuse.engine import Engine
from contrafuse.errors import InputError
from contrafuse.methods import HTDC
from contrafuse.methods.registry import describe
from contrafuse.runtime.reply import Step

from ..baseline.loop import now
from ..machine import Machine
from . import bandwidth, cases, entrants, memory
from .cases import Case
from .figures import Report, Row, Subject, compare
from .instructions import restricted
from .sample import Run, Sample
from .settings import Entrant, Settings
from .workload import Workload, load

Save = Callable[[Report], object]


@dataclass
class _Lane:
    """One entrant on one method, warmed up."""

    case: Case
    entrant: Entrant
    run: Run
    first_run_s: float
    samples: list[Sample] = field(default_factory=list)


def measure(settings: Settings, save: Save = lambda report: None) -> Report:
    """`save` gets the report so far after each round, so that a run that is cut short leaves its figures."""
    with restricted(settings.instruction_set), ExitStack() as resources:
        report, timed, device = _time(settings, resources, save)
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
    report = replace(report, rows=rows, memory_means=memory.MEANINGS[device.type])
    save(report)
    return report


def _time(settings: Settings, resources: ExitStack, save: Save) -> tuple[Report, list[Case], torch.device]:
    methods, starters = cases.parse(settings.methods, settings.parameters, unmasked=True), settings.entrants()
    with busy(f"Loading {settings.model or settings.shape}"):
        began = time.perf_counter()
        workload = load(settings)
        load_s = now(workload.model) - began
    model, machine = workload.model, Machine.of(workload.model.device)

    engines: dict[str, Engine] = {}
    wrap_s, setups = {}, {}
    shared: dict[tuple[object, ...], Engine] = {}
    for entrant in (entrant for entrant in starters if entrant.kind == "engine"):
        if (key := (entrant.backend, entrant.runner, entrant.quantize, entrant.draft_tokens)) not in shared:
            began = now(model)
            shared[key] = engine = entrants.wrap(workload, entrant)
            if "," not in entrant.name:  # A variant's name has a note after a comma.
                wrap_s[entrant.name] = now(model) - began
                setups[entrant.name] = f"{engine.backend} backend, {engine.runner} runner"
        engines[entrant.name] = shared[key]

    with busy("Choosing HTDC's thresholds"):
        began = now(model)
        timed = cases.expand(methods, settings, _answer(workload, engines[starters[0].name], starters[0]))
        tuning_s = now(model) - began if any(case.tuned for case in timed) else None

    def run_of(case: Case, entrant: Entrant, schedule: Sequence[bool]) -> Run:
        if entrant.kind == "engine":
            return entrants.engine_run(workload, engines[entrant.name], entrant, case.method)
        if entrant.kind != "llama":
            return entrants.peer_run(workload, entrant, case.method, schedule)
        from .llama import best_run  # an optional extra

        run, setups[entrant.name] = best_run(workload, resources)
        return run

    lanes = [lane for case in timed for lane in _warmed_up(case, settings, run_of)]
    for lane in lanes if model.device.type == "cuda" else ():
        # A later method can make the engine's pool grow, which drops the CUDA graphs of the earlier ones.
        # torch.compile records its graph only on the second step.
        engine_graphs = lane.entrant.kind == "engine" and engines[lane.entrant.name].backend == "triton"
        if engine_graphs or lane.entrant.kind == "compiled":
            lane.run()

    subject = Subject(
        weights="random" if settings.shape else "pretrained",
        dtype=dtype_name(model),
        weight_bytes=sum(weight.nbytes for weight in model.parameters()),
        decoder_bytes=bandwidth.decoder_bytes(model),
        prompt_tokens=workload.prompt_tokens,
        methods={case.label: describe(case.method) for case in timed},
        entrants=setups,
    )
    meter = bandwidth.meter(model.device, subject.decoder_bytes or subject.weight_bytes)

    def step_bytes(entrant: Entrant) -> int | None:
        return subject.decoder_bytes and subject.decoder_bytes // (
            model.dtype.itemsize if entrant.quantize else 1
        )

    for rounds, rate in enumerate(_take_turns(lanes, settings, meter), 1):
        rows = [
            Row.of(lane.case.label, lane.entrant, lane.samples, lane.first_run_s, step_bytes(lane.entrant))
            for lane in lanes
        ]
        facts = machine, replace(settings.without_paths(), rounds=rounds), subject
        report = Report(*facts, rate, None, load_s, wrap_s, tuning_s, rows, *compare(rows, timed, wrap_s))
        save(report)
    return report, timed, model.device


def _answer(workload: Workload, engine: Engine, entrant: Entrant) -> cases.Answer:
    def answer(method: HTDC) -> list[Step]:
        engine.clear_cache()  # as in the timed runs, since a reused prefix can round differently
        return entrants.asker(workload, engine, replace(entrant, requests=1), method)()[0].steps

    return answer


def _warmed_up(
    case: Case, settings: Settings, run_of: Callable[[Case, Entrant, Sequence[bool]], Run]
) -> Iterator[_Lane]:
    """The first entrant is an engine, whose triggers the peers repeat."""
    schedule: Sequence[bool] = ()
    for entrant in settings.entrants():
        if entrants.takes_part(entrant, case):
            with busy(f"Warming up: {case.label}, {entrant.name}"):
                run = run_of(case, entrant, schedule)
                began = time.perf_counter()
                sample = run()
                first_run_s = time.perf_counter() - began
            if len(sample.token_ids) != settings.new_tokens:
                raise InputError(
                    f"{entrant.name} made {len(sample.token_ids)} of {settings.new_tokens} tokens with "
                    f"{case.label}, as the model's context is full; lower --new-tokens or --prompt-tokens"
                )
            schedule = schedule or sample.triggered
            yield _Lane(case, entrant, run, first_run_s)


def _take_turns(
    lanes: Sequence[_Lane], settings: Settings, read_bandwidth: Callable[[], float]
) -> Iterator[tuple[float, float]]:
    """Fills the lanes. After each round, yields the least and the most read bandwidth that a run has met."""
    rates = [read_bandwidth()]
    for number in range(1, settings.rounds + 1):
        if sys.stderr.isatty():
            note(f"Round {number} of {settings.rounds}")
        for lane in lanes:  # without a spinner, whose thread would run on the clock
            sample = lane.run()
            rates.append(read_bandwidth())
            lane.samples.append(replace(sample, read_bytes_per_s=max(rates[-2:])))
        yield min(rates), max(rates)
