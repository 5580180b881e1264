"""Warpers and the draw, with the results of `model.generate` and, on a CPU, less of its work.

There a few passes over the vocabulary cost a good part of a step, so the first warper that cuts it narrows
the scores to the tokens that are left.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

Processor = Callable[[Tensor, Tensor], Tensor]

# These look at scores alone, and not at whose they are.
_ANONYMOUS = (TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper, MinPLogitsWarper)


class Warped(NamedTuple):
    scores: Tensor
    tokens: Tensor | None = None
    """The token of each column, if the columns are not the whole vocabulary."""

    def widened(self, vocabulary: int) -> Tensor:
        if self.tokens is None:
            return self.scores
        empty = self.scores.new_full((len(self.scores), vocabulary), -math.inf)
        return empty.index_copy_(1, self.tokens, self.scores)


def warp(warpers: Sequence[Processor], ids: Tensor, scores: Tensor) -> Warped:
    tokens = None
    for at, warper in enumerate(warpers):
        narrow = _NARROWING.get(type(warper)) if tokens is None and scores.is_cpu else None
        if narrow and all(type(later) in _ANONYMOUS for later in warpers[at:]):
            scores, tokens = narrow(warper, ids, scores)
        else:
            scores = warper(ids, scores)
    return Warped(scores, tokens)


class Draw:
    """One step's random numbers: for each row, those that `torch.multinomial` takes from its generator."""

    def __init__(self, like: Tensor, generators: Sequence[torch.Generator | None]) -> None:
        # On a CPU, exponentials are made from these uniforms, and only where they are needed.
        self._numbers = torch.empty_like(like, dtype=torch.float64 if like.is_cpu else None)
        for row, generator in zip(self._numbers, generators, strict=True):
            (row.uniform_ if like.is_cpu else row.exponential_)(generator=generator)

    def pick(self, warped: Warped) -> Tensor:
        scores, tokens = warped
        noise = self._numbers if tokens is None else self._numbers.index_select(1, tokens)
        if noise.is_cpu:
            noise = noise.neg().log1p_().neg_().to(scores.dtype)
        columns = (scores.softmax(1) / noise).argmax(1)
        return columns if tokens is None else tokens[columns]


def _top_k(warper: Any, ids: Tensor, scores: Tensor) -> Warped:
    values, groups = scores.float().numpy(), 8 * warper.top_k
    if values.shape[1] < groups:
        return Warped(warper(ids, scores))
    # The k-th largest of the groups' maxima is reached by k scores, and by few more.
    peaks = values[:, : values.shape[1] // groups * groups].reshape(len(values), -1, groups).max(1)
    tokens = _reaching(values, np.sort(peaks)[:, -warper.top_k, None])
    return Warped(warper(ids, scores.index_select(1, tokens)), tokens)


def _top_p(warper: Any, ids: Tensor, scores: Tensor) -> Warped:
    probabilities = scores.softmax(1, torch.float32)
    # Tokens below this hold less than 1 − p together, so none of them is in the nucleus.
    tokens = _reaching(probabilities.numpy(), (1 - warper.top_p) / (2 * scores.shape[1]))
    masses, kept = probabilities.index_select(1, tokens).sum(1).tolist(), scores.index_select(1, tokens)
    for mass, row in zip(masses, kept.split(1), strict=True):
        row.copy_(TopPLogitsWarper(warper.top_p / mass if warper.top_p < mass else 1.0)(ids, row))
    return Warped(kept, tokens)


def _reaching(values: np.ndarray, least: np.ndarray | float) -> Tensor:
    """The columns that are not below `least` in some row."""
    return torch.from_numpy(np.flatnonzero(~(values < least).all(0)))


_NARROWING: dict[type, Callable[[Any, Tensor, Tensor], Warped]] = {
    TopKLogitsWarper: _top_k,
    TopPLogitsWarper: _top_p,
}
