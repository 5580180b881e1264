"""Logits processors, warpers and sampling: what follows the contrast where the kernel's pick will not do."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import TopPLogitsWarper

Processor = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Policy:
    processors: Sequence[Processor] = ()
    warpers: Sequence[Processor] = ()
    generators: Sequence[torch.Generator | None] = ()
    """One for each row, if sampling. None is torch's global generator."""


class Picker:
    """One step of a batch. It reads nothing on the host, and can pick again after a probe has run."""

    def __init__(self, policy: Policy, ids: Tensor, logits: Tensor) -> None:
        self._policy, self._ids = policy, ids
        self.logits = logits
        self.scores = logits
        """After the last pick, what it picked from."""
        self._contrasted: Tensor | None = None
        self._plain = self._apply(policy.processors, logits.clone())
        self.plain_tokens = self._plain.argmax(1)
        # Drawn once, so that a request's random state does not depend on which passes it took.
        draws = [_exponential(logits[0], generator) for generator in policy.generators]
        self._noise = torch.stack(draws) if draws else None

    def rescore(self, row: int, scores: Tensor) -> None:
        if self._contrasted is None:
            self._contrasted = self.logits.clone()
        self._contrasted[row] = scores

    def pick(self, hysteresis: Sequence[float | None]) -> Tensor:
        scores = self._plain
        if self._contrasted is not None and not self._policy.processors:
            scores = self._contrasted
        elif self._contrasted is not None:
            processed = self._apply(self._policy.processors, self._contrasted.clone())
            # Some processors turn −inf back into a number.
            processed = processed.masked_fill(self._contrasted == -math.inf, -math.inf)
            left = processed.amax(1, keepdim=True) > torch.finfo(processed.dtype).min
            scores = torch.where(left, processed, self._plain)
        self.scores = scores = self._apply(self._policy.warpers, scores)
        if self._noise is not None:
            return (scores.softmax(1) / self._noise).argmax(1)  # as torch.multinomial draws
        if scores is self._plain:
            return self.plain_tokens
        best, tokens = scores.max(1)
        for row, margin in enumerate(hysteresis):
            if margin is not None:
                plain = self.plain_tokens[row, None]
                stays = best[row] - scores[row].gather(0, plain) <= margin
                tokens[row, None] = torch.where(stays, plain, tokens[row])
        return tokens

    def _apply(self, processors: Sequence[Processor], scores: Tensor) -> Tensor:
        for processor in processors:
            if type(processor) is TopPLogitsWarper and scores.is_cpu and processor.min_tokens_to_keep == 1:
                scores = _top_p(processor, self._ids, scores)
            else:
                scores = processor(self._ids, scores)
        return scores


def _exponential(like: Tensor, generator: torch.Generator | None) -> Tensor:
    if not like.is_cpu:
        return torch.empty_like(like).exponential_(generator=generator)
    # The same numbers from the same stream, but `exponential_` takes its logarithms one at a time.
    return (
        torch.rand(like.shape, dtype=torch.float64, generator=generator).neg_().log1p_().neg_().to(like.dtype)
    )


def _top_p(warper: TopPLogitsWarper, ids: Tensor, scores: Tensor) -> Tensor:
    """The warper's result, without sorting the whole vocabulary, which on a CPU is as slow as the model."""
    warped = torch.full_like(scores, warper.filter_value)
    for row, probabilities in enumerate(scores.softmax(1)):
        # Tokens below this hold less than 1 − p together, so none of them is in the nucleus.
        (shortlist,) = (probabilities >= (1 - warper.top_p) / (2 * len(probabilities))).nonzero(as_tuple=True)
        if len(shortlist):
            share = min(warper.top_p / float(probabilities[shortlist].sum()), 1.0)
            warped[row, shortlist] = TopPLogitsWarper(share)(ids, scores[row, shortlist][None])[0]
    return warped
