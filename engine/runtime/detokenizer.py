"""An answer's text, a token at a time."""

from typing import Any


class Detokenizer:
    """Holds back tokens that end inside a character. Without a tokenizer there is no text."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._context: list[int] = []
        """The tokens that gave the latest text. They decide whether a space comes before the next."""
        self._pending: list[int] = []

    def add(self, token: int, last: bool) -> str:
        """Returns the characters that the token completes. The last token gives up whatever is left."""
        self._pending.append(token)
        text = self._decode(self._context + self._pending)[len(self._decode(self._context)) :]
        if not text or (text.endswith("\ufffd") and not last):
            return ""
        self._context, self._pending = self._pending, []
        return text

    def whole(self, tokens: list[int]) -> str:
        return (
            str(self._tokenizer.decode(tokens, skip_special_tokens=True)).strip()
            if self._tokenizer is not None
            else ""
        )

    def _decode(self, tokens: list[int]) -> str:
        if self._tokenizer is None:
            return ""
        # This runs at every step, and the wrapper that transformers puts around it costs ten times as much.
        decoder = getattr(self._tokenizer, "backend_tokenizer", self._tokenizer)
        return str(decoder.decode(tokens, skip_special_tokens=True))
