"""Turns what a caller asks into jobs. Everything is read here, so later changes to it cannot reach a job."""

import copy
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..methods.gated import GatedTPCD
from ..methods.parameters import Seed, check
from ..methods.plan import Method
from ..methods.registry import AnyMethod, MethodLike, resolve
from ..prompts.sources import Source
from ..workers.worker import Usage
from .beam_search import BeamSearch
from .candidates import Candidates, token_forms
from .choice import Aggregate, CandidateScoring
from .core import EngineCore
from .gate import GatedGeneration
from .generation import Generation, Question
from .limits import ModelLimits
from .options import GenerationOptions

Messages = Sequence[Mapping[str, Any]]
PROMPT_OPTIONS = ("processor_kwargs", "chat_template_kwargs")


@dataclass(frozen=True)
class Task:
    """One request to `Engine.submit` or `Engine.stream`. With candidates, it is a choice among them."""

    messages: Messages
    method: MethodLike = "plain"
    seed: int | None = None
    candidates: Candidates | None = None
    aggregate: Aggregate = "logsumexp"
    options: Mapping[str, Any] | None = None
    """Its own options, as `Engine.chat` takes them. Each replaces the call's option of that name."""
    fields: Mapping[str, Any] | None = None
    """What its method sees as `context.fields`."""


class TaskReader:
    """Makes the jobs of one call's tasks. `single` says that the call has only one."""

    def __init__(self, core: EngineCore, processor: Any, options: Mapping[str, Any], single: bool) -> None:
        self._core, self._processor, self._given, self._single = core, processor, options, single
        if options.get("streamer") is not None and not single:
            raise InputError("streamer takes one conversation at a time, not a list")
        self._options = self._parse(options)

    def job(self, task: Task) -> Generation | GatedGeneration | CandidateScoring:
        began, reader, limits = time.perf_counter(), self._core.reader(self._processor), self._core.limits
        if not isinstance(task, Task):
            raise InputError(f"a task must be a Task(messages, ...), not a {type(task).__name__}")
        check("seed", task.seed, Seed | None)
        check("a task's fields", task.fields, Mapping | None)
        own = {} if task.options is None else task.options
        if not isinstance(own, Mapping) or "streamer" in own:
            raise InputError("a task's options must be a dict of the options of chat, without a streamer")
        method, given = resolve(task.method), {**self._given, **own}
        fields = copy.deepcopy(dict(task.fields or {}))
        keywords = {name: given.get(name) for name in PROMPT_OPTIONS}
        if task.candidates is not None:
            refuse_generation_options(own)
            source = self._core.conversation(self._processor, task.messages, keywords, closes_thought=True)
            forms = token_forms(task.candidates, lambda text: reader.codec.encode(reader.codec.escape(text)))
            return CandidateScoring(source, method, forms, task.aggregate, task.seed, fields, limits, began)
        options = self._parse(given) if own else self._options
        source = self._core.conversation(self._processor, task.messages, keywords)
        ids = torch.tensor([source.given.ids], device=options.device)
        question = Question(source, method, options.seed(task.seed, self._single), Usage(), fields)
        copy_processors = not (self._single or "logits_processor" in own)
        job = _generation([question], options, ids, torch.ones_like(ids), limits, began, copy_processors)
        _show_prompt(options, ids)
        return job

    def _parse(self, given: Mapping[str, Any]) -> GenerationOptions:
        reader = self._core.reader(self._processor)
        arguments = {name: value for name, value in given.items() if name not in PROMPT_OPTIONS}
        options = GenerationOptions(
            self._core.model, reader.processor.tokenizer, arguments, reader.end_of_turn()
        )
        options.require_messages()
        return options


def jobs_for_tokens(
    sources: Sequence[Source],
    methods: Sequence[AnyMethod],
    seed: int | None,
    options: GenerationOptions,
    limits: ModelLimits,
    began: float,
) -> tuple[Tensor, list[Generation | GatedGeneration]]:
    """Returns the ids that `generate` was given, once for each sequence to return, and their jobs."""
    check("seed", seed, Seed | None)
    if options.logprobs is not None and not (options.config.return_dict_in_generate or options.on_step):
        raise InputError("logprobs are in the output's replies, so they need return_dict_in_generate=True")
    config = options.config
    copies = 1 if config.num_beams > 1 else config.num_return_sequences
    rows = [
        Question(source, method, options.seed(seed, len(sources) * copies == 1, number), Usage(), {})
        for source, method in zip(sources, methods, strict=True)
        for number in range(copies)
    ]
    given, mask = (
        options.inputs[name].repeat_interleave(copies, 0) for name in ("input_ids", "attention_mask")
    )
    ids, mask = given.to(options.device), mask.to(options.device)
    size = len(rows) if options.callbacks else 1
    groups = [slice(start, start + size) for start in range(0, len(rows), size)]
    jobs = [_generation(rows[some], options, ids[some], mask[some], limits, began, False) for some in groups]
    _show_prompt(options, given)
    return given.repeat_interleave(config.num_return_sequences // copies, 0), jobs


def refuse_generation_options(options: Mapping[str, Any]) -> None:
    if stray := options.keys() - PROMPT_OPTIONS:
        raise InputError(f"{', '.join(stray)}: a choice generates nothing, so it takes no such option")


def _generation(
    questions: Sequence[Question],
    options: GenerationOptions,
    ids: Tensor,
    mask: Tensor,
    limits: ModelLimits,
    began: float,
    copy_processors: bool,
) -> Generation | GatedGeneration:
    first, beams = questions[0], options.config.num_beams > 1
    gated = any(isinstance(question.method, GatedTPCD) for question in questions)
    if len(questions) > 1 and (gated or beams):
        names, taker = ", ".join(options.callbacks), "a gated method" if gated else "beam search"
        raise InputError(f"{names}: {taker} takes this for one row at a time, not for a batch")
    if not isinstance(first.method, GatedTPCD):
        return (BeamSearch if beams else Generation)(
            questions, options, ids, mask, limits, began, copy_processors
        )
    if beams:
        raise InputError("num_beams: a gate compares greedy or sampled answers; use tpcd without its gate")

    def stream(method: Method) -> Generation:
        return Generation([first._replace(method=method)], options, ids, mask, limits, began, True)

    return GatedGeneration(first.method, first.source.query, stream, began)


def _show_prompt(options: GenerationOptions, ids: Tensor) -> None:
    """A streamer's first call is the prompt."""
    if "streamer" in options.callbacks:
        options.callbacks["streamer"].put(ids.cpu())
