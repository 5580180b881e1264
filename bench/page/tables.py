"""The page's tables, from the benchmarks' JSON. Each stands between `<!-- name -->` and `<!-- end -->`."""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from ..latency.figures import FASTEST
from ..latency.serving import SERVER
from ..latency.shell import LLAMA
from ..output import cell, table
from .runs import RUNS

Read = Callable[[str], Any]

_OURS, _INT8 = "contrafuse", "contrafuse int8"
_BLOCK = re.compile(r"(<!-- ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)
_PARTS = ("first_token", "decoding", "request")
_WORKLOADS = {
    "long-prompt": "4,000 prompt tokens",
    "batch-32": "32 requests at once, without images",
    "sampling": "Sampling with `top_k`, `top_p` and a penalty",
    "beams": "3 beams",
    "runner": "The transformers runner",
    "2b": "Qwen3-VL-2B's shape, random weights",
    "gemma3-2b": "Gemma 3's blocks",
    "glm4v-2b": "GLM-4V's blocks",
    "mistral3-2b": "Mistral 3's blocks",
    "qwen3-vl-moe-2b": "Qwen3-VL's mixture of experts",
    "qwen3.5-2b": "Qwen3.5's blocks, on the transformers runner",
    "text-only": "SmolLM2-135M, which is text-only",
}
_OPTIONS = {
    "`logprobs=5`": ("options", f"{_OURS}, logprobs", _OURS),
    "`submit`, against `chat`": ("options", f"{_OURS}, submit", _OURS),
    "Sampling, against greedy decoding": ("sampling", _OURS, "greedy"),
    "3 beams, against greedy decoding": ("beams", _OURS, "greedy"),
    "Drafts that miss, against none": ("missed-drafts", f"{_OURS}, drafts", _OURS),
}


def filled(page: str, figures: Path) -> str:
    def read(name: str) -> Any:
        return json.loads((figures / f"{name}.json").read_text(encoding="utf-8"))

    return _BLOCK.sub(lambda block: f"{block[1]}{_TABLES[block[2]](read).strip()}\n{block[3]}", page)


def _matching(records: list[dict[str, Any]], **wanted: str) -> list[dict[str, Any]]:
    return [record for record in records if wanted.items() <= record.items()]


def _methods(names: list[str], read: Read) -> str:
    """A method's row is from the last of these runs that has it."""
    runs = {
        own["method"]: (own, run) for run in map(read, names) for own in _matching(run["rows"], entrant=_OURS)
    }

    def rows() -> Iterator[list[str]]:
        for own, report in runs.values():
            (ratio,) = _matching(report["speedups"], method=own["method"], entrant=_OURS, against=FASTEST)
            int8 = next(iter(_matching(report["rows"], method=own["method"], entrant=_INT8)), {})
            yield [
                f"`{own['method']}`",
                *(cell(own["first_token_ms"], ".1f", 1e-3), cell(own["step_mean_ms"], ".1f")),
                cell(own["request_ms"], ".1f", 1e-3),
                *(cell(ratio[part], ".2f") for part in _PARTS),
                *(cell(int8.get("step_mean_ms"), ".1f"), cell(int8.get("request_ms"), ".1f", 1e-3)),
            ]

    header = ["Method", "First token, s", "A token, ms", "Request, s", "Times as fast: first token"]
    return table("", [*header, "A token", "Request", "int8: a token, ms", "Request, s"], rows(), labels=1)


def _shell(name: str, read: Read) -> str:
    rows = read(name)["rows"]
    (peer,) = _matching(rows, entrant=LLAMA)
    times = ("tower_s", "token_ms", "request_s", "shell_s")
    cells = (
        [
            f"{LLAMA}: {read(name)['llama_setup']}" if row is peer else row["entrant"],
            f"`{row['method']}`",
            str(row["tokens"]),
            *(cell(row[time], ".1f") for time in times),
            *(cell(None if row is peer else peer[time] / row[time], ".2f") for time in times[1:]),
        ]
        for row in rows
    )
    header = ["Program", "Method", "Tokens", "Tower, s", "A token, ms", "Request, s", "Process, s"]
    return table("", [*header, "Times as fast: a token", "Request", "Process"], cells)


def _workloads(read: Read) -> str:
    cells = (
        [title, f"`{ratio['method']}`", *(cell(ratio[part], ".2f") for part in _PARTS)]
        for name, title in _WORKLOADS.items()
        for ratio in _matching(read(name)["speedups"], against=FASTEST)
    )
    return table("", ["Work", "Method", "Times as fast: first token", "A token", "Request"], cells)


def _options(read: Read) -> str:
    cells = (
        [title, f"`{ratio['method']}`", cell(ratio["decoding"], ".2f"), cell(ratio["request"], ".2f")]
        for title, (name, entrant, against) in _OPTIONS.items()
        for ratio in _matching(read(name)["costs"], entrant=entrant, against=against)
    )
    return table("", ["Option", "Method", "Times as long: a token", "Request"], cells)


def _memory(read: Read) -> str:
    cells = (
        [row["entrant"], f"`{row['method']}`", cell(row["peak_bytes"], ",.0f", 1e-6)]
        for row in read("memory")["rows"]
    )
    return table("", ["Program", "Method", "Peak resident MB"], cells)


def _drafts(read: Read) -> str:
    report = read("drafts")
    cells = (
        [
            f"`{row['method']['name']}`",
            cell(row["tokens_per_pass"], ".2f"),
            cell(row["undrafted_token_ms"] / row["token_ms"], ".2f"),
            f"{row['same_answers']} of {report['settings']['timed']}",
        ]
        for row in report["rows"]
    )
    return table("", ["Method", "Tokens a pass", "Times as fast a token", "Same answers"], cells, labels=1)


def _dataset(read: Read) -> str:
    cells = (
        [row["entrant"], str(row["rows"]), cell(row["rows_per_s"], ".2f"), cell(row["speedup"], ".1f")]
        for row in read("pope")["rows"]
    )
    return table("", ["Program", "Questions", "A second", "Times as fast"], cells, labels=1)


def _servers(read: Read) -> str:
    report = read("serve")
    ours = {row["clients"]: row["requests_per_s"] for row in _matching(report["rows"], entrant=SERVER)}
    cells = (
        [
            *(row["entrant"], str(row["clients"]), cell(row["prompt_tokens"], ".0f")),
            cell(row["requests_per_s"], ".3f"),
            cell(None if row["entrant"] == SERVER else ours[row["clients"]] / row["requests_per_s"], ".2f"),
            cell(report["first_token_ms"][row["entrant"]] if row["clients"] == 1 else None, ".0f"),
        ]
        for row in sorted(report["rows"], key=lambda row: row["clients"])
    )
    header = [
        "Program",
        "Clients",
        "Prompt tokens",
        "Requests a second",
        "Ours, times as fast",
        "First token without an image, ms",
    ]
    return table("", header, cells, labels=1)


def _commands(read: Read) -> str:
    lines = (f"| [{name}](performance/{name}.json) | `{words}` |" for name, words in RUNS.items())
    return "\n".join(["| JSON | Arguments of `contrafuse-bench` |", "| --- | --- |", *lines])


_TABLES: dict[str, Callable[[Read], str]] = {
    "photograph": partial(_methods, ["photograph", "photograph-htdc"]),
    "one-tile": partial(_methods, ["one-tile"]),
    **{name: partial(_shell, name) for name in ("shell-256m", "shell-500m")},
    "workloads": _workloads,
    "options": _options,
    "servers": _servers,
    "memory": _memory,
    "drafts": _drafts,
    "dataset": _dataset,
    "commands": _commands,
}
