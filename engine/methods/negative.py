"""Contrast with a negative prompt: one that the user words, or transformers' classifier-free guidance."""

from dataclasses import dataclass

from torch import Tensor

from ..errors import InputError
from .parameters import Share, Weight
from .plan import Context, Contrast, Method, Plan, StepLogits, Variant


@dataclass(frozen=True)
class Negative(Method):
    name = "negative"
    prompt: str | None = None
    """The template of the query to steer away from. Without `{query}` it replaces the query whole."""
    alpha: Weight = 0.5
    beta: Share = 0.1

    def plan(self, context: Context) -> Plan:
        if self.prompt is None:
            raise InputError('negative needs a prompt, as in Negative("Guess. {query}") or --set prompt=...')
        return Plan((Contrast(Variant("negative", query=self.prompt), self.alpha),), beta=self.beta)


@dataclass(frozen=True)
class Guidance(Method):
    """What `guidance_scale` means to transformers. `generate` builds its branch of `negative_prompt_ids`."""

    name = "guidance"
    scale: float

    def plan(self, context: Context) -> Plan:
        return Plan(branches=[Variant("negative")], score=self._score)

    def _score(self, step: StepLogits) -> Tensor:
        main, negative = step.main.log_softmax(0), step.branches["negative"].log_softmax(0)
        return negative + self.scale * (main - negative)
