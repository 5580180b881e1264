"""`contrafuse ask`: one question, answered as it is decoded."""

import json
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from . import flags
from .console import busy, note, printable
from .groups import AnswerOptions, ModelOptions, with_groups

if TYPE_CHECKING:
    from ..engine import Engine
    from ..runtime.reply import Reply, Step

_CHANGES_LISTED = 8


@with_groups
def ask(
    images: Annotated[list[str], Argument(metavar="IMAGE...", help="Files or URLs.")],
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The question.")],
    *,
    answer: AnswerOptions,
    as_json: Annotated[
        bool, Option("--json", help="Print the reply with its steps and counters as JSON.")
    ] = False,
    trace: Annotated[
        Path | None, Option(help="Plot HTDC's hesitation along the answer to this file.")
    ] = None,
    temperature: flags.Temperature = 0.0,
    seed: flags.Seed = 0,
    source: ModelOptions,
) -> None:
    """Answer a question about an image, and mark the tokens that the method changed."""
    with busy("Reading the image"):
        from ..prompts.images import load_images
        from ..prompts.messages import normalize

        _, named = normalize(flags.conversation(images, prompt, answer.system), str)  # refuses too many
        messages = flags.conversation(list(load_images(named)), prompt, answer.system)
        from ..methods.registry import describe

        resolved, processor_kwargs = answer.resolve(), flags.keywords(source.processor)
    if trace:
        from ..analysis import require_hesitation
        from . import trace as picture

        htdc = require_hesitation(resolved)
        picture.check_target(trace)
    engine = source.load()

    with ExitStack() as waiting:
        waiting.enter_context(busy("Encoding the image"))
        printer = Printer(engine.processor.tokenizer, waiting)
        options = flags.decoding(answer.max_new_tokens, temperature)
        options |= {} if as_json else {"on_step": printer.show}
        reply = engine.chat(messages, resolved, seed=seed, processor_kwargs=processor_kwargs, **options)
    if as_json:
        about = {"model": source.model, "method": describe(resolved), "backend": engine.backend}
        print(json.dumps(about | asdict(reply)))
    else:
        printer.finish()
        _summarise(engine, resolved.name, reply, greedy=not temperature)
    if trace:
        before = reply.token_ids[: picture.most_hesitant(reply)]
        lens = engine.lens(messages, before, htdc, processor_kwargs=processor_kwargs)
        picture.plot(reply, htdc, lens, engine.processor.tokenizer.decode, trace)


class Printer:
    """Prints tokens as they come, but holds back those that end inside a character."""

    def __init__(self, tokenizer: Any, waiting: ExitStack) -> None:
        self._tokenizer, self._waiting = tokenizer, waiting
        self._shown: list[int] = []
        self._held: list[Step] = []
        self._started = False

    def show(self, step: "Step") -> None:
        self._waiting.close()
        self._held.append(step)
        if not self._pending().endswith("\ufffd"):
            self._flush()

    def finish(self) -> None:
        self._flush()
        print(flush=True)

    def _pending(self) -> str:
        # Behind the tokens before them, which decide whether a space comes first.
        before, whole = (
            self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for ids in (self._shown, self._shown + [step.token_id for step in self._held])
        )
        return str(whole[len(before) :])

    def _flush(self) -> None:
        text = printable(self._pending() if self._started else self._pending().lstrip())
        word = text.lstrip()
        if any(step.triggered and step.token_id != step.plain_token_id for step in self._held):
            text = text.removesuffix(word) + typer.style(word, fg="yellow", underline=True)
        typer.echo(text, nl=False)
        self._started |= bool(text)
        self._shown = [step.token_id for step in self._held] or self._shown
        self._held = []


def _summarise(engine: "Engine", method: str, reply: "Reply", greedy: bool) -> None:
    decode, timings = engine.processor.tokenizer.decode, reply.stats.timings
    changed = [step for step in reply.steps if step.token_id != step.plain_token_id] if greedy else []
    if changed:
        swaps = [f"{decode([step.plain_token_id])!r} → {decode([step.token_id])!r}" for step in changed]
        note("changed: " + ", ".join(swaps[:_CHANGES_LISTED] + ["…"] * (len(swaps) > _CHANGES_LISTED)))
    if reply.gate:
        outcome = "fired" if reply.gate.fired else "did not fire"
        note(f"gate ({reply.gate.task}): {outcome}, as {reply.gate.reason}")
    facts = [
        f"{method} on {engine.backend}",
        f"{len(reply.steps)} tokens"
        + (" (cut off by --max-new-tokens)" if reply.finish_reason == "length" else ""),
        f"{sum(step.triggered for step in reply.steps)} contrasted"
        + (f", {len(changed)} changed" if greedy else ""),
        f"vision {timings.vision:.2f} s",
        f"prefill {timings.prefill:.2f} s",
        *([f"{1e3 * timings.decode / len(timings.steps):.1f} ms a token"] if timings.steps else []),
        f"total {timings.total:.2f} s",
    ]
    note(" · ".join(facts))
