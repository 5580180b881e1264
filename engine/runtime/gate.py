"""The job in which a gate chooses among three answers."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from ..methods.gated import GatedTPCD, Verdict
from ..methods.plan import Method
from ..workers.forward_batch import Output
from ..workers.worker import Capabilities
from .generation import Generation
from .job import Branch, Job
from .reply import Reply


class GatedGeneration(Job):
    """Decodes the gate's streams together, and drops each once it cannot matter."""

    def __init__(
        self,
        gate: GatedTPCD,
        query: Callable[[], str],
        generation: Callable[[Method], Generation],
        began: float,
    ) -> None:
        self._gate, self._began = gate, began
        self._task = gate.task or gate.task_of(query())
        self._streams = {name: generation(method) for name, method in gate.streams().items()}
        self.chosen = next(iter(self._streams.values()))
        super().__init__([], self.chosen.prompt_tokens)
        self.streamer, self.on_step = self.chosen.streamer, self.chosen.on_step
        for stream in self._streams.values():
            stream.streamer = stream.on_step = None
        self._finished: dict[str, Generation] = {}
        self._judge()

    @property
    def generations(self) -> Sequence[Generation]:
        return list(self._streams.values())

    def due(self, worker: Capabilities) -> list[Branch]:
        return [branch for stream in self._streams.values() for branch in stream.due(worker)]

    def update(self, output: Output) -> None:
        self.answering = True
        for stream in self._streams.values():
            stream.update(output)
        if any(stream.finished for stream in self._streams.values()):
            self._judge()

    def result(self) -> list[Reply]:
        return [self._reply]

    def _judge(self) -> None:
        self._finished |= {name: stream for name, stream in self._streams.items() if stream.finished}
        replies = {name: stream.result()[0] for name, stream in self._finished.items()}
        cut_off = [name for name, reply in replies.items() if reply.thought and not reply.text]
        outcome = self._gate.judge(self._task, {name: reply.text for name, reply in replies.items()}, cut_off)
        if not isinstance(outcome, Verdict):
            self._streams = {name: stream for name, stream in self._streams.items() if name in outcome}
            self.keep([branch for stream in self._streams.values() for branch in stream.branches])
            return
        self.chosen, reply = self._finished[outcome.chosen], replies[outcome.chosen]
        elapsed = time.perf_counter() - self._began
        timings = replace(reply.stats.timings, first_token=elapsed, total=elapsed)
        self._reply = replace(reply, gate=outcome, stats=replace(reply.stats, timings=timings))
        for step in reply.steps:
            if self.streamer:
                self.notify(partial(self.streamer.put, torch.tensor([step.token_id])))
            if self.on_step:
                self.notify(partial(self.on_step, step))
        self.finished = True
