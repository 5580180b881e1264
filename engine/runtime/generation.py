"""The job that generates text."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import NotFiniteError
from ..methods.plan import Context, Method
from ..methods.registry import AnyMethod
from ..prompts.sources import Source
from ..workers.forward_batch import Output
from ..workers.worker import Capabilities, Usage
from .detokenizer import Detokenizer
from .drafts import Drafter, History
from .grammar import Grammar
from .job import Branch, Job
from .limits import ModelLimits
from .options import GenerationOptions
from .processing import pick_tokens
from .reply import FinishReason, Reply
from .request import Request
from .sampling_params import SamplingParams
from .stops import StrippedText
from .warpers import Warped


class Question(NamedTuple):
    """What one row of a generation asks."""

    source: Source
    method: AnyMethod
    seed: int | None
    usage: Usage
    fields: Mapping[str, Any]


class Generation(Job):
    """Requests that advance in step, since a caller's processors, criteria or streamer see them together.

    Most hold one request. `ids` and `mask` are the caller's prompts, on the model's device.
    """

    def __init__(
        self,
        questions: Sequence[Question],
        options: GenerationOptions,
        ids: Tensor,
        mask: Tensor,
        limits: ModelLimits,
        began: float,
        copy_processors: bool = False,
    ) -> None:
        ids, mask = (rows.repeat_interleave(options.config.num_beams, 0) for rows in (ids, mask))
        self.options, self.ids = options, ids
        self.params = SamplingParams.of(
            options, ids, mask, [question.seed for question in questions], copy_processors
        )
        self.requests = []
        for source, method, seed, usage, fields in questions:
            assert isinstance(method, Method)
            context = Context(limits.depth, (), fields, limits.checkpoint, self.params.eos)
            plan = source.fit(method.plan(context))
            plan.check_layers(limits.depth)
            prompts = [source.prompt(variant) for variant in plan.variants]
            max_new = min(self.params.max_new_tokens, *map(limits.check, prompts))
            self.requests.append(Request(plan, prompts, max_new, seed, began, usage))
        self._texts = {r: Detokenizer(options.tokenizer, r.main.prompt.ids) for r in self.requests}
        self._stops = {request: StrippedText(options.stops) for request in self.requests if options.stops}
        if options.schema:
            grammar = Grammar.compile(options.schema, options.tokenizer, limits.vocabulary, self.params.eos)
            for request, texts in self._texts.items():
                request.grammar = grammar.fork(texts.closing if texts.thinking else None)
        branches = [branch for request in self.requests for branch in request.branches]
        super().__init__(branches, ids.shape[1])
        self.streamer, self.on_step = options.callbacks.get("streamer"), options.on_step
        self.dense = self.params.dense or any(request.plan.score for request in self.requests)
        """Whether torch has to pick from whole rows of scores, in place of the fused step."""
        self.scheduled: list[Request] = []
        """The requests that the current pass reads."""
        self.scores: list[Tensor] = []
        self.logits: list[Tensor] = []
        # The caller's own criteria and processors may depend on what its streamer has seen.
        self.notifies_at_once = bool(options.callbacks.keys() - {"streamer"})
        # Rows in lockstep would all have to guess right, and a caller's processors may forbid any guess.
        steered = options.callbacks.keys() & {"logits_processor", "prefix_allowed_tokens_fn"}
        # A caller's bias function would be called for the wrong guesses too.
        biased = (edit := self.requests[0].plan.edit) and edit.bias
        drafts = len(ids) == 1 and not (steered or biased)
        self._drafter = Drafter(branches[0].prompt.ids, limits.image_token) if drafts else None

    @property
    def generations(self) -> Sequence["Generation"]:
        return [self]

    def running(self) -> list[Request]:
        return [request for request in self.requests if not request.finish_reason]

    def due(self, worker: Capabilities) -> list[Branch]:
        running = self.running()
        self.scheduled = [request for request in running if request.awaits_probes] or running
        for request in self.scheduled:
            request.scheduled = request.due(worker.shares_steps(edited=request.plan.edit is not None))
        return [branch for request in self.scheduled for branch in request.scheduled]

    def draft(self, history: History | None, most: int, least: float) -> list[int]:
        request = self.requests[0]
        if not self._drafter or request.awaits_probes:
            return []
        most = min(most, request.max_new - len(request.steps) - 1)
        if request.grammar and (forced := request.grammar.forced()):
            return forced[:most]
        return self._drafter.propose(request.main.tokens, history, most, least)

    def pick(self, logits: Tensor, contrasted: Tensor | None, unmasked: Tensor | None) -> Tensor | None:
        """Returns each row's token and plain token, as [rows, 2] on the device."""
        margins = [None if r.scores.contrasted is None else r.plan.hysteresis for r in self.requests]
        tokens, plain, scores = pick_tokens(self.params, self.ids, logits, contrasted, unmasked, margins)
        self.record(logits, scores)
        return torch.stack([tokens, plain], dim=1)

    def record(self, logits: Tensor, scores: Warped) -> None:
        """Keeps what a step picked from, if the caller asked for it."""
        if self.options.keeps_logits:
            self.logits.append(logits)
        if self.options.keeps_scores:
            self.scores.append(scores.widened(logits.shape[1]))

    def update(self, output: Output) -> None:
        """Ends the step, unless a request still waits for its probes."""
        if any(request.awaits_probes for request in self.scheduled):
            return
        decisions = {request: request.decision for request in self.running() if request.decision}
        if any(decision.invalid for decision in decisions.values()):
            raise NotFiniteError("logits")
        stopped = self._stream_and_check_criteria(
            {request: decision.token for request, decision in decisions.items()}
        )
        for request, decision in decisions.items():
            reason: FinishReason | None = "length" if len(request.steps) + 1 == request.max_new else None
            request.finish_reason = (
                "stop" if request in stopped or decision.token in self.params.eos else reason
            )
            spelling = self._texts[request].add(decision.token, last=bool(request.finish_reason))
            if stops := self._stops.get(request):
                stops.add(spelling.text, last=bool(request.finish_reason))
                request.finish_reason = "stop" if stops.stopped else request.finish_reason
            step = request.append(spelling, self.params.logprobs)
            if self.on_step:
                self.notify(partial(self.on_step, step))
            if not request.finish_reason:
                request.begin_step()
        self.answering = True
        if len(running := self.running()) < len(decisions):
            self.keep([branch for request in running for branch in request.branches])
            self.finished = not running

    def result(self) -> list[Reply]:
        replies = {request: request.reply(texts) for request, texts in self._texts.items()}
        cut = {request: replace(replies[request], text=stops.given) for request, stops in self._stops.items()}
        return list((replies | cut).values())

    def _stream_and_check_criteria(self, tokens: dict[Request, int]) -> list[Request]:
        """Shows the step's tokens to the caller's code, and returns the requests that its criteria stop."""
        params = self.params
        if not (params.dense or params.criteria or self.streamer):
            return []
        column = torch.tensor([tokens.get(request, self.options.pad) for request in self.requests])
        self.ids = torch.cat([self.ids, column.to(self.ids.device)[:, None]], dim=1)
        if self.streamer:
            self.notify(partial(self.streamer.put, column))
        stops = params.criteria(self.ids, tuple(self.scores) or None).tolist() if params.criteria else ()
        return [request for request, stop in zip(self.requests, stops, strict=False) if stop]
