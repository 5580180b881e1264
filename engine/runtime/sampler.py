"""The sampler: from the rows of a forward pass to each request's next token."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..ops.contract import Backend
from ..rules import Decision, Hesitation, Row
from ..workers.forward_batch import ForwardBatch, Output
from .job import Job
from .processing import pick_tokens
from .request import Request, StepScores
from .step_stage import StepStage, StepStages, within

if TYPE_CHECKING:
    from .generation import Generation

_CONTESTED = Decision._fields.index("contested")


class Sampler:
    """The fused step applies the rule and picks greedily. For processors or sampling, torch picks again."""

    def __init__(self, backend: Backend, device: torch.device, vocabulary: int) -> None:
        self._stages = StepStages(backend, device, vocabulary)
        self._places: dict[Request, int] = {}
        """Each request's row of the current stage's rules."""

    def prepare(self, jobs: Sequence[Job], batch: ForwardBatch) -> StepStage | None:
        """Returns the fused step for the requests that the batch reads, if there are any."""
        rules: list[Row] = []
        saved: dict[int, Tensor] = {}
        self._places, dense = {}, False
        for generation in (generation for job in jobs for generation in job.generations):
            params = generation.params
            for request in generation.fed:
                rule = request.rule(params.greedy)
                if isinstance(rule.trigger, Hesitation):
                    rule = replace(rule, trigger=within(rule.trigger, batch.layers))
                if request.awaits_probes:
                    saved[rule.main] = request.scores.logits[request.main]
                self._places[request] = len(rules)
                rules.append(rule)
                if params.stateful and rule.contrasts:
                    rules.append(replace(rule, plausible_k=None, beta=0.0))
                dense |= params.dense and _may_rescore(request, rule)
        rows = sum(span.rows for span in batch.spans)
        return self._stages.load(rules, rows, dense, saved) if rules else None

    def sample(self, jobs: Sequence[Job], stage: StepStage, output: Output) -> None:
        """Leaves each request with its decision, or waiting for its probes.

        The host waits for the device once: before torch picks if a probe may be due, and otherwise after.
        """
        places, self._places = self._places, {}
        generations = [(job, g) for job in jobs for g in job.generations if g.fed]
        if early := any(request.may_probe for request in places):
            _decide(places, stage)
        complete = []
        for job, generation in generations:
            waits = early and any(request.awaits_probes for request in generation.fed)
            if waits or generation.params.dense or generation.params.logprobs is not None:
                for request in generation.fed:
                    _gather(request, generation.params.stateful, places[request], stage, output)
                    request.scores = request.scores.detached() if waits else request.scores
            if not waits:
                with _charged_to(job):
                    complete.append((generation, _pick(generation) if generation.params.dense else None))
        if not early:
            _decide(places, stage)
        for generation, picks in complete:
            for request, (token, plain) in zip(
                generation.requests, [] if picks is None else picks.tolist(), strict=False
            ):
                if request.decision:
                    request.decision = request.decision._replace(token=token, plain_token=plain)
            if generation.params.logprobs is not None:
                for request in generation.running():
                    _add_logprobs(request, generation.params.logprobs)


def _may_rescore(request: Request, rule: Row) -> bool:
    """Returns whether the scores of this rule can be final and differ from the main logits."""
    lone_survivor = bool(rule.beta) or rule.plausible_k == 1
    return bool(rule.contrasts) or lone_survivor or (bool(rule.plausible_k) and not request.weights)


def _decide(places: dict[Request, int], stage: StepStage) -> None:
    decisions = Decision.read(stage.record)
    for request, place in places.items():
        request.decide(decisions[place])


def _gather(request: Request, stateful: bool, place: int, stage: StepStage, output: Output) -> None:
    """Adds this pass's rows to what the request has for the step."""
    logits = request.scores.logits | {branch: output.logits[branch.row] for branch in request.fed}
    request.scores, rule = StepScores(logits), stage.rules.rows[place]
    if stage.scores is not None and _may_rescore(request, rule):
        request.scores.contrasted = stage.scores[place]
        if stateful and rule.contrasts:
            contested = stage.record[place, _CONTESTED].bool()
            request.scores.unmasked = torch.where(contested, stage.scores[place + 1], logits[request.main])


def _pick(generation: "Generation") -> Tensor:
    """Returns each row's token and plain token, as [rows, 2] on the device. Finished rows get zeros."""
    requests, params = generation.requests, generation.params
    mains = [request.scores.logits.get(request.main) for request in requests]
    like = next(main for main in mains if main is not None)
    logits = torch.stack([torch.zeros_like(like) if main is None else main for main in mains]).float()

    def rows(dense: list[Tensor | None]) -> Tensor | None:
        if all(row is None for row in dense):
            return None
        return torch.stack([main if row is None else row for main, row in zip(logits, dense, strict=True)])

    contrasted = rows([request.scores.contrasted for request in requests])
    unmasked = rows([request.scores.unmasked for request in requests])
    margins = [None if r.scores.contrasted is None else r.plan.hysteresis for r in requests]
    tokens, plain, scores = pick_tokens(params, generation.ids, logits, contrasted, unmasked, margins)
    generation.record(logits, scores)
    return torch.stack([tokens, plain], dim=1)


def _add_logprobs(request: Request, k: int) -> None:
    assert request.decision
    rows = torch.stack(list(request.scores.logits.values())).float().log_softmax(1)
    chosen = rows[:, request.decision.token].tolist()
    values, tokens = rows[0].topk(min(k, rows.shape[1]))
    top = sorted(zip(tokens.tolist(), values.tolist(), strict=True), key=lambda pair: (-pair[1], pair[0]))
    names = (request.names[branch] for branch in request.scores.logits)
    request.logprobs = chosen[0], dict(top), dict(zip(names, chosen, strict=True))


@contextmanager
def _charged_to(job: Job) -> Iterator[None]:
    """A fault in a caller's own processor ends that caller's job alone."""
    try:
        yield
    except Exception as error:
        job.fail(error)
