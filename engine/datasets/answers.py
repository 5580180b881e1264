"""Groups of tasks in, rows' results out: the part of a run that needs the model."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from functools import cache, partial
from typing import Any, NamedTuple

from ..engine import Engine, Task
from ..errors import InputError
from ..methods.checkpoint import checkpoint_id
from ..methods.registry import AnyMethod, MethodLike, describe, resolve, untuned
from ..methods.tuned import Tuned
from ..runtime.reply import Choice, Reply
from .weights import identify

Group = Sequence[tuple[int, Task]]
"""Tasks about the same images, each with its row's index."""

_LOGPROBS = ("text", "logprob", "top_logprobs", "branch_logprobs")


class Answer(NamedTuple):
    row: int
    result: dict[str, Any]
    loaded: dict[str, Any]
    """Which weights gave it, and what "tuned" stands for, once a task has asked for that."""


Answerer = Callable[[Iterable[Group]], Generator[Answer, None, None]]
"""Called only if there is work. Gives each task's answer once, in any order."""


class Answering:
    """An engine with the options of `Engine.stream`, and the revision that its model was loaded from.

    `more` gives further fields for the result of a task that did not fail.
    """

    def __init__(
        self,
        engine: Engine,
        options: Mapping[str, Any],
        revision: str | None = None,
        more: Callable[[Task, Reply | Choice], dict[str, Any]] = lambda task, outcome: {},
    ) -> None:
        self._engine, self._options, self._more = engine, options, more
        self._loaded: dict[str, Any] = identify(engine.model, revision)
        if engine.quantize:  # A wrapped model's own weights do not show it.
            self._loaded["quantize"] = engine.quantize
        self._checkpoint = cache(partial(checkpoint_id, engine.model))

    def __call__(self, groups: Iterable[Group]) -> Generator[Answer, None, None]:
        taken: dict[int, tuple[int, Task]] = {}

        def tasks() -> Iterator[Task]:
            for place, (row, task) in enumerate(pair for group in groups for pair in group):
                taken[place] = row, task
                self._record_tuned(task.method)
                yield task

        with closing(self._engine.stream(tasks(), **self._options)) as outcomes:
            for place, outcome in outcomes:
                row, task = taken.pop(place)
                more = {} if isinstance(outcome, Exception) else self._more(task, outcome)
                yield Answer(row, result_of(outcome) | more, self._loaded)

    def _record_tuned(self, method: MethodLike) -> None:
        """Notes what "tuned" stands for. On a checkpoint without a file it raises, which ends the run."""
        if isinstance(method, str) and method.lower() == Tuned.name:
            method = resolve(method)
        if isinstance(method, AnyMethod) and untuned(method, self._checkpoint) is not method:
            self._loaded = self._loaded | {Tuned.name: describe(Tuned().method_for(self._checkpoint()))}


def result_of(outcome: Reply | Choice | Exception) -> dict[str, Any]:
    """A row's `contrafuse` object."""
    if isinstance(outcome, Exception):
        kind = "" if isinstance(outcome, InputError) else f"{type(outcome).__name__}: "
        return {"error": (kind + " ".join(str(outcome).split())).removesuffix(": ")}
    result: dict[str, Any]
    if isinstance(outcome, Choice):
        result = {"text": outcome.answer, "finish_reason": "choice"}
        result |= _picked(outcome, "scores", "coverage", "plain_answer", "weight", "hesitation")
        result |= {"steps": 1, "triggered_steps": int(outcome.triggered)}
    else:
        result = _picked(outcome, "text", "finish_reason", "token_ids")
        result |= {"thought": outcome.thought} if outcome.thought else {}
        if outcome.steps[0].logprob is not None:
            steps = (step.as_json() for step in outcome.steps)
            result["logprobs"] = [{name: step[name] for name in _LOGPROBS} for step in steps]
        result |= {"gate": asdict(outcome.gate)} if outcome.gate else {}
        result |= {"steps": len(outcome.steps), "triggered_steps": sum(s.triggered for s in outcome.steps)}
    return result | _picked(
        outcome.stats, "forward_passes", "vision_passes", "prefill_tokens", "reused_tokens"
    )


def _picked(source: object, *names: str) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names}
