"""DeCo: add the logits of the earlier layer that is surest of one of the likely tokens."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from .layers import chosen_layers
from .parameters import Count, Share, Weight
from .plan import Context, Method, Plan, StepLogits


@dataclass(frozen=True)
class DeCo(Method):
    name = "deco"
    alpha: Weight = 0.6
    layers: tuple[int, ...] | None = None
    """By default the authors' layers 19 to 27 of 32, scaled to the model's depth."""
    top_k: Count = 20
    top_p: Share = 0.9

    def plan(self, context: Context) -> Plan:
        first, last = (min(round(n * context.depth / 32), context.depth - 1) for n in (19, 27))
        layers = chosen_layers(self.name, self.layers, range(first, last + 1), context.depth)
        return Plan(layers=layers, score=partial(self._score, layers))

    def _score(self, layers: tuple[int, ...], step: StepLogits) -> Tensor:
        top, tokens = step.main.softmax(0).topk(min(self.top_k, len(step.main)))
        tokens = tokens[: 1 + int((top.cumsum(0)[:-1] < self.top_p).sum())]
        scores = step.main[tokens]
        if len(tokens) > 1:  # a lone candidate wins whatever the layers say
            early = step.layer(layers)
            confidence, layer = early.softmax(1)[:, tokens].amax(1).max(0)
            scores = scores + self.alpha * confidence * early[layer, tokens]
        return torch.full_like(step.main, -math.inf).index_copy_(0, tokens, scores)
