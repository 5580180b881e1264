"""Requests that advance in step, since a caller's processors, criteria or streamer see them as one tensor."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..errors import NotFiniteError
from ..rules import Decision
from .picker import Picker, Policy
from .reply import Step
from .request import Request
from .scoring import StepStage


@dataclass(frozen=True)
class Controls:
    """How a batch picks, stops and reports."""

    policy: Policy = field(default_factory=Policy)
    eos: frozenset[int] = frozenset()
    pad: int = 0
    criteria: Callable[[Tensor, Any], Tensor] | None = None
    streamer: Any = None
    on_step: Callable[[Step], object] | None = None
    keeps_scores: bool = False
    keeps_logits: bool = False


class Batch:
    """Most batches hold one request."""

    def __init__(self, requests: Sequence[Request], ids: Tensor, controls: Controls) -> None:
        self.requests, self.controls = requests, controls
        self.paused = False
        self.scores: list[Tensor] = []
        self.logits: list[Tensor] = []
        policy = controls.policy
        self.greedy = not policy.generators
        self.dense = bool(
            policy.processors
            or policy.warpers
            or not self.greedy
            or controls.keeps_scores
            or controls.keeps_logits
        )
        """The kernel's pick will not do."""
        self._ids = ids
        self._picker: Picker | None = None

    def running(self) -> list[Request]:
        return [] if self.paused else [request for request in self.requests if not request.finish_reason]

    def begin(self, logits: Mapping[Request, Tensor]) -> None:
        """Starts a dense step from the main logits. Finished rows get zeros."""
        like = next(logits[request] for request in self.running())
        rows = [logits[request] if request in logits else torch.zeros_like(like) for request in self.requests]
        self._picker = Picker(self.controls.policy, self._ids, torch.stack(rows).float())

    def pick(self, stage: StepStage, places: Mapping[Request, int]) -> None:
        """Overwrites the tokens in the stage's record, so that the host still reads only that."""
        assert self._picker
        present = [
            (row, request, places[request]) for row, request in enumerate(self.requests) if request in places
        ]
        hysteresis: list[float | None] = [None] * len(self.requests)
        for row, request, at in present:
            if stage.scores is not None and request.may_rescore(stage.rules.rows[at]):
                self._picker.rescore(row, stage.scores[at])
                hysteresis[row] = stage.rules.rows[at].hysteresis
        tokens = self._picker.pick(hysteresis)
        for row, _, at in present:
            stage.record[at, 0], stage.record[at, 1] = tokens[row], self._picker.plain_tokens[row]

    def emit(self, decisions: Mapping[Request, Decision]) -> None:
        controls, running = self.controls, self.running()
        if any(decisions[request].invalid for request in running):
            raise NotFiniteError("logits")
        if self._picker and controls.keeps_scores:
            self.scores.append(self._picker.scores)
        if self._picker and controls.keeps_logits:
            self.logits.append(self._picker.logits)
        self._picker = None
        tokens = {request: decisions[request].token for request in running}
        steps = [request.advance(decisions[request]) for request in running]
        stopped = [False] * len(self.requests)
        if self.dense or controls.criteria or controls.streamer:
            column = torch.tensor([tokens.get(request, controls.pad) for request in self.requests])
            self._ids = torch.cat([self._ids, column.to(self._ids.device)[:, None]], dim=1)
            if controls.streamer:
                controls.streamer.put(column)
            if controls.criteria:
                stopped = controls.criteria(self._ids, tuple(self.scores) or None).tolist()
        for request, stop in zip(self.requests, stopped, strict=True):
            if request in tokens and (stop or tokens[request] in controls.eos):
                request.finish_reason = "stop"
            elif request in tokens and len(request.steps) == request.max_new:
                request.finish_reason = "length"
        if controls.on_step:
            for step in steps:
                controls.on_step(step)
