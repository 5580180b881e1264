"""The job that chooses among candidate answers, from the log-probabilities of their tokens."""

import math
import time
import warnings
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, Literal

import torch
from torch import Tensor

from ..errors import InputError, NotFiniteError
from ..methods.parameters import check
from ..methods.plan import Chance, Context, Method
from ..methods.registry import AnyMethod
from ..ops import torch_step
from ..prompts.sources import Source
from ..rules import Decision, Hesitation, Lens, Row, Rules
from ..workers.forward_batch import Output
from ..workers.worker import Capabilities, Usage
from .candidates import Form
from .job import Branch, Job
from .limits import ModelLimits
from .reply import Choice
from .request import chances, stats
from .step_stage import trigger_for_lens

Aggregate = Literal["logsumexp", "max"]

LOW_COVERAGE = 0.1


class CandidateScoring(Job):
    """Reads the logits after each prefix of each form, under each prompt, a pass's worth of rows at a time.

    Only the log-probabilities of the tokens that follow a prefix are kept. Prompt 0 is the main one.
    """

    def __init__(
        self,
        source: Source,
        method: AnyMethod,
        forms: Mapping[str, Sequence[Form]],
        aggregate: Aggregate,
        seed: int | None,
        fields: Mapping[str, Any],
        limits: ModelLimits,
        began: float,
    ) -> None:
        super().__init__([], len(source.given.ids))
        check("aggregate", aggregate, Aggregate)
        if not isinstance(method, Method):
            raise InputError(f"{method.name} compares whole answers, so it cannot score candidates; use chat")
        context = Context(limits.depth, tuple(forms), fields, limits.checkpoint)
        self._plan = plan = source.fit(method.plan(context))
        plan.check_layers(limits.depth)
        if plan.score:
            raise InputError(
                f"{method.name} scores the whole vocabulary, so it cannot score candidates; use chat"
            )
        self._forms, self._aggregate, self._began, self._usage = forms, aggregate, began, Usage()
        self._distinct = sorted({form for own in forms.values() for form in own})
        self._next_tokens: defaultdict[Form, set[int]] = defaultdict(set)
        for form in self._distinct:
            for at, token in enumerate(form):
                self._next_tokens[form[:at]].add(token)
        contrasts = [(contrast.variant, a) for contrast in plan.contrasts if (a := contrast.at(1))]
        self._weights = [a for _, a in contrasts]
        self._prompts = [source.prompt(variant) for variant in (plan.main, *(v for v, _ in contrasts))]
        for prompt in self._prompts:
            limits.check(prompt, max(self._next_tokens, key=len))
        self._log_p: list[dict[Form, float]] = [{} for _ in self._prompts]
        """For each prompt, the log-probability of a prefix's last token after the others."""
        self._unread: deque[tuple[int, Form]] = deque()
        self._reading: dict[Branch, int] = {}
        self._roots = [Branch(p, list(p.ids), len(p.ids), self._usage, scope=object()) for p in self._prompts]
        """Each reads its prompt's last token, and keeps the prompt's KV for the branches after it."""
        self._trigger = None if isinstance(plan.trigger, Chance) else plan.trigger
        self._roots[0].layers = self._trigger.layers if isinstance(self._trigger, Hesitation) else ()
        self._signal: float | None = None
        self._triggered = bool(plan.trigger or contrasts) and next(chances(plan, seed))
        self._weight = float(self._triggered)
        self._queue(range(len(self._prompts) if self._triggered and not self._trigger else 1))

    def due(self, worker: Capabilities) -> list[Branch]:
        self._worker = worker
        if not self._reading:
            rows, after_root = 0, False
            # A root comes with the next branch, since it must know at once that a branch forks from it.
            while self._unread and (
                after_root or (rows < worker.max_rows and len(self._reading) < worker.max_branches)
            ):
                which, branch = self._next_branch(max(worker.max_rows - rows, 1))
                self._reading[branch], rows, after_root = which, rows + branch.rows, branch in self._roots
            self.keep(list(dict.fromkeys([*self._roots, *self._reading])))
        return list(self._reading)

    def update(self, output: Output) -> None:
        for branch, which in self._reading.items():
            rows = output.logits[branch.row : branch.row + branch.rows].float().log_softmax(1).cpu()
            if rows[:, 0].isnan().any():
                raise NotFiniteError("logits")
            longest = tuple(branch.tokens[len(branch.prompt.ids) :])
            for length, row in enumerate(rows, len(longest) + 1 - branch.rows):
                tokens = list(self._next_tokens[longest[:length]])
                for token, value in zip(tokens, row[tokens].tolist(), strict=True):
                    self._log_p[which][*longest[:length], token] = value
        if self._trigger and self._signal is None:
            self._judge(output, self._roots[0].row)
        self._reading, self._elapsed = {}, time.perf_counter() - self._began
        self.finished = not self._unread
        self.due(self._worker)  # the next branches take the place of these at once, in the scheduler's count

    def result(self) -> Choice:
        names, ran = list(self._forms), [log_p for log_p in self._log_p if log_p]
        by_form = [
            {form: sum(p[form[: at + 1]] for at in range(len(form))) for form in self._distinct} for p in ran
        ]
        reduce = torch.logsumexp if self._aggregate == "logsumexp" else torch.amax
        by_candidate = torch.tensor(
            [
                [reduce(torch.tensor([own[f] for f in forms]), 0) for forms in self._forms.values()]
                for own in by_form
            ]
        )
        # The candidates take the place of the vocabulary in the one rule.
        contrasts = tuple((at, self._weight * self._weights[at - 1]) for at in range(1, len(ran)))
        decision, scores = _apply(Row(0, contrasts, hysteresis=self._plan.hysteresis), by_candidate)
        coverage = sum(map(math.exp, by_form[0].values()))
        if coverage < LOW_COVERAGE:
            warnings.warn(
                f"the model gives the candidates under {LOW_COVERAGE:.0%} of its probability, so their "
                "scores mean little; ask for one of them in the prompt, or if the model thinks first, "
                "end the messages with an assistant turn of '<think></think>'",
                stacklevel=2,
            )
        return Choice(
            answer=names[decision.token],
            scores=dict(zip(names, scores.log_softmax(0).tolist(), strict=True)),
            coverage=coverage,
            plain_answer=names[decision.plain_token],
            triggered=self._triggered,
            weight=self._weight,
            hesitation=self._signal,
            stats=stats(self._usage, float(self._triggered), self._elapsed, self._elapsed, []),
        )

    def _queue(self, prompts: range) -> None:
        self._unread += product(prompts, sorted(self._next_tokens))

    def _next_branch(self, max_rows: int) -> tuple[int, Branch]:
        """Returns a branch that reads the next prefixes, for as long as each extends the one before."""
        (which, prefix), rows = self._unread.popleft(), 1
        root = self._roots[which]
        branch = Branch(root.prompt, [], 0, self._usage, scope=root.scope) if prefix else root
        while rows < max_rows and self._unread and (longer := self._unread[0][1]) and longer[:-1] == prefix:
            (_, prefix), rows = self._unread.popleft(), rows + 1
        branch.tokens, branch.rows = [*root.prompt.ids, *prefix], rows
        branch.max_length, branch.edit = len(branch.tokens), self._plan.edit if root.prompt.images else None
        return which, branch

    def _judge(self, output: Output, row: int) -> None:
        """Measures the trigger at the main prompt's last token, and queues the probes if it fires."""
        trigger, logits = self._trigger, output.logits
        if isinstance(trigger, Hesitation):
            # The step takes the largest logits for keywords, so it gets logits in which only ours are large.
            largest = logits[row].argsort(descending=True, stable=True)[: trigger.keyword_k].tolist()
            keywords = sorted({*largest, *self._next_tokens[()]})
            logits = torch.zeros_like(logits[0]).index_fill_(
                0, logits.new_tensor(keywords, dtype=torch.long), 1.0
            )
            logits = logits.expand(row + 1, -1)
            trigger = replace(trigger_for_lens(trigger, output.layers), keyword_k=len(keywords))
        decision, _ = _apply(Row(row, trigger=trigger), logits, output.lens)
        self._triggered, self._weight, self._signal = decision.triggered, decision.weight, decision.signal
        self._queue(range(1, len(self._prompts) if decision.triggered else 1))


def _apply(rule: Row, logits: Tensor, lens: Lens | None = None) -> tuple[Decision, Tensor]:
    """Returns the decision and the scores of the step's torch definition."""
    record, scores = (
        logits.new_empty(1, n, dtype=torch.float32) for n in (len(Decision._fields), logits.shape[1])
    )
    torch_step.step(logits, logits, Rules([rule], logits.device), lens, scores, record)
    return Decision.read(record)[0], scores[0]
