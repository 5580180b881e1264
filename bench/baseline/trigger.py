"""When a method applies its contrast, and with what weight on each branch."""

import math
import random
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import formulas
from .formulas import Method
from .lens import Lens


@dataclass(frozen=True)
class Verdict:
    triggered: bool
    weight: float
    coefficients: dict[str, float]
    """The contrast branches to run on this step, each with its factor in the contrast."""
    hesitation: float | None = None
    early_logits: Callable[[], Tensor] | None = None
    """For a layer method: computes its blocks' logits, which a step without a rival can do without."""
    end_bias: float = 0.0
    """What is added to the logits of the tokens that end an answer."""


class Trigger:
    """Judges the steps of one request, in order.

    `seed` is the request's. `candidate_tokens` make it a choice, to which no mask applies. A `schedule`
    overrules whether each step fires.
    """

    def __init__(
        self,
        model: Any,
        method: Method,
        contrast_names: Sequence[str],
        seed: int | None,
        candidate_tokens: Sequence[int] = (),
        schedule: Sequence[bool] = (),
    ) -> None:
        self.method, self.candidate_tokens = method, list(candidate_tokens)
        self.contrast_names = contrast_names
        masks = getattr(method, "plausible_k", None) or getattr(method, "beta", None)
        self.has_effect = bool(contrast_names or (masks and not candidate_tokens))
        """Whether a step counts as triggered under a method that has no trigger."""
        if method.name == "htdc" and method.trigger == "random":
            seed = int(torch.randint(2**62, ())) if seed is None else seed
            self.draws = random.Random(method.random_seed ^ seed)
        self.schedule, self.lens = schedule, lens_for(model, method)
        self.needs_hidden = self.lens is not None

    def watching(self) -> AbstractContextManager[None]:
        """Surrounds the main branch's forward pass."""
        return self.lens.watching() if self.lens else nullcontext()

    def judge(
        self,
        generated: int,
        logits: Tensor,
        hidden: Sequence[Tensor],
        distances: list[float] | None,
        row: int = 0,
    ) -> Verdict:
        """Judges the step after `generated` tokens. `logits` belong to `row` of the states in `hidden`."""
        method, self.step = self.method, generated + 1
        if method.name == "htdc":
            return self._judge_htdc(logits, hidden, row, distances)
        if self.lens:
            return Verdict(True, 1.0, {}, early_logits=partial(self.lens.logits, hidden, row))
        if method.name == "brief" and not self.candidate_tokens:
            late = generated >= method.after
            return Verdict(late, float(late), {}, end_bias=method.bias)
        if method.name == "m3id":
            confidence = float(logits.softmax(-1).max())
            if distances is not None:
                distances.append(abs(confidence - method.confidence))
            unsure = self._scheduled(confidence < method.confidence)
            factor = math.expm1(method.rate * min(self.step, method.max_step))
            return Verdict(unsure, float(unsure), {name: factor for name in self.contrast_names if unsure})
        coefficients = {self.contrast_names[0]: method.alpha} if self.contrast_names else {}
        return Verdict(self.has_effect, float(self.has_effect), coefficients)

    def _judge_htdc(
        self, logits: Tensor, hidden: Sequence[Tensor], row: int, distances: list[float] | None
    ) -> Verdict:
        method, hesitation = self.method, None
        if self.lens:
            keywords = formulas.largest(logits, method.keyword_k, distances)
            if self.candidate_tokens:
                keywords[self.candidate_tokens] = True
            lens_logits = self.lens.keyword_logits(hidden, row, keywords.nonzero()[:, 0])
            hesitation = formulas.hesitation(lens_logits, method, distances)
            excess = (hesitation - method.trigger_center) / method.trigger_temperature
            weight = float(torch.tensor(excess, dtype=torch.float64).sigmoid())
            fires = self._scheduled(weight > method.min_weight)
            if distances is not None:
                needed = float(torch.tensor(method.min_weight, dtype=torch.float64).logit())
                distances.append(abs(excess - needed) * method.trigger_temperature)
        else:
            fires = self._scheduled(self._control_fires(logits, distances))
            weight = float(fires)
        lambdas = {"noised": method.lambda_v, "null_query": method.lambda_x}
        coefficients = {name: weight * lambdas[name] for name in self.contrast_names if fires}
        return Verdict(fires, weight, coefficients, hesitation)

    def _scheduled(self, fires: bool) -> bool:
        return self.schedule[self.step - 1] if self.step <= len(self.schedule) else fires

    def _control_fires(self, logits: Tensor, distances: list[float] | None) -> bool:
        if self.method.trigger == "margin":
            gap = formulas.rank_gap(logits, 1)
            if distances is not None:
                distances.append(abs(gap - self.method.margin))
            return bool(gap < self.method.margin)
        if self.method.trigger == "random":
            return bool(self.draws.random() < self.method.random_rate)
        return self.has_effect


def lens_for(model: Any, method: Method) -> Lens | None:
    """The lens that the method reads, if it reads one."""
    depth = model.config.get_text_config().num_hidden_layers
    if method.name in ("dola", "deco"):
        return Lens(model, formulas.blocks(method, depth), normed=method.name == "deco")
    if method.name != "htdc" or method.trigger != "hesitation":
        return None
    if isinstance(method.layers, int):
        return Lens(model, range(depth - 1 - min(method.layers, depth - 1), depth), normed=True)
    return Lens(model, [range(depth)[layer] for layer in method.layers], normed=True)
