"""From the branches' logits to a token: contrast, mask, processors, warpers, pick."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor

from . import formulas
from .formulas import Method
from .trace import Step
from .trigger import Verdict

LogitsProcessors = Sequence[Callable[[Tensor, Tensor], Tensor]]


@dataclass(frozen=True)
class Picker:
    method: Method
    processors: LogitsProcessors = ()
    warpers: LogitsProcessors = ()
    generator: torch.Generator | None = None

    def pick(
        self, logits: dict[str, Tensor], verdict: Verdict, history: Tensor, distances: list[float] | None
    ) -> Step:
        """`logits` has the main branch first; `history` is what the processors see, [1, tokens]."""
        main = next(iter(logits.values()))
        scores = plain = _through(self.processors, history, main)
        if verdict.triggered:
            contrasted = formulas.contrast(main, [(a, logits[b]) for b, a in verdict.coefficients.items()])
            plausible = self._plausible(main, distances)
            if plausible is not None:
                # A token without a rival keeps its own logit.
                contrasted = torch.where(plausible.sum() == 1, main, contrasted)
                contrasted = contrasted.masked_fill(~plausible, -math.inf)
            scores = _through(self.processors, history, contrasted)
            if self.processors:
                survivors = scores if plausible is None else scores[plausible]
                if not (survivors > torch.finfo(torch.float32).min).any():
                    scores = plain

        token = plain_token = int(plain.argmax())
        if self.generator is not None:
            scores = _through(self.warpers, history, scores)
            probabilities = scores.softmax(-1)[None].to(self.generator.device)
            token = int(torch.multinomial(probabilities, 1, generator=self.generator))
        elif verdict.triggered:
            token = greedy(scores, plain_token, self.method, distances)

        step = Step(token, plain_token, verdict.hesitation, verdict.weight, verdict.triggered)
        if distances is None:
            return step
        slack = min([formulas.rank_gap(plain, 1), *distances])
        return replace(step, scores=scores, logits=logits, slack=slack)

    def _plausible(self, main: Tensor, distances: list[float] | None) -> Tensor | None:
        """The tokens that pass both of the method's masks, or None if it has neither."""
        masks = []
        if (count := getattr(self.method, "plausible_k", None)) is not None:
            masks.append(formulas.largest(main, count, distances))
        if beta := getattr(self.method, "beta", None):
            masks.append(formulas.near_the_top(main, beta, distances))
        return reduce(torch.logical_and, masks) if masks else None


def greedy(scores: Tensor, plain: int, method: Method, distances: list[float] | None) -> int:
    """The best of the contrasted scores, unless HTDC's hysteresis holds on to the plain choice."""
    winner = int(scores.argmax())
    if distances is not None:
        distances.append(formulas.rank_gap(scores, 1))
    if method.name != "htdc" or winner == plain:
        return winner
    lead = float(scores[winner] - scores[plain])
    if distances is not None:
        distances.append(abs(lead - method.hysteresis))
    return winner if lead > method.hysteresis else plain


def _through(processors: LogitsProcessors, history: Tensor, scores: Tensor) -> Tensor:
    if not processors:
        return scores
    scores = scores[None].clone()  # a processor may write in place
    for processor in processors:
        scores = processor(history, scores)
    return scores[0]
