"""One answer that is being decoded: its branches, the rule for its next step, and its steps so far."""

import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, repeat

import torch
from torch import Tensor

from ..methods.plan import Chance, Plan
from ..prompts.prompt import Prompt
from ..rules import Decision, Hesitation, Row
from ..workers.worker import Usage
from .job import Branch
from .reply import FinishReason, Stats, Step, Timings


@dataclass
class StepScores:
    """What the passes of the step under way have given a request. The tensors are [vocabulary]."""

    logits: dict[Branch, Tensor]
    """The main branch's, then those of each contrast branch that ran."""
    contrasted: Tensor | None = None
    """The scores after the contrast and the mask, if the sampler needs them and they may differ."""
    unmasked: Tensor | None = None
    """The same without the mask, if a caller's processor has to see them."""

    def detached(self) -> "StepScores":
        """Returns a copy that outlives the next pass."""
        dense = (None if scores is None else scores.clone() for scores in (self.contrasted, self.unmasked))
        return StepScores({branch: row.clone() for branch, row in self.logits.items()}, *dense)


class Request:
    """A step reads the main branch first. Contrast branches run beside it, or as probes in a second pass."""

    def __init__(
        self,
        plan: Plan,
        prompts: Sequence[Prompt],
        max_new: int,
        seed: int | None,
        began: float,
        usage: Usage,
    ) -> None:
        self.plan, self.max_new, self.usage = plan, max_new, usage
        self.branches = [Branch(p, list(p.ids), len(p.ids) + max_new - 1, usage) for p in prompts]
        self.main = self.branches[0]
        self.names = {branch: v.name for branch, v in zip(self.branches, plan.variants, strict=True)}
        self.trigger = None if isinstance(plan.trigger, Chance) else plan.trigger
        self.steps: list[Step] = []
        self.finish_reason: FinishReason | None = None

        self.fed: list[Branch] = []
        """The branches that the current pass reads."""
        self.awaits_probes = False
        self.scores = StepScores({})
        self.decision: Decision | None = None
        self.logprobs: tuple[float, dict[int, float], dict[str, float]] | tuple[()] = ()

        self._chances = chances(plan, seed)
        self._riding = False
        self._times = [(began, 0.0)]
        """When it began and gave each token, with the start-up time that had been booked by then."""
        self.begin_step()

    def begin_step(self) -> None:
        """Works out whether the rule can apply at the next step, and with what weights."""
        self.ruled = next(self._chances) and not self.plan.is_plain
        pairs = zip(self.branches[1:], self.plan.contrasts, strict=True) if self.ruled else ()
        self.weights = {branch: a for branch, contrast in pairs if (a := contrast.at(len(self.steps) + 1))}
        self.main.layers = self.trigger.layers if isinstance(self.trigger, Hesitation) else ()

    def due(self, packs: bool) -> list[Branch]:
        """Contrast branches join the main one if every step needs them, or once they cost little."""
        plan = self.plan
        if self.awaits_probes:
            self._riding = packs and plan.trigger is None
            return list(self.weights)
        always_needed = plan.trigger is None and not plan.beta and plan.plausible_k != 1
        return [self.main, *(self.weights if always_needed or self._riding or plan.ride_along else ())]

    @property
    def may_probe(self) -> bool:
        """Whether the current pass leaves out contrast branches that the step could turn out to need."""
        return bool(self.weights) and self.fed == [self.main]

    def rule(self, greedy: bool) -> Row:
        """Returns the rule for the current pass. With probes, the main logits take the first probe's row."""
        plan, main = self.plan, self.fed[0].row
        if not self.ruled:
            return Row(main)
        scale = self.decision.weight if self.awaits_probes and self.decision else 1.0
        contrasts = tuple((b.row, scale * self.weights[b]) for b in self.fed if b is not self.main)
        hysteresis, trigger = (
            plan.hysteresis if greedy else None,
            None if self.awaits_probes else self.trigger,
        )
        return Row(main, contrasts, plan.plausible_k, plan.beta, hysteresis, trigger)

    def decide(self, decision: Decision) -> None:
        """Takes the current pass's decision. The probes' pass changes only the token."""
        if self.awaits_probes and (first := self.decision):
            decision = first._replace(token=decision.token, invalid=first.invalid or decision.invalid)
        self.decision, self.awaits_probes = decision, self.may_probe and decision.contested

    def append(self, text: str) -> Step:
        """Adds the decided token to the answer and to every branch."""
        decision = self.decision
        assert decision
        triggered, weight = (decision.triggered, decision.weight) if self.ruled else (False, 0.0)
        signal = decision.signal if self.trigger else None
        self.steps.append(
            Step(decision.token, decision.plain_token, triggered, weight, signal, text, *self.logprobs)
        )
        for branch in self.branches:
            branch.tokens.append(decision.token)
        self._times.append((time.perf_counter(), self.usage.startup_seconds))
        self.scores = StepScores({})
        return self.steps[-1]

    def stats(self) -> Stats:
        (began, _), (first, _), *_ = self._times
        steps = [later - earlier for earlier, later in pairwise(at - spent for at, spent in self._times[1:])]
        rate = sum(step.triggered for step in self.steps) / len(self.steps)
        return stats(self.usage, rate, first - began, self._times[-1][0] - began, steps)


def stats(usage: Usage, trigger_rate: float, first_token: float, total: float, steps: list[float]) -> Stats:
    prefill = usage.startup_seconds - usage.vision_seconds
    timings = Timings(usage.vision_seconds, prefill, sum(steps), first_token, total, steps)
    counters = usage.forward_passes, usage.vision_passes, usage.prefill_tokens, usage.reused_tokens
    return Stats(*counters, trigger_rate, timings)


def chances(plan: Plan, seed: int | None) -> Iterator[bool]:
    """Gives for each step whether a random trigger lets the rule apply. Other plans always get True."""
    if not isinstance(chance := plan.trigger, Chance):
        return repeat(True)
    draws = random.Random(chance.seed ^ (int(torch.randint(2**62, ())) if seed is None else seed))
    return (draws.random() < chance.rate for _ in repeat(None))
