"""Contrast with the conversation without its images: PAI's logit part, and M3ID."""

import math
from dataclasses import dataclass

from ..rules import Confidence
from .parameters import Count, Share, Weight
from .plan import Context, Contrast, Method, Plan, Variant

_NO_IMAGE = Variant("no_image", without_image=True)


@dataclass(frozen=True)
class PAI(Method):
    """The logit refinement of PAI, without its attention boost."""

    name = "pai"
    alpha: Weight = 0.1
    beta: Share = 0.1

    def plan(self, context: Context) -> Plan:
        return Plan((Contrast(_NO_IMAGE, self.alpha),), beta=self.beta)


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
