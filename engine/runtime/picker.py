"""Logits processors, warpers and sampling: what follows the contrast where the kernel's pick will not do."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .sampling import Draw, Processor, Warped, warp


@dataclass(frozen=True)
class Policy:
    processors: Sequence[Processor] = ()
    warpers: Sequence[Processor] = ()
    generators: Sequence[torch.Generator | None] = ()
    """One for each row, if sampling. None is torch's global generator."""


class Picker:
    """One step of a batch. It waits for no device, and can pick again after a probe has run."""

    def __init__(self, policy: Policy, ids: Tensor, logits: Tensor) -> None:
        self._policy, self._ids = policy, ids
        self.logits = logits
        self._warped = Warped(logits)
        self._contrasted: Tensor | None = None
        self._plain = self._processed(logits)
        self.plain_tokens = self._plain.argmax(1)
        # Drawn once, so that a request's random state does not depend on which passes it took.
        self._draw = Draw(logits, policy.generators) if policy.generators else None

    @property
    def scores(self) -> Tensor:
        """What the last pick picked from."""
        return self._warped.widened(self.logits.shape[1])

    def rescore(self, row: int, scores: Tensor) -> None:
        if self._contrasted is None:
            self._contrasted = self.logits.clone()
        self._contrasted[row] = scores

    def pick(self, hysteresis: Sequence[float | None]) -> Tensor:
        scores = self._plain
        if self._contrasted is not None and not self._policy.processors:
            scores = self._contrasted
        elif self._contrasted is not None:
            processed = self._processed(self._contrasted)
            # Some processors turn −inf back into a number.
            processed = processed.masked_fill(self._contrasted == -math.inf, -math.inf)
            left = processed.amax(1, keepdim=True) > torch.finfo(processed.dtype).min
            scores = torch.where(left, processed, self._plain)
        self._warped = warp(self._policy.warpers, self._ids, scores)
        if self._draw:
            return self._draw.pick(self._warped)
        scores = self.scores
        if scores is self._plain:
            return self.plain_tokens
        best, tokens = scores.max(1)
        for row, margin in enumerate(hysteresis):
            if margin is not None:
                plain = self.plain_tokens[row, None]
                stays = best[row] - scores[row].gather(0, plain) <= margin
                tokens[row, None] = torch.where(stays, plain, tokens[row])
        return tokens

    def _processed(self, scores: Tensor) -> Tensor:
        scores = scores.clone() if self._policy.processors else scores
        for processor in self._policy.processors:
            scores = processor(self._ids, scores)
        return scores
