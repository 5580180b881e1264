"""Decoding without a contrast."""

from dataclasses import dataclass

from .plan import Context, Method, Plan


@dataclass(frozen=True)
class Plain(Method):
    """What `model.generate` does."""

    name = "plain"

    def plan(self, context: Context) -> Plan:
        return Plan()
