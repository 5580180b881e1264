"""One answer that is being decoded: its branches, the rule for its next step, and its steps so far."""

import copy
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise, repeat, tee

import torch
from torch import Tensor

from ..methods.plan import Chance, Plan
from ..prompts.prompt import Prompt
from ..rules import Decision, Hesitation, Row
from ..workers.worker import Usage
from .detokenizer import Detokenizer, Spelling
from .grammar import Grammar
from .job import Branch
from .reply import FinishReason, Reply, Stats, Step, Timings


@dataclass
class StepScores:
    """What the passes of the step under way have given a request. The tensors are [vocabulary]."""

    logits: dict[Branch, Tensor]
    """The main branch's, then those of each contrast branch that ran."""
    contrasted: Tensor | None = None
    """The scores after the contrast and the mask, if the sampler needs them and they may differ."""
    unmasked: Tensor | None = None
    """The same without the mask, if a caller's processor has to see them."""
    states: Tensor | None = None
    """[layers, hidden]: the outputs of the layers that the plan's score function reads."""

    def detached(self) -> "StepScores":
        """Returns a copy that outlives the next pass."""
        rest = (None if x is None else x.clone() for x in (self.contrasted, self.unmasked, self.states))
        return StepScores({branch: row.clone() for branch, row in self.logits.items()}, *rest)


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
        self.trigger = None if isinstance(plan.trigger, Chance) else plan.trigger
        self._layers = (*(self.trigger.layers if isinstance(self.trigger, Hesitation) else ()), *plan.layers)
        self.steps: list[Step] = []
        self._adopt(
            [
                Branch(p, list(p.ids), len(p.ids) + max_new - 1, usage, edit=plan.edit if p.images else None)
                for p in prompts
            ]
        )
        self.finish_reason: FinishReason | None = None
        self.grammar: Grammar | None = None
        self._unconstrained: Tensor | None = None

        self.scheduled: list[Branch] = []
        """The branches that the current pass reads."""
        self.awaits_probes = False
        self.scores = StepScores({})
        self.decision: Decision | None = None

        self._chances = chances(plan, seed)
        self._riding = False
        self._times = [(began, 0.0)]
        """When it began and gave each token, with the start-up time that had been booked by then."""
        self.begin_step()

    def begin_step(self) -> None:
        """Works out whether the rule can apply at the next step, and with what weights."""
        self.rule_applies = next(self._chances) and not self.plan.is_plain
        step, others = len(self.steps) + 1, self.branches[1:] if self.rule_applies else []
        weights = repeat(1.0) if self.plan.score else (contrast.at(step) for contrast in self.plan.contrasts)
        self.weights = {branch: a for branch, a in zip(others, weights, strict=False) if a}

    def fork(self) -> "Request":
        """Returns a copy in the middle of the same step, whose branches have no KV yet."""
        twin = copy.copy(self)
        twin._adopt(
            [Branch(b.prompt, list(b.tokens), b.max_length, b.usage, edit=b.edit) for b in self.branches]
        )
        twins = dict(zip(self.branches, twin.branches, strict=True))
        twin.scores = StepScores({twins[branch]: row for branch, row in self.scores.logits.items()})
        twin.grammar = self.grammar and self.grammar.fork()
        twin.steps, twin._times = list(self.steps), list(self._times)
        self._chances, twin._chances = tee(self._chances)
        return twin

    def due(self, shares_steps: bool) -> list[Branch]:
        """Contrast branches join the main one if every step needs them, or once they cost little."""
        plan = self.plan
        if self.awaits_probes:
            self._riding = shares_steps and plan.trigger is None
            return list(self.weights)
        always_needed = plan.trigger is None and not plan.beta and plan.plausible_k != 1
        return [self.main, *(self.weights if always_needed or self._riding or plan.ride_along else ())]

    @property
    def may_probe(self) -> bool:
        """Whether the current pass leaves out contrast branches that the step could turn out to need."""
        return bool(self.weights) and self.scheduled == [self.main]

    def rule(self, greedy: bool) -> Row:
        """Returns the rule for the current pass. With probes, the main logits take the first probe's row."""
        plan, main = self.plan, self.scheduled[0].row
        if not self.rule_applies:
            return Row(main)
        scale = self.decision.weight if self.awaits_probes and self.decision else 1.0
        contrasts = tuple(
            (b.row, scale * self.weights[b]) for b in self.scheduled if b is not self.main and not plan.score
        )
        hysteresis, trigger = (
            plan.hysteresis if greedy else None,
            None if self.awaits_probes else self.trigger,
        )
        return Row(main, contrasts, plan.plausible_k, plan.beta, hysteresis, trigger)

    def constrain(self, logits: Tensor) -> None:
        """Bans in the pass's main logits what the grammar does, so the mask and the trigger see the rest."""
        if self.grammar and self.main in self.scheduled:
            row = logits[self.main.row]
            self._unconstrained = row.clone()
            self.grammar.ban(row)

    def model_logits(self) -> dict[str, Tensor]:
        """Returns the step's logits by branch, as the model gave them."""
        logits = self.scores.logits | (
            {} if self._unconstrained is None else {self.main: self._unconstrained}
        )
        return {self.names[branch]: row for branch, row in logits.items()}

    def decide(self, decision: Decision) -> None:
        """Takes the current pass's decision. The probes' pass changes only the token."""
        if self.awaits_probes and (first := self.decision):
            decision = first._replace(token=decision.token, invalid=first.invalid or decision.invalid)
        self.decision, self.awaits_probes = decision, self.may_probe and decision.contested

    def choose(self, token: int, plain_token: int) -> None:
        """Replaces the fused step's tokens by those that were picked in torch."""
        assert self.decision
        self.decision = self.decision._replace(token=token, plain_token=plain_token)

    def append(self, spelling: Spelling, logprobs: int | None) -> Step:
        """Adds the decided token to the answer and to every branch."""
        decision = self.decision
        assert decision
        triggered, weight = (decision.triggered, decision.weight) if self.rule_applies else (False, 0.0)
        signal = decision.signal if self.trigger else None
        own, top, others = (
            (None, None, None) if logprobs is None else self._logprobs(decision.token, logprobs)
        )
        tokens, (text, thought) = (decision.token, decision.plain_token), spelling
        self.steps.append(Step(*tokens, triggered, weight, signal, text, own, top, others, thought))
        if self.grammar:
            self.grammar.advance(decision.token)
        for branch in self.branches:
            branch.tokens.append(decision.token)
        self._times.append((time.perf_counter(), self.usage.startup_seconds))
        self.scores = StepScores({})
        return self.steps[-1]

    def reply(self, texts: Detokenizer) -> Reply:
        assert self.finish_reason
        (began, _), (first, _), *_ = self._times
        steps = [later - earlier for earlier, later in pairwise(at - spent for at, spent in self._times[1:])]
        tokens, rate = (
            [s.token_id for s in self.steps],
            sum(s.triggered for s in self.steps) / len(self.steps),
        )
        measured = stats(self.usage, rate, first - began, self._times[-1][0] - began, steps)
        text, thought = texts.whole()
        return Reply(text, tokens, self.finish_reason, self.steps, measured, thought=thought)

    def _adopt(self, branches: list[Branch]) -> None:
        self.branches, self.main = branches, branches[0]
        self.main.layers = self._layers
        self.names = {
            branch: variant.name for branch, variant in zip(branches, self.plan.variants, strict=True)
        }

    def _logprobs(self, token: int, k: int) -> tuple[float, dict[int, float], dict[str, float]]:
        logits = self.model_logits()
        rows = torch.stack(list(logits.values())).float().log_softmax(1)
        chosen = rows[:, token].tolist()
        values, tokens = rows[0].topk(min(k, rows.shape[1]))
        top = sorted(zip(tokens.tolist(), values.tolist(), strict=True), key=lambda pair: (-pair[1], pair[0]))
        return chosen[0], dict(top), dict(zip(logits, chosen, strict=True))


def stats(usage: Usage, trigger_rate: float, first_token: float, total: float, steps: list[float]) -> Stats:
    prefill = usage.startup_seconds - usage.vision_seconds
    timings = Timings(usage.vision_seconds, prefill, sum(steps), first_token, total, steps)
    counters = usage.forward_passes, usage.vision_passes, usage.prefill_tokens, usage.reused_tokens
    return Stats(*counters, trigger_rate, timings)


def chances(plan: Plan, seed: int | None) -> Iterator[bool]:
    """Gives for each step whether the plan's start, and any random trigger, let the rule apply."""
    early = repeat(False, plan.start - 1)
    if not isinstance(chance := plan.trigger, Chance):
        return chain(early, repeat(True))
    draws = random.Random(chance.seed ^ (int(torch.randint(2**62, ())) if seed is None else seed))
    return chain(early, (draws.random() < chance.rate for _ in repeat(None)))
