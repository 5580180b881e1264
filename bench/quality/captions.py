"""A caption as CHAIR sees it: its words, and the objects that it names among them."""

import re
from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import Self

from .vocabulary import Vocabulary

_WORD = re.compile(r"(?<!\S)(?=\S*\w)\S+")
_DISTINCT_SHARE = 0.7


@dataclass(frozen=True)
class Caption:
    image: str
    truth: frozenset[str]
    words: tuple[str, ...]
    mentions: tuple[tuple[str, int], ...]
    """Each mention's class, and the number of words up to its end."""

    @classmethod
    def of(cls, image: str, truth: frozenset[str], text: str, vocabulary: Vocabulary) -> Self:
        words = list(_WORD.finditer(text.lower()))
        starts = [word.start() for word in words]
        mentions = tuple((name, bisect_left(starts, end)) for name, end in vocabulary.located(text))
        return cls(image, truth, tuple(word[0] for word in words), mentions)

    def cut(self, words: int) -> Self:
        kept = tuple((name, end) for name, end in self.mentions if end <= words)
        return replace(self, words=self.words[:words], mentions=kept)

    @property
    def named(self) -> set[str]:
        return {name for name, _ in self.mentions}

    @property
    def found(self) -> int:
        """How many of the true classes it names."""
        return len(self.named & self.truth)

    @property
    def false(self) -> int:
        """How many of its mentions are false, repeats included."""
        return sum(name not in self.truth for name, _ in self.mentions)

    @property
    def loops(self) -> bool:
        """Whether under 70% of its 4-grams are distinct."""
        grams = [self.words[at : at + 4] for at in range(len(self.words) - 3)]
        return bool(grams) and len(set(grams)) / len(grams) < _DISTINCT_SHARE
