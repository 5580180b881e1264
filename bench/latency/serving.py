"""`contrafuse serve` beside the engine alone and other servers, in plain decoding of photographs."""

import json
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory
from typing import Any

import torch

from contrafuse.cli import flags
from contrafuse.cli.console import note
from contrafuse.datasets.weights import dtype_name
from contrafuse.decoding import GREEDY
from contrafuse.engine import Engine, Task
from contrafuse.runtime.reply import Reply

from ..machine import Machine
from ..output import cell, table
from .mtmd import Setup, checkpoint_folder, convert
from .servers import Answered, Ask, running, streamed
from .settings import public_name

ENGINE, SERVER = "the engine, in process", "contrafuse serve"
LEAST_REQUESTS = 4
_PINGS = 41

Load = Callable[[Sequence[Ask], int], list[Answered]]
"""Answers the requests with this many clients."""


@dataclass(frozen=True)
class Plan:
    model: str
    processor: Mapping[str, Any]
    prompt: str
    max_new_tokens: int
    clients: Sequence[int]


@dataclass(frozen=True)
class Row:
    entrant: str
    clients: int
    requests: int
    requests_per_s: float
    prompt_tokens: float
    tokens: float
    """Means, which show whether the entrants did equal work."""


@dataclass(frozen=True)
class Report:
    machine: Machine
    settings: Plan
    dtype: str
    rows: list[Row]
    first_token_ms: dict[str, float]
    """The median for a short question without an image, where a server's own time shows best."""

    def __str__(self) -> str:
        ours = {row.clients: row.requests_per_s for row in self.rows if row.entrant == SERVER}
        header = ["entrant", "clients", "prompt tokens", "tokens", "requests/s", f"{SERVER}, times as fast"]
        cells = (
            [
                *(row.entrant, str(row.clients), cell(row.prompt_tokens, ".0f"), cell(row.tokens, ".0f")),
                *(cell(row.requests_per_s, ".3f"), cell(ours[row.clients] / row.requests_per_s, ".2f")),
                cell(self.first_token_ms[row.entrant] if row.clients == 1 else None, ".1f"),
            ]
            for row in self.rows
        )
        title = f"{self.settings.model}; {self.dtype}\n{self.machine}"
        return table(title, [*header, "first token without an image, ms"], cells, labels=1)


def photographs_needed(clients: Sequence[int]) -> int:
    return 1 + sum(max(count, LEAST_REQUESTS) for count in clients)


def measure(
    plan: Plan, images: Sequence[Path], transformers: bool, llama: tuple[Path, Setup] | None
) -> Report:
    """One entrant runs at a time, and meets each photograph once."""
    rows, first_token_ms = [], {}

    def take_turn(name: str, load: Load) -> None:
        note(f"Timing {name}")
        asks = (Ask(plan.prompt, image, plan.max_new_tokens) for image in images)
        load([next(asks)._replace(max_tokens=4)], 1)
        for clients in plan.clients:
            some, began = list(islice(asks, max(clients, LEAST_REQUESTS))), time.perf_counter()
            answers = load(some, clients)
            rate, (_, prompts, tokens) = len(some) / (time.perf_counter() - began), zip(*answers, strict=True)
            rows.append(Row(name, clients, len(some), rate, fmean(prompts), fmean(tokens)))
        pings = load([Ask(f"{number} is which number?", None, 1) for number in range(_PINGS)], 1)
        first_token_ms[name] = 1e3 * median(ping.first_token_s for ping in pings)

    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        model = _with_processor(checkpoint_folder(plan.model), plan.processor, folder / "model")
        engine = flags.load_engine(str(model))
        machine, dtype = Machine.of(engine.model.device), dtype_name(engine.model)
        take_turn(ENGINE, partial(_in_process, engine))
        del engine
        torch.cuda.empty_cache()
        for name, command in _commands(model, dtype, max(plan.clients), transformers, llama):
            with running(command, folder / "log") as port:
                take_turn(name, partial(_over_http, partial(streamed, port, str(model))))
    facts = public_name(plan.model), plan.processor, plan.prompt, plan.max_new_tokens, plan.clients
    return Report(machine, Plan(*facts), dtype, rows, first_token_ms)


def _commands(
    model: Path, dtype: str, clients: int, transformers: bool, llama: tuple[Path, Setup] | None
) -> Iterator[tuple[str, list[object]]]:
    python = [sys.executable, "-P", "-m"]
    yield SERVER, [*python, "contrafuse.cli", "serve", "--model", model, "--name", model, "--method", "plain"]
    if transformers:
        yield (
            "transformers serve",
            [*python, "transformers.cli.transformers", "serve", model, "--dtype", dtype],
        )
    if llama:
        checkout, setup = llama
        decoder = convert(checkout, model, "decoder", setup.decoder, model.parent)
        tower = convert(checkout, model, "mmproj", setup.tower, model.parent)
        command = [checkout / "build/bin/llama-server", "-m", decoder, "--mmproj", tower]
        sizes = ["-np", clients, "-c", 2048 * clients, "-t", torch.get_num_threads()]
        yield f"llama-server: {setup}", [*command, *sizes, "-fa", setup.flash_attention]


def _with_processor(checkpoint: Path, options: Mapping[str, Any], copy: Path) -> Path:
    """The other servers take no options for the processor, so all load a checkpoint that has them saved."""
    copy.mkdir()
    for file in checkpoint.iterdir():
        if file.name == "preprocessor_config.json":
            (copy / file.name).write_text(json.dumps(json.loads(file.read_bytes()) | dict(options)))
        else:
            (copy / file.name).symlink_to(file.resolve())
    return copy


def _over_http(answer: Callable[[Ask], Answered], asks: Sequence[Ask], clients: int) -> list[Answered]:
    with ThreadPoolExecutor(clients) as threads:
        return list(threads.map(answer, asks))


def _in_process(engine: Engine, asks: Sequence[Ask], clients: int) -> list[Answered]:
    answers = []
    for start in range(0, len(asks), clients):
        tasks = [
            Task(
                flags.conversation([a.image] if a.image else [], a.prompt),
                options=GREEDY.options(a.max_tokens),
            )
            for a in asks[start : start + clients]
        ]
        for _, reply in engine.stream(tasks):
            if not isinstance(reply, Reply):
                raise RuntimeError(f"a request failed: {reply}")
            prompt = reply.stats.prefill_tokens + reply.stats.reused_tokens
            answers.append(Answered(reply.stats.timings.first_token, prompt, len(reply.token_ids)))
    return answers
