"""Jobs that generate text: a plain one, and one in which a gate chooses among three answers."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import InputError
from ..methods.gated import GatedTPCD, Verdict
from ..methods.plan import Context, Method
from ..methods.registry import AnyMethod
from ..prompts.sources import Source
from ..workers.runner import Usage
from .batch import Batch
from .job import Job
from .limits import Limits
from .options import Options
from .reply import Reply
from .request import Request


class Ask(NamedTuple):
    """One row of a call."""

    source: Source
    method: AnyMethod
    seed: int | None


@dataclass(frozen=True)
class Call:
    """What the rows of one call have in common."""

    options: Options
    limits: Limits
    detokenize: Callable[[list[int]], str]

    def jobs(
        self, sources: Sequence[Source], methods: Sequence[AnyMethod], seed: int | None, began: float
    ) -> tuple[Tensor, list["Generation"]]:
        """For `generate`: the caller's ids, once for each sequence to return, and their jobs."""
        options, copies = self.options, self.options.config.num_return_sequences
        seeds = options.seeds(seed, len(sources) * copies)
        asks = [Ask(sources[row // copies], methods[row // copies], own) for row, own in enumerate(seeds)]
        given, mask = (
            options.inputs[name].repeat_interleave(copies, 0) for name in ("input_ids", "attention_mask")
        )
        ids, mask = given.to(options.device), mask.to(options.device)
        size = len(asks) if options.callbacks else 1
        groups = [slice(start, start + size) for start in range(0, len(asks), size)]
        jobs = [self.job(asks[rows], ids[rows], mask[rows], began) for rows in groups]
        options.announce(given)
        return given, jobs

    def job(self, asks: Sequence[Ask], ids: Tensor, mask: Tensor, began: float) -> "Generation":
        """`ids` and `mask` are the caller's, on the model's device."""
        if not any(isinstance(ask.method, GatedTPCD) for ask in asks):
            return Generation(self, [self.batch(asks, ids, mask, began, [Usage() for _ in asks])])
        if len(asks) > 1:
            names = ", ".join(self.options.callbacks)
            raise InputError(f"{names}: a gated method takes this for one row at a time, not for a batch")
        return GatedGeneration(self, asks[0], ids, mask, began)

    def batch(
        self, asks: Sequence[Ask], ids: Tensor, mask: Tensor, began: float, usages: Sequence[Usage]
    ) -> Batch:
        controls, max_new = self.options.controls(ids, mask, [ask.seed for ask in asks])
        requests = []
        for (source, method, _), usage in zip(asks, usages, strict=True):
            assert isinstance(method, Method)
            plan = method.plan(Context(self.limits.depth))
            prompts = [source.prompt(variant) for variant in plan.variants]
            requests.append(Request(plan, prompts, min(max_new, self.limits.room(prompts)), began, usage))
        return Batch(requests, ids, controls)

    def reply(self, request: Request) -> Reply:
        assert request.finish_reason
        tokens = [step.token_id for step in request.steps]
        return Reply(self.detokenize(tokens), tokens, request.finish_reason, request.steps, request.stats())


class Generation(Job):
    def __init__(self, call: Call, batches: Sequence[Batch]) -> None:
        super().__init__(batches)
        self._call = call
        self.answering = batches[0]
        """The batch whose answers the caller gets."""

    def result(self) -> list[Reply]:
        return [self._call.reply(request) for request in self.answering.requests]


class GatedGeneration(Generation):
    """The streams are decoded together, and each is dropped once it cannot matter."""

    def __init__(self, call: Call, ask: Ask, ids: Tensor, mask: Tensor, began: float) -> None:
        assert isinstance(ask.method, GatedTPCD)
        self._gate, self._began, usage = ask.method, began, Usage()
        self._task = self._gate.task or self._gate.task_of(ask.source.query())
        self._streams = {
            name: call.batch([ask._replace(method=method)], ids, mask, began, [usage])
            for name, method in self._gate.streams().items()
        }
        super().__init__(call, list(self._streams.values()))
        # Nothing is shown until the gate has chosen.
        self._shown = self.answering.controls
        for batch in self.batches:
            batch.controls = replace(batch.controls, streamer=None, on_step=None)
        self._reply: Reply | None = None
        self.review()

    def review(self) -> None:
        firsts = {name: batch.requests[0] for name, batch in self._streams.items()}
        replies = {
            name: self._call.reply(request) for name, request in firsts.items() if request.finish_reason
        }
        outcome = self._gate.judge(self._task, {name: reply.text for name, reply in replies.items()})
        for name, batch in self._streams.items():
            batch.paused = isinstance(outcome, Verdict) or name not in outcome
        if isinstance(outcome, Verdict):
            self.answering, reply = self._streams[outcome.chosen], replies[outcome.chosen]
            elapsed = time.perf_counter() - self._began
            timings = replace(reply.stats.timings, first_token=elapsed, total=elapsed)
            self._reply = replace(reply, gate=outcome, stats=replace(reply.stats, timings=timings))
            for step in reply.steps:
                if self._shown.streamer:
                    self._shown.streamer.put(torch.tensor([step.token_id]))
                if self._shown.on_step:
                    self._shown.on_step(step)

    def result(self) -> list[Reply]:
        assert self._reply
        return [self._reply]
