"""`contrafuse ask`: one question, answered as it is decoded."""

import json
import os
import re
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from ..errors import InputError
from . import flags
from .console import busy, note, printable
from .groups import AnswerOptions, ModelOptions, SamplingOptions, with_groups

if TYPE_CHECKING:
    from ..engine import Engine
    from ..runtime.reply import Reply, Step

_CHANGES_LISTED = 8


@with_groups
def ask(
    words: Annotated[
        list[str], Argument(metavar="[IMAGE]... PROMPT", help="Files or URLs, then the question.")
    ],
    *,
    answer: AnswerOptions,
    as_json: Annotated[
        bool, Option("--json", help="Print the reply with its steps and counters as JSON.")
    ] = False,
    trace: Annotated[
        Path | None, Option(help="Plot HTDC's hesitation along the answer to this file.")
    ] = None,
    logprobs: flags.Logprobs = None,
    response_format: flags.ResponseFormat = None,
    sampling: SamplingOptions,
    seed: flags.Seed = 0,
    source: ModelOptions,
) -> None:
    """Answer a question about an image, and mark the tokens that the method changed."""
    *images, prompt = words
    if not images and (os.path.isfile(prompt) or re.fullmatch(r"\S+\.(jpe?g|png|webp)|https?://\S+", prompt)):  # noqa: PTH113
        raise InputError(
            f"{prompt!r:.200} looks like an image, and the question is missing; add it after that"
        )
    if logprobs is not None and not as_json:
        raise InputError("--logprobs needs --json, which prints them")
    with busy("Reading the image"):
        from ..prompts.images import load_images
        from ..prompts.messages import normalize

        _, named = normalize(flags.conversation(images, prompt, answer.system), str)  # refuses too many
        messages = flags.conversation(list(load_images(named)), prompt, answer.system)
        from ..methods.registry import describe

        resolved, options = answer.resolve(), sampling.decoding.options(answer.max_new_tokens, logprobs)
        options |= source.prompting | flags.response_format(response_format)
    if trace:
        from ..analysis import require_hesitation
        from . import trace as picture

        htdc = require_hesitation(resolved)
        picture.check_target(trace)
    engine = source.load()

    with ExitStack() as waiting:
        waiting.enter_context(busy("Encoding the image"))
        printer = Printer(waiting)
        options |= {} if as_json else {"on_step": printer.show}
        reply = engine.chat(messages, resolved, seed=seed, **options)
    if as_json:
        about = {"model": source.model, "method": describe(resolved), "backend": engine.backend}
        print(json.dumps(about | asdict(reply) | {"steps": [step.as_json() for step in reply.steps]}))
    else:
        print(flush=True)
        _summarise(engine, resolved.name, reply, greedy=not sampling.temperature)
    if trace:
        before = reply.token_ids[: picture.most_hesitant(reply)]
        lens = engine.lens(messages, before, htdc, **source.prompting)
        picture.plot(reply, htdc, lens, engine.tokenizer.decode, trace)


class Printer:
    """Prints the answer as it comes, and underlines the text of tokens that the method changed."""

    def __init__(self, waiting: ExitStack) -> None:
        self._waiting = waiting
        self._started = self._changed = False

    def show(self, step: "Step") -> None:
        self._waiting.close()
        if step.thought:
            typer.echo(typer.style(printable(step.thought), dim=True), nl=False, err=True)
        self._changed |= step.triggered and step.token_id != step.plain_token_id
        text = printable(step.text if self._started else step.text.lstrip())
        word = text.lstrip()
        if self._changed and word:
            text = text.removesuffix(word) + typer.style(word, fg="yellow", underline=True)
        typer.echo(text, nl=False)
        self._started |= bool(text)
        self._changed &= not step.text


def _summarise(engine: "Engine", method: str, reply: "Reply", greedy: bool) -> None:
    decode, timings = engine.tokenizer.decode, reply.stats.timings
    changed = [step for step in reply.steps if step.token_id != step.plain_token_id] if greedy else []
    if changed:
        swaps = [f"{decode([step.plain_token_id])!r} → {decode([step.token_id])!r}" for step in changed]
        note("changed: " + ", ".join(swaps[:_CHANGES_LISTED] + ["…"] * (len(swaps) > _CHANGES_LISTED)))
    if reply.gate:
        outcome = "fired" if reply.gate.fired else "did not fire"
        note(f"gate ({reply.gate.task}): {outcome}, as {reply.gate.reason}")
    stage = " while thinking" if reply.thought and not reply.text else ""
    facts = [
        f"{method} on {engine.backend}",
        f"{len(reply.steps)} tokens"
        + (f" (cut off by --max-new-tokens{stage})" if reply.finish_reason == "length" else ""),
        f"{sum(step.triggered for step in reply.steps)} contrasted"
        + (f", {len(changed)} changed" if greedy else ""),
        f"vision {timings.vision:.2f} s",
        f"prefill {timings.prefill:.2f} s",
        *([f"{1e3 * timings.decode / len(timings.steps):.1f} ms a token"] if timings.steps else []),
        f"total {timings.total:.2f} s",
    ]
    note(" · ".join(facts))
