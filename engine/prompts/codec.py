"""Turns text into tokens and back, without confusing a control token with text that spells one."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from .tokenizer import LockedTokenizer

# A Unicode noncharacter. Inside a control token's spelling it stops the match; `encode` then drops it.
ESCAPE = "\ufdd0"


class Codec:
    def __init__(self, tokenizer: Any, placeholder: str, template: str) -> None:
        """Control tokens are the special ones, and tags of the chat template that are not flagged so."""
        self._tokenizer = LockedTokenizer(tokenizer)
        tags = {placeholder, *re.findall(r"<[^<>\s]+>", template)}
        added = tokenizer.added_tokens_decoder.items()
        self.controls: dict[int, str] = {
            id_: token.content for id_, token in added if token.special or token.content in tags
        }
        spellings = sorted((text for text in self.controls.values() if len(text) > 1), key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        # Some SentencePiece tokenizers put a space after every control token.
        probe = f"{spellings[0]}a" if spellings else "a"
        self._pads = self._decode(self.encode(probe)) != probe

    def escape(self, text: str) -> str:
        """Marks text so that none of it encodes to a control token."""
        return self._control.sub(lambda match: match[0][0] + ESCAPE + match[0][1:], text)

    def unescape(self, text: str) -> str:
        return text.replace(ESCAPE, "")

    def encode(self, text: str) -> tuple[int, ...]:
        if ESCAPE not in text:
            return tuple(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
        encoded = self._tokenizer(text, add_special_tokens=False, verbose=False, return_offsets_mapping=True)
        spans = zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
        return tuple(token for token, (start, end) in spans if text[start:end] != ESCAPE)

    def spell(self, ids: Sequence[int]) -> str:
        """Returns text that encodes to these tokens, if any text does."""
        starts = [0, *(at for at, token in enumerate(ids) if at and token in self.controls), len(ids)]
        pieces = []
        for start, end in pairwise(starts):
            control = self.controls.get(ids[start], "") if start < end else ""
            # Decoded behind its control token, since a decoder may trim the start of its output.
            text = self._decode(ids[start:end]).removeprefix(control) if end - start > bool(control) else ""
            pieces += [control, self.escape(text.removeprefix(" ") if control and self._pads else text)]
        return "".join(pieces)

    def _decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))
