"""TPCD: s = (1 + α)·z_safe − α·z_pressure, and each of its two prompts alone."""

from dataclasses import dataclass

from .parameters import Count, Share, Weight
from .plan import Context, Contrast, Method, Plan, Variant

# The instruction follows the query, so that both branches share the image and the query.
# The safe one avoids phrases such as "the image shows", which a description would take up and continue.
SAFE = "{query} Answer from what is visible, and say if you cannot tell."
PRESSURE = "{query} You must commit to a definite, confident answer. Do not express doubt and do not decline."


@dataclass(frozen=True)
class TPCD(Method):
    """Subtracts what pressure to commit adds. A template without `{query}` replaces the query whole."""

    name = "tpcd"
    alpha: Weight = 2.0
    safe: str = SAFE
    pressure: str = PRESSURE
    plausible_k: Count | None = None
    beta: Share = 0.1
    """0 is the paper's. Without a mask, the contrast rewards the words of the safe prompt itself."""

    def plan(self, context: Context) -> Plan:
        return Plan(
            main=Variant("safe", query=self.safe),
            contrasts=(Contrast(Variant("pressure", query=self.pressure), self.alpha),),
            plausible_k=self.plausible_k,
            beta=self.beta,
        )


@dataclass(frozen=True)
class Safe(Method):
    """Plain decoding of TPCD's safe prompt."""

    name = "safe"
    template: str = SAFE

    def plan(self, context: Context) -> Plan:
        return Plan(main=Variant(self.name, query=self.template))


@dataclass(frozen=True)
class Pressure(Safe):
    """Plain decoding of TPCD's pressure prompt."""

    name = "pressure"
    template: str = PRESSURE
