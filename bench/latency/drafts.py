"""What drafts save on photographs that the engine has not seen, once it has captioned some others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from contrafuse.cli import flags
from contrafuse.datasets.weights import dtype_name
from contrafuse.decoding import GREEDY
from contrafuse.engine import Engine
from contrafuse.errors import InputError
from contrafuse.methods.registry import AnyMethod, describe
from contrafuse.runtime.reply import Reply

from ..machine import Machine
from ..output import cell, table


@dataclass(frozen=True)
class Plan:
    model: str
    quantize: str | None
    prompt: str
    prompting: Mapping[str, Any]
    max_new_tokens: int
    earlier: int
    """The photographs that are captioned first, and not timed."""
    timed: int


@dataclass(frozen=True)
class Row:
    """Counts the tokens and passes after each answer's first."""

    method: Mapping[str, Any]
    tokens: int
    tokens_per_pass: float
    undrafted_tokens_per_pass: float
    token_ms: float
    undrafted_token_ms: float
    same_answers: int


@dataclass(frozen=True)
class Report:
    machine: Machine
    settings: Plan
    dtype: str
    backend: str
    rows: list[Row]

    def __str__(self) -> str:
        plan = self.settings
        title = (
            f"{plan.model}; {plan.quantize or self.dtype}; {self.backend} backend\n{self.machine}\n"
            f"{plan.timed} photographs one at a time, after {plan.earlier} others"
        )
        header = [
            "method",
            "tokens",
            "tokens a pass",
            "undrafted",
            "ms a token",
            "undrafted",
            "times as fast",
        ]
        cells = (
            [
                *(row.method["name"], str(row.tokens)),
                *(cell(rate, ".2f") for rate in (row.tokens_per_pass, row.undrafted_tokens_per_pass)),
                *(cell(ms, ".2f") for ms in (row.token_ms, row.undrafted_token_ms)),
                cell(row.undrafted_token_ms / row.token_ms, ".2f"),
                f"{row.same_answers} of {plan.timed}",
            ]
            for row in self.rows
        )
        return table(title, [*header, "same answers"], cells, labels=1)


def measure(engine: Engine, images: Sequence[Path], methods: Sequence[AnyMethod], plan: Plan) -> Report:
    backend: Any = engine.backend.split()[0]
    undrafted = Engine(engine.model, engine.processor, backend=backend, draft_tokens=0, frozen=True)
    conversations = [flags.conversation([image], plan.prompt) for image in images]
    options = {**plan.prompting, **GREEDY.options(plan.max_new_tokens)}
    rows = []
    for method in methods:
        engine.clear_cache()
        if plan.earlier:
            engine.chat(conversations[: plan.earlier], method, **options)
        pairs = [
            (engine.chat(messages, method, **options), undrafted.chat(messages, method, **options))
            for messages in conversations[plan.earlier :]
        ]
        (tokens, rate, ms), (_, plain_rate, plain_ms) = map(_decoding, zip(*pairs, strict=True))
        same = sum(ours.token_ids == theirs.token_ids for ours, theirs in pairs)
        rows.append(Row(describe(method), tokens, rate, plain_rate, ms, plain_ms, same))
    dtype = dtype_name(engine.model)
    return Report(Machine.of(engine.model.device), plan, dtype, engine.backend, rows)


def _decoding(replies: Sequence[Reply]) -> tuple[int, float, float]:
    """Returns the tokens after each first one, how many a pass gave, and the milliseconds for each."""
    tokens = sum(len(reply.steps) - 1 for reply in replies)
    passes = sum(reply.stats.forward_passes - 1 for reply in replies)
    seconds = sum(reply.stats.timings.decode for reply in replies)
    if not tokens:
        raise InputError("every answer had one token, so there is nothing to draft; use another --prompt")
    return tokens, tokens / passes, 1e3 * seconds / tokens
