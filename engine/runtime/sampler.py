"""The sampler: from the rows of a forward pass to each request's next token."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from ..ops.contract import Backend
from ..rules import Decision, Hesitation, Row
from ..workers.forward_batch import ForwardBatch, Output
from .generation import Generation
from .job import Job
from .request import Request, StepScores
from .score_functions import ScoreFunctions
from .step_stage import StepStage, StepStages, trigger_for_lens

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
            for request in generation.scheduled:
                rule = request.rule(params.greedy)
                if isinstance(rule.trigger, Hesitation):
                    rule = replace(rule, trigger=trigger_for_lens(rule.trigger, batch.layers))
                if request.awaits_probes:
                    saved[rule.main] = request.scores.logits[request.main]
                self._places[request] = len(rules)
                rules.append(rule)
                if params.stateful and rule.contrasts:
                    rules.append(replace(rule, plausible_k=None, beta=0.0))
                dense |= generation.dense and _may_rescore(request, rule)
        rows = sum(span.rows for span in batch.spans)
        return self._stages.load(rules, rows, dense, saved) if rules else None

    @property
    def constrains(self) -> bool:
        """Whether a grammar has to edit the logits between the forward pass and the prepared step."""
        return any(request.grammar for request in self._places)

    def constrain(self, jobs: Sequence[Job], output: Output) -> None:
        for job in jobs if self.constrains else ():
            with _charged_to(job):
                for request in (r for generation in job.generations for r in generation.scheduled):
                    request.constrain(output.logits)

    def sample(self, jobs: Sequence[Job], stage: StepStage, output: Output) -> None:
        """Leaves each request with its decision, or waiting for its probes.

        The host waits for the device once: before torch picks if a probe or a score function may be due, and
        otherwise after.
        """
        places, self._places = self._places, {}
        if early := any(request.may_probe or request.plan.score for request in places):
            _decide(places, stage)
        complete: list[tuple[Job, Generation]] = []
        for job, generation in ((owner, g) for owner in jobs for g in owner.generations):
            waits = early and any(request.awaits_probes for request in generation.scheduled)
            if waits or generation.dense or generation.params.logprobs is not None:
                for request in generation.scheduled:
                    _gather(request, generation.params.stateful, places[request], stage, output)
                    request.scores = request.scores.detached() if waits else request.scores
            if generation.dense and not waits:
                complete.append((job, generation))
        scored = {g: [request for request in g.running() if _is_scored(request)] for _, g in complete}
        functions = ScoreFunctions([request for own in scored.values() for request in own], output.head)
        picks = {}
        for job, generation in complete:
            with _charged_to(job):
                for request in scored[generation]:
                    functions.apply(request)
                picks[generation] = generation.pick(*_stacked(generation.requests))
        if not early:
            _decide(places, stage)
        for generation, tokens in picks.items():
            for request, pair in zip(
                generation.requests, () if tokens is None else tokens.tolist(), strict=False
            ):
                request.choose(*pair)


def _is_scored(request: Request) -> bool:
    """Returns whether the request's score function can change its step."""
    return bool(
        request.plan.score and request.rule_applies and request.decision and request.decision.contested
    )


def _may_rescore(request: Request, rule: Row) -> bool:
    """Returns whether the scores of this rule can be final and differ from the main logits."""
    lone_survivor = bool(rule.beta) or rule.plausible_k == 1
    return bool(rule.contrasts) or lone_survivor or (bool(rule.plausible_k) and not request.may_probe)


def _decide(places: dict[Request, int], stage: StepStage) -> None:
    decisions = Decision.read(stage.record)
    for request, place in places.items():
        request.decide(decisions[place])


def _gather(request: Request, stateful: bool, place: int, stage: StepStage, output: Output) -> None:
    """Adds this pass's rows to what the request has for the step."""
    logits = request.scores.logits | {branch: output.logits[branch.row] for branch in request.scheduled}
    request.scores, rule = StepScores(logits, states=request.scores.states), stage.rules.rows[place]
    if request.plan.layers and request.main in request.scheduled:
        assert output.states is not None
        request.scores.states = output.states[
            [*map(output.layers.index, request.plan.layers)], request.main.row
        ]
    if stage.scores is not None and _may_rescore(request, rule):
        request.scores.contrasted = stage.scores[place]
        if stateful and rule.contrasts:
            contested = stage.record[place, _CONTESTED].bool()
            request.scores.unmasked = torch.where(contested, stage.scores[place + 1], logits[request.main])


def _stacked(requests: Sequence[Request]) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Returns the main logits, the scores and the unmasked scores by row. Finished rows get zeros."""
    mains = [request.scores.logits.get(request.main) for request in requests]
    like = next(main for main in mains if main is not None)
    logits = torch.stack([torch.zeros_like(like) if main is None else main for main in mains]).float()

    def rows(dense: list[Tensor | None]) -> Tensor | None:
        if all(row is None for row in dense):
            return None
        return torch.stack([main if row is None else row for main, row in zip(logits, dense, strict=True)])

    return logits, rows([r.scores.contrasted for r in requests]), rows([r.scores.unmasked for r in requests])


@contextmanager
def _charged_to(job: Job) -> Iterator[None]:
    """A fault in a caller's own processor or score function ends that caller's job alone."""
    try:
        yield
    except Exception as error:
        job.fail(error)
