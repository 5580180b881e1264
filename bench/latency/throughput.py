"""A whole request file through the engine, as `contrafuse run` takes it, against the baseline loop."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory
from typing import Any

from contrafuse.datasets.requests import Item, Requests
from contrafuse.datasets.results import read_results
from contrafuse.datasets.running import run
from contrafuse.datasets.weights import dtype_name
from contrafuse.decoding import GREEDY
from contrafuse.engine import Engine, Task
from contrafuse.errors import InputError
from contrafuse.methods.registry import AnyMethod, describe, resolve
from contrafuse.prompts.images import load_image

from .. import baseline
from ..baseline.loop import now
from ..baseline.prompts import templating
from ..machine import Machine
from ..output import cell, table
from .cases import has_baseline

LOOP = "baseline loop"


@dataclass(frozen=True)
class Plan:
    model: str
    requests: str
    """The file's name."""
    prompt_template: str
    prompting: Mapping[str, Any]
    max_new_tokens: int
    baseline_rows: int
    """The baseline takes as long for one row whatever came before, so an evenly spaced sample will do."""
    rounds: int


@dataclass(frozen=True)
class Row:
    method: str
    entrant: str
    rows: int
    seconds: float
    rows_per_s: float
    tokens_per_row: float
    vision_passes: int | None
    speedup: float | None
    same_answers: float | None
    """The share of the baseline's rows on which the tokens are the same. Below float32, near ties differ."""


@dataclass(frozen=True)
class Report:
    machine: Machine
    settings: Plan
    dtype: str
    backend: str
    runner: str
    methods: list[dict[str, Any]]
    rows: list[Row]

    def __str__(self) -> str:
        plan = self.settings
        title = (
            f"{plan.requests} on {plan.model}; {self.dtype}; {self.backend} backend, {self.runner} runner\n"
            f"{self.machine}\nAt most {plan.max_new_tokens} new tokens, from empty caches; reading and "
            f"preprocessing the images is timed for all. The baseline's rows are evenly spaced."
        )
        header = ["method", "entrant", "rows", "seconds", "rows/s", "tokens a row", "vision passes"]
        cells = (
            [
                *(row.method, row.entrant, str(row.rows)),
                *(cell(figure, ".2f") for figure in (row.seconds, row.rows_per_s, row.tokens_per_row)),
                *(cell(row.vision_passes, ".0f"), cell(row.speedup, ".2f"), cell(row.same_answers, ".0%")),
            ]
            for row in self.rows
        )
        return table(title, [*header, "times as fast", "same answers"], cells)


@dataclass(frozen=True)
class _Pass:
    seconds: float
    answers: dict[int, Sequence[int | str]]
    """The tokens or the one chosen candidate, by the row's place in the file."""
    vision_passes: int | None = None


def read(path: Path, images: Path, method: AnyMethod, template: str) -> list[Task]:
    if not has_baseline(method):
        raise InputError(f"the baseline loop has no {method.name}; time it with contrafuse-bench latency")
    tasks = []
    for item in Requests(images, method, template=template).items(path):
        if isinstance(item.task, InputError):
            raise InputError(f"{path}, line {item.line}: {item.task}")
        tasks.append(item.task)
    if not tasks:
        raise InputError(f"{path} has no rows")
    return tasks


def spaced(rows: int, wanted: int) -> list[int]:
    """The middles of `wanted` equal stretches."""
    wanted = min(wanted, rows)
    return [(2 * at + 1) * rows // (2 * wanted) for at in range(wanted)]


def measure(engine: Engine, files: Sequence[Sequence[Task]], plan: Plan) -> Report:
    """`files` holds the file's tasks once for each method."""
    rows = [row for tasks in files for row in _compare(engine, tasks, plan)]
    methods = [describe(resolve(tasks[0].method)) for tasks in files]
    dtype = dtype_name(engine.model)
    return Report(Machine.of(engine.model.device), plan, dtype, engine.backend, engine.runner, methods, rows)


def _compare(engine: Engine, tasks: Sequence[Task], plan: Plan) -> list[Row]:
    places = list(range(len(tasks)))
    turns = {
        "contrafuse, file order": (_through_engine, places),
        LOOP: (_through_loop, spaced(len(tasks), plan.baseline_rows)),
        "contrafuse, shuffled": (_through_engine, random.Random(0).sample(places, len(places))),
    }
    # On CUDA each size of batch has kernels and graphs of its own, which a draining run meets in turn.
    _through_engine(engine, dict(enumerate(tasks[: 64 if engine.model.device.type == "cuda" else 1])), plan)
    _through_loop(engine, {0: tasks[0]}, plan)
    passes: dict[str, list[_Pass]] = {name: [] for name in turns}
    for _ in range(plan.rounds):
        for name, (answer, order) in turns.items():
            passes[name].append(answer(engine, {at: tasks[at] for at in order}, plan))

    seconds = {name: median(one.seconds for one in own) for name, own in passes.items()}
    expected, rows = passes[LOOP][-1].answers, []
    for name in sorted(turns, key=LOOP.__eq__):
        last = passes[name][-1]
        rate, tokens = len(last.answers) / seconds[name], fmean(map(len, last.answers.values()))
        same = fmean(last.answers[at] == expected[at] for at in expected)
        against = (None, None) if name == LOOP else (rate * seconds[LOOP] / len(expected), same)
        figures = len(last.answers), seconds[name], rate, tokens, last.vision_passes
        rows.append(Row(resolve(tasks[0].method).name, name, *figures, *against))
    return rows


def _through_engine(engine: Engine, tasks: Mapping[int, Task], plan: Plan) -> _Pass:
    options = {**GREEDY.options(plan.max_new_tokens), **plan.prompting}
    items = [Item({"row": at}, task) for at, task in tasks.items()]
    engine.clear_cache()
    with TemporaryDirectory() as folder:
        output, began = Path(folder, "answers.jsonl"), now(engine.model)
        summary = run(engine, items, {}, output, options=options, label=None)
        seconds = now(engine.model) - began
        if summary.errors:
            raise InputError(f"{summary.errors} rows failed; the first: {summary.first_error}")
        results = {saved.fields["row"]: saved.result for saved in read_results(output)}
    answers = {at: result.get("token_ids", [result["text"]]) for at, result in results.items()}
    return _Pass(seconds, answers, sum(result["vision_passes"] for result in results.values()))


def _through_loop(engine: Engine, tasks: Mapping[int, Task], plan: Plan) -> _Pass:
    def opened(part: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**part, "image": load_image(part["image"])} if part["type"] == "image" else part

    answers: dict[int, Sequence[int | str]] = {}
    model, began = engine.model, now(engine.model)
    for at, task in tasks.items():
        messages = [{**turn, "content": list(map(opened, turn["content"]))} for turn in task.messages]
        request = model, templating(engine.processor, plan.prompting.get("chat_template_kwargs")), messages
        keywords: dict[str, Any] = {
            "processor_kwargs": plan.prompting.get("processor_kwargs"),
            "seed": task.seed,
        }
        if candidates := task.candidates:
            forms = candidates if isinstance(candidates, Mapping) else None
            choice = baseline.choose(*request, list(candidates), task.method, forms=forms, **keywords)
            answers[at] = [choice.answer]
        else:
            answers[at] = baseline.generate(*request, task.method, plan.max_new_tokens, **keywords).token_ids
    return _Pass(now(model) - began, answers)
