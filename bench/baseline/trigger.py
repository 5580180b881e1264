"""When a method applies its contrast, and with what weight on each branch."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import formulas
from .formulas import Method


@dataclass(frozen=True)
class Verdict:
    triggered: bool
    weight: float
    coefficients: dict[str, float]
    """The contrast branches to run on this step, each with its factor in the contrast."""
    hesitation: float | None = None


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
        self.model, self.method, self.candidate_tokens = model, method, list(candidate_tokens)
        self.contrast_names = contrast_names
        masks = getattr(method, "plausible_k", None) or getattr(method, "beta", None)
        self.has_effect = bool(contrast_names or (masks and not candidate_tokens))
        """Whether a step counts as triggered under a method that has no trigger."""
        self.needs_hidden = method.name == "htdc" and method.trigger == "hesitation"
        if method.name == "htdc" and method.trigger == "random":
            seed = int(torch.randint(2**62, ())) if seed is None else seed
            self.draws = random.Random(method.random_seed ^ seed)
        self.step, self.schedule = 0, schedule
        if self.needs_hidden:
            self.norm, self.head = model.get_decoder().norm, model.get_output_embeddings()
            self.text_config = model.config.get_text_config()
            self.layers = _lens_layers(method.layers, self.text_config.num_hidden_layers)

    def judge(self, logits: Tensor, hidden: Sequence[Tensor], distances: list[float] | None) -> Verdict:
        """`hidden` is transformers' `hidden_states`, with the main branch in the first row."""
        method = self.method
        self.step += 1
        if method.name == "htdc":
            return self._judge_htdc(logits, hidden, distances)
        if method.name == "m3id":
            confidence = float(logits.softmax(-1).max())
            if distances is not None:
                distances.append(abs(confidence - method.confidence))
            unsure = self._scheduled(confidence < method.confidence)
            factor = math.expm1(method.rate * min(self.step, method.max_step))
            return Verdict(unsure, float(unsure), {name: factor for name in self.contrast_names if unsure})
        coefficients = {self.contrast_names[0]: method.alpha} if self.contrast_names else {}
        return Verdict(self.has_effect, float(self.has_effect), coefficients)

    def _judge_htdc(self, logits: Tensor, hidden: Sequence[Tensor], distances: list[float] | None) -> Verdict:
        method, hesitation = self.method, None
        if method.trigger == "hesitation":
            keywords = formulas.largest(logits, method.keyword_k, distances)
            if self.candidate_tokens:
                keywords[self.candidate_tokens] = True
            hesitation = formulas.hesitation(self._lens(hidden, keywords.nonzero()[:, 0]), method, distances)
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

    def _lens(self, hidden: Sequence[Tensor], keywords: Tensor) -> Tensor:
        """The keywords' logits as each watched layer would give them, [layers, keywords]."""
        depth = self.text_config.num_hidden_layers
        # Without an image Mllama skips its cross-attention layers, and records no state for them.
        skipped = self.text_config.cross_attention_layers if len(hidden) <= depth else ()
        entries = [layer + 1 - sum(other <= layer for other in skipped) for layer in self.layers]
        last = len(hidden) - 1
        # The last entry has been through the final norm already.
        states = self.norm(torch.stack([hidden[entry][0, -1] for entry in entries if entry < last]))
        states = torch.cat([states, hidden[last][0, -1].expand(entries.count(last), -1)])
        bias = None if self.head.bias is None else self.head.bias[keywords].float()
        return torch.nn.functional.linear(states.float(), self.head.weight[keywords].float(), bias)


def _lens_layers(layers: int | Sequence[int], depth: int) -> list[int]:
    if isinstance(layers, int):
        return list(range(depth - 1 - min(layers, depth - 1), depth))
    return [range(depth)[layer] for layer in layers]
