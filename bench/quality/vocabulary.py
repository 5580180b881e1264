"""Which COCO classes a caption names, by CHAIR's rules."""

import re
from functools import cache
from pathlib import Path
from typing import Self

import inflect

from contrafuse.errors import InputError

from .cases import lines

_ANIMALS = "bird cat dog horse sheep cow elephant bear zebra giraffe animal cub"
# Pairs in which a word does not mean what it means alone. Each stands for the word here, or for nothing.
_PAIRS = {
    **{f"{age} {animal}": animal for age in ("baby", "adult") for animal in _ANIMALS.split()},
    "passenger jet": "jet",
    "passenger train": "train",
    "bow tie": "tie",
    "toilet seat": "toilet",
    "home plate": "",
    "train track": "",
}
# A hyphenated word is one word, as in the reference's tokeniser: an "orange-red" bus names no orange.
_TOKEN = re.compile(r"\w+(?:-\w+)*|[^\w\s]")


class Vocabulary:
    def __init__(self, classes: dict[str, str]) -> None:
        """`classes` maps each synonym to its class."""
        self.classes = classes
        self._known = {word for synonym in classes for word in synonym.split()}
        self._inflect = inflect.engine()
        self._singular = cache(self._singularise)

    @classmethod
    def read(cls, path: Path) -> Self:
        """One line for each class: its name, then its synonyms, separated by commas."""
        classes: dict[str, str] = {}
        for where, line in lines(path):
            if not re.fullmatch(r"[\w\s,'-]+", line) or "\t" in line or line.startswith(","):
                raise InputError(f"{where}: expected a class and its synonyms, separated by commas")
            names = [" ".join(name.lower().split()) for name in line.split(",") if name.strip()]
            classes |= dict.fromkeys(names, names[0])
        if not classes:
            raise InputError(f"{path} has no rows")
        return cls(classes)

    def mentions(self, caption: str) -> list[str]:
        """The class of each mention, repeats included."""
        return [name for name, _ in self.located(caption)]

    def located(self, caption: str) -> list[tuple[str, int]]:
        """The class of each mention, and the offset in the lower-cased caption at which it ends."""
        tokens = list(_TOKEN.finditer(caption.lower()))
        words = [self._singular(token[0]) for token in tokens]
        merged, at = [], 0
        while at < len(words):
            pair = " ".join(words[at : at + 2])
            whole = at + 1 < len(words) and (pair in _PAIRS or pair in self.classes)
            merged.append((_PAIRS.get(pair, pair) if whole else words[at], tokens[at + whole].end()))
            at += 1 + whole
        dropped = "seat" if any(word == "toilet" for word, _ in merged) else None
        return [(self.classes[word], end) for word, end in merged if word in self.classes and word != dropped]

    def _singularise(self, word: str) -> str:
        # inflect takes any final s for a plural, and would make "bu" of "bus".
        if word in self._known or not word.isalpha():
            return word
        return self._inflect.singular_noun(word) or word
