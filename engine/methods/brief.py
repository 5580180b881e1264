"""Brief, which is ours: end a long answer at the first place where the model is nearly ready to."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

from torch import Tensor

from .parameters import Range, Weight
from .plan import Context, Method, Plan, StepLogits


@dataclass(frozen=True)
class Brief(Method):
    name = "brief"
    bias: Weight = 4.0
    """It is added to the logits of the tokens that end an answer."""
    after: Annotated[int, Range(0, 2**31)] = 40
    """The first tokens, and so all short answers, are left as they are."""

    def plan(self, context: Context) -> Plan:
        if context.candidates:  # A choice has no end to bring forward.
            return Plan()
        return Plan(score=partial(self._score, context.eos), start=self.after + 1)

    def _score(self, eos: frozenset[int], step: StepLogits) -> Tensor:
        scores = step.main
        scores[[token for token in eos if 0 <= token < len(scores)]] += self.bias
        return scores
