"""One photograph with default settings, as a user asks about it from the shell, beside llama.cpp."""

import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch

from contrafuse.cli.console import note

from ..machine import Machine
from ..output import cell, table
from .mtmd import Mtmd, checkpoint_folder, fastest_setup
from .process import Timing, timed
from .settings import public_name

LLAMA = "llama.cpp"


@dataclass(frozen=True)
class Row:
    """The times are medians over the rounds."""

    entrant: str
    method: str
    tokens: int
    tower_s: float
    token_ms: float
    request_s: float
    shell_s: float


@dataclass(frozen=True)
class Report:
    machine: Machine
    model: str
    image: str
    prompt: str
    rounds: int
    llama_setup: str | None
    rows: list[Row]

    def __str__(self) -> str:
        peer = next((row for row in self.rows if row.entrant == LLAMA), None)
        title = f"{self.model} on {self.image}; medians of {self.rounds}\n{self.machine}"
        title += f"\n{LLAMA}: {self.llama_setup}" if peer else ""
        header = ["entrant", "method", "tokens", "tower s", "ms a token", "request s", "shell s"]
        cells = (
            [
                *(row.entrant, row.method, str(row.tokens)),
                *(cell(time, ".1f") for time in (row.tower_s, row.token_ms, row.request_s, row.shell_s)),
                cell(peer.request_s / row.request_s if peer else None, ".2f"),
                cell(peer.shell_s / row.shell_s if peer else None, ".2f"),
            ]
            for row in self.rows
        )
        return table(title, [*header, f"times as fast as {LLAMA}: request", "shell"], cells)


def measure(
    model: str, request: Sequence[str], methods: Sequence[str], tokens: int, rounds: int, llama: Path | None
) -> Report:
    """`request` is the image and the prompt, and `llama` a built checkout of llama.cpp."""
    ask = [sys.executable, "-P", "-m", "contrafuse.cli", "ask", *request, "--model", model, "--device", "cpu"]
    precisions = {"contrafuse": [], "contrafuse int8": ["--quantize", "int8"]}
    runs: dict[tuple[str, str], Callable[[], Timing]] = {
        (name, method): partial(_ask, [*ask, *flags, "--method", method], tokens)
        for (name, flags), method in product(precisions.items(), methods)
    }
    # This warms the files, and tells how long an answer the peer has to give.
    length, setup = next(iter(runs.values()))().tokens, None
    with TemporaryDirectory() as folder:
        if llama:
            note(f"Converting the model, and finding {LLAMA}'s fastest settings")
            peer = Mtmd(llama, checkpoint_folder(model), Path(folder), request, torch.get_num_threads())
            setup = fastest_setup(partial(peer.answer, tokens=length))
            runs[LLAMA, "plain"] = partial(peer.answer, setup, length)
        turns = [{key: run() for key, run in runs.items()} for _ in range(rounds)]
    rows = []
    for key in runs:
        shell, whole, tower, token, count = map(median, zip(*(turn[key] for turn in turns), strict=True))
        rows.append(Row(*key, int(count), tower, token, whole, shell))
    facts = public_name(model), Path(request[0]).name, request[1], rounds, str(setup) if setup else None
    return Report(Machine.of(torch.device("cpu")), *facts, rows)


def _ask(command: Sequence[str], tokens: int) -> Timing:
    seconds, printed, _ = timed([*command, "--max-new-tokens", tokens, "--json"])
    reply = json.loads(printed)
    timings = reply["stats"]["timings"]
    token_ms = 1e3 * timings["decode"] / max(len(timings["steps"]), 1)
    return Timing(seconds, timings["total"], timings["vision"], token_ms, len(reply["token_ids"]))
