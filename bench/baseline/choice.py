"""Choosing among candidate answers."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from . import formulas
from .branch import Branch
from .formulas import Method
from .loop import SeparateBranches
from .picker import greedy
from .prompts import Messages, deferred_inputs, rule_of
from .trigger import Trigger

Form = tuple[int, ...]

_NUMBER = re.compile(r"[+-]?(\d[\d,]*\.?\d*|\.\d+)")


@dataclass(frozen=True)
class Choice:
    answer: str
    scores: dict[str, float]
    """Log-probabilities, normalised over the candidates."""
    coverage: float
    """The main branch's probability on all the forms that were scored."""
    plain_answer: str
    hesitation: float | None
    weight: float
    triggered: bool
    slack: float
    """Distance to the nearest tie or threshold."""


@torch.inference_mode()
def choose(
    model: Any,
    processor: Any,
    messages: Messages,
    candidates: Sequence[str],
    method: Method,
    aggregate: Literal["logsumexp", "max"] = "logsumexp",
    forms: Mapping[str, Sequence[str]] | None = None,
    *,
    processor_kwargs: Mapping[str, Any] | None = None,
    seed: int | None = None,
) -> Choice:
    """`forms` replaces the surface forms of the candidates that it names. `seed` is as in `decode`."""
    rule = rule_of(method)
    if rule.name in ("dola", "deco"):
        raise ValueError(f"{rule.name} has no rule for candidates; use generate")
    spellings = _token_forms(getattr(processor, "tokenizer", processor), candidates, forms or {})
    distinct = sorted({form for own in spellings for form in own})
    reduce = {"logsumexp": torch.logsumexp, "max": torch.amax}[aggregate]

    def by_candidate(log_probs: dict[Form, float]) -> Tensor:
        return torch.stack([reduce(torch.tensor([log_probs[form] for form in own]), 0) for own in spellings])

    inputs = deferred_inputs(processor, messages, method, processor_kwargs, candidates)
    branches = SeparateBranches(model, inputs, method)
    trigger = Trigger(model, rule, branches.prompts.contrast_names, seed, [form[0] for form in distinct])
    distances: list[float] = []
    logits, hidden = branches.main([], trigger.needs_hidden)
    verdict = trigger.judge(0, logits, hidden, distances)

    main_log_probs = _log_probs(branches.running[branches.prompts.main_name], logits, distinct)
    main, others = by_candidate(main_log_probs), []
    for name, coefficient in verdict.coefficients.items():
        logits = branches.contrast(name, [])
        others.append((coefficient, by_candidate(_log_probs(branches.running[name], logits, distinct))))
    scores, plain = formulas.contrast(main, others), int(main.argmax())
    return Choice(
        answer=candidates[greedy(scores, plain, rule, distances)],
        scores=dict(zip(candidates, scores.log_softmax(0).tolist(), strict=True)),
        coverage=sum(map(math.exp, main_log_probs.values())),
        plain_answer=candidates[plain],
        hesitation=verdict.hesitation,
        weight=verdict.weight,
        triggered=verdict.triggered,
        slack=min(formulas.rank_gap(main, 1), *distances),
    )


def _token_forms(
    tokenizer: Any, candidates: Sequence[str], forms: Mapping[str, Sequence[str]]
) -> list[list[Form]]:
    """For each candidate, the distinct token sequences that are scored."""
    whole: list[list[Form]] = []
    for candidate in candidates:
        cases = (candidate, candidate.lower(), candidate.capitalize(), candidate.upper())
        texts = forms.get(candidate, [space + case for case in cases for space in ("", " ")])
        whole.append(sorted({tuple(tokenizer.encode(text, add_special_tokens=False)) for text in texts}))
    single: list[list[Form]] = [[form for form in own if len(form) == 1] for own in whole]
    # A number's token also begins longer numbers, and tokenizers split the space off it.
    has_number = any(_NUMBER.fullmatch(candidate.strip()) for candidate in candidates)
    return single if all(single) and not has_number else whole


def _log_probs(branch: Branch, logits: Tensor, forms: Sequence[Form]) -> dict[Form, float]:
    """Each form's log-probability by teacher forcing. `logits` are those after the branch's prompt."""
    first, totals = logits.log_softmax(-1), {}
    for form in forms:
        totals[form] = float(first[form[0]])
        if len(form) > 1:
            later = branch.fork().extend(form[:-1], keep=len(form) - 1).logits[0].float().log_softmax(-1)
            totals[form] += float(later[range(len(form) - 1), form[1:]].sum())
    return totals
