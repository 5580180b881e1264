"""One sequence being decoded, with its branches."""

import random
import time
from collections.abc import Sequence
from dataclasses import replace

from ..methods.plan import Chance, Plan
from ..prompts.prompt import Prompt
from ..rules import Decision, Row
from ..workers.runner import Branch, Output, Usage
from .reply import FinishReason, Stats, Step, Timings


class Request:
    def __init__(
        self, plan: Plan, prompts: Sequence[Prompt], max_new: int, began: float, usage: Usage
    ) -> None:
        self.plan, self.max_new = plan, max_new
        self.usage = usage
        self.branches = [Branch(prompt, max_new - 1, self.usage) for prompt in prompts]
        self.main, *self._others = self.branches
        self.steps: list[Step] = []
        self.finish_reason: FinishReason | None = None
        self.wants_output = False
        self.output: Output | None = None
        """If wanted, a copy of the main branch's logits and lens states at the last step."""
        self._chance = plan.trigger if isinstance(plan.trigger, Chance) else None
        self._trigger = None if isinstance(plan.trigger, Chance) else plan.trigger
        self._random = random.Random(self._chance.seed) if self._chance else None
        self._times = [began]
        self._starting = 0.0
        self._starting_by_step = [0.0]
        self._arm()

    def riders(self, packs: bool) -> list[Branch]:
        """The contrast branches that run beside the main one, before anyone knows if the step needs them."""
        plan = self.plan
        always_needed = plan.trigger is None and not plan.beta and plan.plausible_k != 1
        cheap = packs and plan.trigger is None and any(branch.cached for branch in self._others)
        return self.probes() if always_needed or cheap or plan.ride_along else []

    def probes(self) -> list[Branch]:
        """The contrast branches that have weight at this step."""
        return list(self._weights)

    def row(self, main: int, others: Sequence[int], greedy: bool, known: Decision | None = None) -> Row:
        """This step's rule. `others` are the logit rows of `probes`, or none; `known` is the first pass's."""
        if not self._ruled:
            return Row(main)
        scale = known.weight if known else 1.0
        contrasts = tuple((at, scale * a) for at, a in zip(others, self._weights.values(), strict=False))
        plan = self.plan
        hysteresis = plan.hysteresis if greedy else None
        return Row(main, contrasts, plan.plausible_k, plan.beta, hysteresis, None if known else self._trigger)

    def may_rescore(self, row: Row) -> bool:
        """Whether this row's scores can be final and differ from the main logits."""
        lone_survivor = bool(row.beta) or row.plausible_k == 1
        return bool(row.contrasts) or lone_survivor or (bool(row.plausible_k) and not self._weights)

    def keep(self, output: Output, row: int) -> None:
        lens = output.lens and replace(output.lens, states=output.lens.states[:, row, None].clone())
        self.output = Output(output.logits[row, None].float().clone(), lens)

    def started_in(self, seconds: float) -> None:
        """Books a pass that started one of its branches."""
        self._starting += seconds

    def advance(self, decision: Decision) -> Step:
        step = Step(
            decision.token,
            decision.plain_token,
            triggered=self._ruled and decision.triggered,
            weight=decision.weight if self._ruled else 0.0,
            hesitation=decision.signal if self._trigger else None,
        )
        self.steps.append(step)
        for branch in self.branches:
            branch.tokens.append(step.token_id)
        self._times.append(time.perf_counter())
        self._starting_by_step.append(self._starting)
        self._arm()
        return step

    def stats(self) -> Stats:
        usage, times = self.usage, self._times
        net = [at - starting for at, starting in zip(times, self._starting_by_step, strict=True)]
        steps = [net[at] - net[at - 1] for at in range(2, len(net))]
        timings = Timings(
            vision=usage.vision_seconds,
            prefill=self._starting - usage.vision_seconds,
            decode=sum(steps),
            first_token=times[:2][-1] - times[0],
            total=times[-1] - times[0],
            steps=steps,
        )
        rate = sum(step.triggered for step in self.steps) / max(len(self.steps), 1)
        counters = (usage.forward_passes, usage.vision_passes, usage.prefill_tokens, usage.reused_tokens)
        return Stats(*counters, rate, timings)

    def _arm(self) -> None:
        """Settles what the host knows of the next step: whether the rule can apply, and its weights."""
        self._ruled = not self.plan.is_plain
        if self._chance and self._random:
            self._ruled = self._random.random() < self._chance.rate
        pairs = zip(self._others, self.plan.contrasts, strict=True) if self._ruled else ()
        self._weights = {branch: a for branch, contrast in pairs if (a := contrast.at(len(self.steps) + 1))}
