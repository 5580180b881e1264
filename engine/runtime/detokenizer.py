"""An answer's text, a token at a time, and apart from any thought before it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .. import thoughts

_PROMPT_END = 4
"""A template that opens a thought does so within this many tokens of the prompt's end."""


class Spelling(NamedTuple):
    text: str = ""
    thought: str = ""


class Detokenizer:
    """Holds back tokens that end inside a character. Without a tokenizer there is no text."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._context: list[int] = []
        """The tokens that gave the latest text. They decide whether a space comes before the next."""
        self._pending: list[int] = []
        self._opening, self.closing = self._token(thoughts.OPENING), self._token(thoughts.CLOSING)
        self._marks = {*map(self._token, thoughts.ANSWER_MARKS)}
        marks = [token for token in prompt[-_PROMPT_END:] if token in (self._opening, self.closing)]
        self.thinking = marks[-1:] == [self._opening]
        self._may_think, self._has_thought = not marks, bool(marks)
        self._thought: list[int] = []
        self._answer: list[int] = []

    def add(self, token: int, last: bool) -> Spelling:
        """Returns the characters that the token completes. The last token gives up whatever is left."""
        was_thinking = self.thinking
        if token == self.closing if self.thinking else self._may_think and token == self._opening:
            self.thinking, self._may_think, self._has_thought, last = not self.thinking, False, True, True
        elif not (self._has_thought and token in self._marks):
            self._pending.append(token)
            (self._thought if self.thinking else self._answer).append(token)
        text = self._decode(self._context + self._pending)[len(self._decode(self._context)) :]
        if not text or (text.endswith("\ufffd") and not last):
            return Spelling()
        self._context, self._pending = self._pending, []
        self._may_think &= text.isspace()
        return Spelling(thought=text) if was_thinking else Spelling(text)

    def whole(self) -> Spelling:
        if self._tokenizer is None:
            return Spelling()
        parts = (self._answer, self._thought)
        return Spelling(
            *(str(self._tokenizer.decode(own, skip_special_tokens=True)).strip() for own in parts)
        )

    def _token(self, spelling: str) -> int | None:
        backend = getattr(self._tokenizer, "backend_tokenizer", None)
        return backend.token_to_id(spelling) if backend else None

    def _decode(self, tokens: list[int]) -> str:
        if self._tokenizer is None:
            return ""
        # This runs at every step, and the wrapper that transformers puts around it costs ten times as much.
        decoder = getattr(self._tokenizer, "backend_tokenizer", self._tokenizer)
        return str(decoder.decode(tokens, skip_special_tokens=True))
