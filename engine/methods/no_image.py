"""Contrast with the conversation without its images: PAI, and M3ID."""

import math
from dataclasses import dataclass

from ..rules import AttentionEdit, Confidence
from .layers import chosen_layers
from .parameters import Count, Share, Weight
from .plan import Context, Contrast, Method, Plan, Variant

_NO_IMAGE = Variant("no_image", without_image=True)


@dataclass(frozen=True)
class PAI(Method):
    """Boosts the attention to the image, and subtracts what the model says without one."""

    name = "pai"
    alpha: Weight = 0.1
    beta: Share = 0.1
    boost: Weight = 0.5
    layers: tuple[int, ...] | None = None
    """Where the boost applies. By default that is every layer from the third on."""

    def plan(self, context: Context) -> Plan:
        edit = None
        if self.boost:
            layers = chosen_layers(self.name, self.layers, range(2, context.depth), context.depth)
            edit = AttentionEdit(layers, own_gain=self.boost)
        return Plan((Contrast(_NO_IMAGE, self.alpha),), beta=self.beta, edit=edit)


@dataclass(frozen=True)
class M3ID(Method):
    """A weight that grows as the image fades from a long answer, on steps where the model is unsure."""

    name = "m3id"
    rate: Share = 0.02
    confidence: Share = 0.3
    max_step: Count = 256

    def plan(self, context: Context) -> Plan:
        return Plan((Contrast(_NO_IMAGE, self._weight),), trigger=Confidence(self.confidence))

    def _weight(self, step: int) -> float:
        return math.expm1(self.rate * min(step, self.max_step))
