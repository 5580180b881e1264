"""The changes to logits that OpenAI's protocol has and transformers lacks."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

import torch
from torch import Tensor

from ..methods.parameters import Range, check

_Penalty = Annotated[float, Range(-2, 2)]


@dataclass(frozen=True)
class Penalties:
    """Adds `logit_bias`, and subtracts a penalty from each token that the answer already holds."""

    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    """This one counts once for each time."""
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    prompt_length: int = 0

    @classmethod
    def take(cls, arguments: dict[str, Any], vocabulary: int) -> Self | None:
        """Removes its options from the arguments. Returns None if they change nothing."""
        penalties = {name: arguments.pop(name, None) for name in ("presence_penalty", "frequency_penalty")}
        for name, penalty in penalties.items():
            check(name, penalty, _Penalty | None)
        check("logit_bias", biases := arguments.pop("logit_bias", None), Mapping | None)
        for token, bias in (biases or {}).items():
            check("a token in logit_bias", token, Annotated[int, Range(0, vocabulary - 1)])
            check("a bias in logit_bias", bias, Annotated[float, Range(-100, 100)])
        presence, frequency = (penalty or 0.0 for penalty in penalties.values())
        return cls(presence, frequency, dict(biases or {})) if presence or frequency or biases else None

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        if self.logit_bias:
            tokens, biases = torch.tensor(list(self.logit_bias)), torch.tensor(list(self.logit_bias.values()))
            scores = scores.index_add(1, tokens.to(ids.device), biases.to(scores).expand(len(scores), -1))
        answer = ids[:, self.prompt_length :].clamp(max=scores.shape[1] - 1)
        if self.presence_penalty:
            scores = scores.scatter(1, answer, scores.gather(1, answer) - self.presence_penalty)
        if self.frequency_penalty:
            scores = scores.scatter_add(1, answer, scores.new_full(answer.shape, -self.frequency_penalty))
        return scores
