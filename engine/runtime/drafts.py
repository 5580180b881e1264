"""Guesses an answer's next tokens from n-grams, so that one forward pass can serve several steps.

A draft only decides which rows of logits a pass computes ahead. Every step is still taken as it would be.
"""

from collections import deque
from collections.abc import Iterator, Sequence

_ORDER = 4
"""The most tokens of context."""
_PRIOR = 4.0
"""A context's counts are blended with the estimate of the next shorter one, which weighs as this many."""
_HISTORY_TOKENS = 16_384
_PROMPT_TOKENS = 256
_FORGETTING = 0.95

Context = tuple[int, ...]


class NGrams:
    """Counts which tokens have followed each context."""

    def __init__(self) -> None:
        self.successors: dict[Context, dict[int, int]] = {}

    def add(self, tokens: Sequence[int], start: int = 0) -> None:
        """Counts the tokens from `start` on."""
        for context, token in _pairs(tokens, start):
            counts = self.successors.setdefault(context, {})
            counts[token] = counts.get(token, 0) + 1

    def remove(self, tokens: Sequence[int]) -> None:
        for context, token in _pairs(tokens, 0):
            counts = self.successors[context]
            counts[token] -= 1
            if not counts[token]:
                del counts[token]
            if not counts:
                del self.successors[context]


class History(NGrams):
    """The n-grams of the latest answers."""

    def __init__(self) -> None:
        super().__init__()
        self._answers: deque[Sequence[int]] = deque()
        self._tokens = 0

    def remember(self, answer: Sequence[int]) -> None:
        if len(answer := answer[-_HISTORY_TOKENS:]) > 1:
            self.add(answer)
            self._answers.append(answer)
            self._tokens += len(answer)
        while self._tokens > _HISTORY_TOKENS:
            self.remove(oldest := self._answers.popleft())
            self._tokens -= len(oldest)


class Drafter:
    """Drafts for one answer, from its own n-grams and those of the end of its prompt."""

    def __init__(self, prompt: Sequence[int], image_token: int | None) -> None:
        self._prompt_length, self._image_token = len(prompt), image_token
        self._own, self._counted = NGrams(), 0
        self._text = [token for token in prompt[-_PROMPT_TOKENS:] if token != image_token]
        self._start = len(self._text)
        """Where the answer starts in `_text`."""
        self._guesses: list[tuple[int, float]] = []
        """The tokens that were last predicted, drafted or not, each with its estimated probability."""
        self._hits = self._expected_hits = 0.0

    def propose(self, tokens: Sequence[int], history: History | None, most: int, least: float) -> list[int]:
        """Returns up to `most` tokens to follow the branch's, each reached with a probability of `least`."""
        self._catch_up(tokens[self._prompt_length + len(self._text) - self._start :])
        tables = [self._own, history] if history else [self._own]
        # Where guesses miss more often than their counts suggest, as under sampling, drafts grow rarer.
        trust = (self._hits + 2) / (self._expected_hits + 2)
        context, reached = tuple(self._text[-_ORDER:]), 1.0
        draft: list[int] = []
        while len(draft) < most and (guess := _predict(tables, context)):
            self._guesses.append(guess)
            token, probability = guess
            reached *= min(trust * probability, 1)
            if reached < least or token == self._image_token:
                break
            draft.append(token)
            context = (*context[1 - _ORDER :], token)
        return draft

    def _catch_up(self, new: Sequence[int]) -> None:
        for token, (guess, probability) in zip(new, self._guesses, strict=False):
            self._hits = _FORGETTING * self._hits + (token == guess)
            self._expected_hits = _FORGETTING * self._expected_hits + probability
            if token != guess:
                break
        self._guesses = []
        self._text += new
        self._own.add(self._text, self._counted)
        self._counted = len(self._text)


def _pairs(tokens: Sequence[int], start: int) -> Iterator[tuple[Context, int]]:
    for at in range(start, len(tokens)):
        for begin in range(max(0, at - _ORDER), at):
            yield tuple(tokens[begin:at]), tokens[at]


def _predict(tables: Sequence[NGrams], context: Context) -> tuple[int, float] | None:
    """Returns the likeliest next token with its probability, or None if the last token was never seen."""
    levels = []
    for length in range(1, len(context) + 1):
        suffix = context[-length:]
        if not (level := [counts for table in tables if (counts := table.successors.get(suffix))]):
            break
        levels.append(level)
    if not levels:
        return None
    estimates = dict.fromkeys((max(counts, key=counts.__getitem__) for lv in levels for counts in lv), 0.0)
    for level in levels:
        total = _PRIOR + sum(sum(counts.values()) for counts in level)
        for token, estimate in estimates.items():
            estimates[token] = (sum(counts.get(token, 0) for counts in level) + _PRIOR * estimate) / total
    return max(estimates.items(), key=lambda pair: pair[1])
