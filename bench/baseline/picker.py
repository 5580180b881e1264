"""From the branches' logits to a token: contrast, mask, processors, warpers, pick."""

import math
from collections.abc import Callable, Collection, Sequence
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
    ends: Collection[int] = ()

    def pick(
        self, logits: dict[str, Tensor], verdict: Verdict, history: Tensor, distances: list[float] | None
    ) -> Step:
        """`logits` has the main branch first; `history` is what the processors see, [1, tokens]."""
        main = next(iter(logits.values()))
        scores = plain = _through(self.processors, history, main)
        if verdict.triggered:
            contrasted, plausible = self._contrasted(logits, verdict, distances)
            scores = _through(self.processors, history, contrasted)
            if self._all_banned(scores, plausible):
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

    def log_probs(self, logits: dict[str, Tensor], verdict: Verdict, history: Tensor) -> Tensor:
        """A beam's scores for its next token. As in transformers, the processors follow the log_softmax."""
        if verdict.triggered:
            contrasted, plausible = self._contrasted(logits, verdict, None)
            scores = _through(self.processors, history, contrasted.log_softmax(-1))
            if not self._all_banned(scores, plausible):
                return scores
        return _through(self.processors, history, next(iter(logits.values())).log_softmax(-1))

    def _contrasted(
        self, logits: dict[str, Tensor], verdict: Verdict, distances: list[float] | None
    ) -> tuple[Tensor, Tensor | None]:
        """The method's masked scores, and its mask."""
        main = next(iter(logits.values()))
        plausible = self._plausible(main, distances)
        if plausible is not None and plausible.sum() == 1:
            scores = main  # a token without a rival keeps its own logit
        elif verdict.end_bias:
            ending = torch.isin(torch.arange(len(main)), torch.tensor([*self.ends], dtype=torch.long))
            scores = main + verdict.end_bias * ending.to(main.device)
        elif verdict.early_logits is None:
            scores = formulas.contrast(main, [(a, logits[b]) for b, a in verdict.coefficients.items()])
        elif self.method.name == "dola":
            scores = formulas.dola(main, verdict.early_logits(), distances)
        else:
            assert plausible is not None
            scores = formulas.deco(main, verdict.early_logits(), plausible, self.method.alpha, distances)
        return scores if plausible is None else scores.masked_fill(~plausible, -math.inf), plausible

    def _all_banned(self, scores: Tensor, plausible: Tensor | None) -> bool:
        if not self.processors:
            return False
        survivors = scores if plausible is None else scores[plausible]
        return not (survivors > torch.finfo(torch.float32).min).any()

    def _plausible(self, main: Tensor, distances: list[float] | None) -> Tensor | None:
        """The tokens that pass all of the method's masks, or None if it has none."""
        if self.method.name == "deco":
            return formulas.nucleus(main, self.method.top_k, self.method.top_p, distances)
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
