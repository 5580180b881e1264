"""ICD: contrast with the request under a disturbing system message."""

from dataclasses import dataclass

from .parameters import Share, Weight
from .plan import Context, Contrast, Method, Plan, Variant


@dataclass(frozen=True)
class ICD(Method):
    name = "icd"
    alpha: Weight = 1.0
    beta: Share = 0.1
    instruction: str = "You are a muddled observer who gets only a hazy impression of any picture."

    def plan(self, context: Context) -> Plan:
        return Plan((Contrast(Variant("disturbed", system=self.instruction), self.alpha),), beta=self.beta)
