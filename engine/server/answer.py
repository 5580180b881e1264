"""One choice of a response, built from its steps. A stream and a whole response hold the same pieces."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ..runtime.reply import LEAST_LOGPROB, Step
from ..runtime.stops import StrippedText

if TYPE_CHECKING:
    from llguidance import LLTokenizer


class Piece(NamedTuple):
    text: str
    thought: str
    logprobs: list[dict[str, Any]]


class Answer:
    def __init__(self, index: int, stops: Sequence[str], vocabulary: "LLTokenizer") -> None:
        self.index, self._vocabulary = index, vocabulary
        self._text, self._thought = StrippedText(stops), StrippedText()
        self.steps: list[Step] = []
        self.pieces: list[Piece] = []
        self.finish_reason: str | None = None

    def add(self, step: Step) -> Piece:
        self.steps.append(step)
        logprobs = []
        is_silent = self._vocabulary.is_special_token(step.token_id) and not (step.text or step.thought)
        if step.logprob is not None and not is_silent:
            alternatives = [self._token(*pair) for pair in (step.top_logprobs or {}).items()]
            logprobs.append(self._token(step.token_id, step.logprob) | {"top_logprobs": alternatives})
        self.pieces.append(Piece(self._text.add(step.text), self._thought.add(step.thought), logprobs))
        return self.pieces[-1]

    def finish(self, reason: str) -> Piece:
        """Gives up the text that was held back."""
        self.pieces.append(Piece(self._text.add("", last=True), "", []))
        self.finish_reason = reason
        return self.pieces[-1]

    def choice(self, key: str, pieces: Sequence[Piece], logprobs: bool, last: bool) -> dict[str, Any]:
        """Returns these pieces as a choice, under `message` or `delta`."""
        message = {"content": "".join(piece.text for piece in pieces)}
        if key == "message" or pieces[0] is self.pieces[0]:
            message["role"] = "assistant"
        if thought := "".join(piece.thought for piece in pieces):
            message["reasoning_content"] = thought
        entries = [entry for piece in pieces for entry in piece.logprobs]
        return {
            "index": self.index,
            key: message,
            "logprobs": {"content": entries, "refusal": None} if logprobs else None,
            "finish_reason": self.finish_reason if last else None,
            **({"contrafuse": self._changes()} if last else {}),
        }

    def _changes(self) -> dict[str, Any]:
        changed = [
            {
                "index": at,
                "token": self._spelling(s.token_id),
                "plain_token": self._spelling(s.plain_token_id),
            }
            for at, s in enumerate(self.steps)
            if s.triggered and s.token_id != s.plain_token_id
        ]
        return {"triggered_steps": sum(step.triggered for step in self.steps), "changed": changed}

    def _token(self, token: int, logprob: float) -> dict[str, Any]:
        content = list(self._vocabulary.decode_bytes([token]))
        return {"token": self._spelling(token), "logprob": max(logprob, LEAST_LOGPROB), "bytes": content}

    def _spelling(self, token: int) -> str:
        return self._vocabulary.decode_str([token])
