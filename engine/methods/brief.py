"""Brief, which is ours: end a long answer at the first place where the model is nearly ready to."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from .parameters import Count, Weight
from .plan import Context, Method, Plan, StepLogits


@dataclass(frozen=True)
class Brief(Method):
    name = "brief"
    bias: Weight = 4.0
    """It is added to the logits of the tokens that end an answer."""
    after: Count = 40
    """The first tokens, and so all short answers, are left as they are."""

    def plan(self, context: Context) -> Plan:
        # A choice among candidates has no end to bring forward.
        return Plan() if context.candidates else Plan(score=partial(self._score, context.eos))

    def _score(self, eos: frozenset[int], step: StepLogits) -> Tensor:
        scores = step.main
        if step.index > self.after:
            scores[[token for token in eos if 0 <= token < len(scores)]] += self.bias
        return scores
