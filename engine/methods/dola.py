"""DoLa: contrast the last layer with the earlier one whose prediction differs from it most."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from .layers import chosen_layers
from .parameters import Share
from .plan import Context, Method, Plan, StepLogits


@dataclass(frozen=True)
class DoLa(Method):
    name = "dola"
    layers: tuple[int, ...] | None = None
    """By default every other layer of the upper half."""
    beta: Share = 0.1

    def plan(self, context: Context) -> Plan:
        upper = range(context.depth // 2 - 1, context.depth - 1, 2)
        layers = chosen_layers(self.name, self.layers, upper, context.depth)
        return Plan(layers=layers, score=partial(_score, layers), beta=self.beta)


def _score(layers: tuple[int, ...], step: StepLogits) -> Tensor:
    """The authors' code leaves out the final norm, and measures KL(M‖p) + KL(M‖q) with M = (p + q) / 2."""
    log_p, log_q = step.main.log_softmax(0), step.layer(layers, norm=False).log_softmax(1)
    mixture = log_q.exp().add_(log_p.exp()).mul_(0.5).clamp_(min=1e-37)
    divergences = mixture.log().mul_(2).sub_(log_p).sub_(log_q).mul_(mixture).sum(1)
    return log_p - log_q[divergences.argmax()]
