"""Choosing among candidate answers: one extend for the main branch, one for its probes, and arithmetic."""

import math
import re
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from ..errors import InputError
from ..methods.parameters import check
from ..methods.plan import Context, Method, Plan
from ..methods.registry import AnyMethod
from ..ops import torch_step
from ..prompts.prompt import Prompt
from ..prompts.sources import Source
from ..rules import Decision, Hesitation, Row, Rules
from ..workers.runner import Output, Usage
from .batch import Batch, Controls
from .job import Job
from .limits import Limits
from .reply import Choice, Step
from .request import Request

Candidates = Sequence[str] | Mapping[str, Sequence[str]]
"""The answers, or each answer's own surface forms."""
Aggregate = Literal["logsumexp", "max"]
Form = tuple[int, ...]

LOW_COVERAGE = 0.1
_NUMBER = re.compile(r"\s*[+-]?\.?\d[\d,.]*\s*")


class Reading(Batch):
    """The logits after a prompt and after each of some continuations. They share the prompt's KV."""

    def __init__(
        self, prompt: Prompt, prefixes: Sequence[Form], plan: Plan, usage: Usage, limits: Limits
    ) -> None:
        prompts = [prompt.with_ids(prompt.ids + prefix) for prefix in prefixes]
        limits.room(prompts)
        plans = [plan, *[Plan()] * (len(prompts) - 1)]
        now = time.perf_counter()
        requests = [Request(own, [longer], 1, now, usage) for own, longer in zip(plans, prompts, strict=True)]
        for request in requests:
            request.wants_output = True
        super().__init__(requests, torch.empty(0), Controls())
        self._by_prefix = dict(zip(prefixes, requests, strict=True))

    def output(self, prefix: Form) -> Output:
        output = self._by_prefix[prefix].output
        assert output
        return output

    def log_probabilities(self, forms: Sequence[Form]) -> dict[Form, float]:
        rows = {prefix: self.output(prefix).logits[0].log_softmax(0).cpu() for prefix in self._by_prefix}
        return {form: sum(float(rows[form[:at]][token]) for at, token in enumerate(form)) for form in forms}


class Choosing(Job):
    def __init__(
        self,
        source: Source,
        method: AnyMethod,
        forms: Mapping[str, Sequence[Form]],
        aggregate: Aggregate,
        limits: Limits,
        began: float,
    ) -> None:
        check("aggregate", aggregate, Aggregate)
        if not isinstance(method, Method):
            raise InputError(f"{method.name} compares whole answers, so it cannot score candidates; use chat")
        self._plan = plan = method.plan(Context(limits.depth, tuple(forms)))
        self._forms, self._aggregate, self._began = forms, aggregate, began
        self._distinct = sorted({form for own in forms.values() for form in own})
        prefixes = sorted({form[:at] for form in self._distinct for at in range(len(form))})
        usage = Usage()
        self._main = Reading(source.prompt(plan.main), prefixes, Plan(trigger=plan.trigger), usage, limits)
        self._probes = [
            (a, Reading(source.prompt(contrast.variant), prefixes, Plan(), usage, limits))
            for contrast in plan.contrasts
            if (a := contrast.at(1))
        ]
        super().__init__([self._main, *(reading for _, reading in self._probes)])
        for _, reading in self._probes:
            reading.paused = plan.trigger is not None
        self._step: Step | None = None

    def review(self) -> None:
        if self._step is None:
            self._step = step = self._trigger()
            for _, reading in self._probes:
                reading.paused = not step.triggered
        self._elapsed = time.perf_counter() - self._began

    def result(self) -> Choice:
        assert self._step
        step, names = self._step, list(self._forms)
        by_form = self._main.log_probabilities(self._distinct)
        scores = main = self._by_candidate(by_form)
        for a, reading in self._probes if step.triggered else ():
            scores = scores + step.weight * a * (
                main - self._by_candidate(reading.log_probabilities(self._distinct))
            )
        plain, winner = int(main.argmax()), int(scores.argmax())
        if self._plan.hysteresis is not None and scores[winner] - scores[plain] <= self._plan.hysteresis:
            winner = plain
        coverage = sum(map(math.exp, by_form.values()))
        if coverage < LOW_COVERAGE:
            warnings.warn(
                f"the model gives the candidates under {LOW_COVERAGE:.0%} of its probability, so their "
                "scores mean little; ask for one of them in the prompt, and turn off any <think> block",
                stacklevel=2,
            )
        stats = self._main.requests[0].stats()
        prefill = self._elapsed - stats.timings.vision
        timings = replace(stats.timings, prefill=prefill, first_token=self._elapsed, total=self._elapsed)
        return Choice(
            answer=names[winner],
            scores=dict(zip(names, scores.log_softmax(0).tolist(), strict=True)),
            coverage=coverage,
            plain_answer=names[plain],
            triggered=step.triggered,
            weight=step.weight,
            hesitation=step.hesitation,
            stats=replace(stats, trigger_rate=float(step.triggered), timings=timings),
        )

    def _by_candidate(self, by_form: Mapping[Form, float]) -> Tensor:
        reduce = torch.logsumexp if self._aggregate == "logsumexp" else torch.amax
        return torch.stack(
            [reduce(torch.tensor([by_form[f] for f in own]), 0) for own in self._forms.values()]
        )

    def _trigger(self) -> Step:
        step, trigger = self._main.requests[0].steps[0], self._plan.trigger
        if trigger is None:
            return replace(step, triggered=bool(self._probes), weight=float(bool(self._probes)))
        if not isinstance(trigger, Hesitation):
            return step
        # The step takes the largest logits for keywords, so it is shown logits in which just ours are large.
        logits, lens = self._main.output(())
        largest = logits[0].argsort(descending=True, stable=True)[: trigger.keyword_k].tolist()
        keywords = sorted({*largest, *(form[0] for form in self._distinct)})
        marked = torch.zeros_like(logits)
        marked[0, keywords] = 1.0
        rules = Rules([Row(0, trigger=replace(trigger, keyword_k=len(keywords)))], logits.device)
        record = logits.new_empty(1, len(Decision._fields))
        torch_step.step(marked, marked, rules, lens, None, record)
        (decision,) = Decision.read(record)
        return replace(step, triggered=decision.triggered, weight=decision.weight, hesitation=decision.signal)


def token_forms(candidates: Candidates, encode: Callable[[str], Form]) -> dict[str, list[Form]]:
    """Each candidate's distinct token sequences: only the single tokens, if every candidate has one."""
    listed = isinstance(candidates, list | tuple | Mapping)
    if not listed or not all(isinstance(name, str) and name.strip() for name in candidates):
        raise InputError(f"candidates must be a list of non-empty texts, not {candidates!r}")
    if not 1 < len(set(candidates)) == len(candidates):
        raise InputError(f"candidates must be at least two different texts, not {list(candidates)}")
    whole = {}
    for name in candidates:
        cases = (name, name.lower(), name.capitalize(), name.upper())
        texts = (
            candidates[name] if isinstance(candidates, Mapping) else [s + c for c in cases for s in ("", " ")]
        )
        if isinstance(texts, str) or not texts or not all(isinstance(text, str) and text for text in texts):
            raise InputError(f"the forms of {name!r} must be a list of non-empty texts, not {texts!r}")
        whole[name] = sorted({encode(text) for text in texts})
    single: dict[str, list[Form]] = {
        name: [form for form in forms if len(form) == 1] for name, forms in whole.items()
    }
    return single if all(single.values()) and not any(map(_NUMBER.fullmatch, candidates)) else whole
