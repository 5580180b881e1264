"""What a request returns."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from ..methods.gated import Verdict

FinishReason = Literal["stop", "length"]

LEAST_LOGPROB = -9999.0


@dataclass(frozen=True)
class Step:
    token_id: int
    plain_token_id: int
    """The main branch's own greedy choice."""
    triggered: bool
    """The method's rule applied. Always so for a contrast without a trigger; never for plain decoding."""
    weight: float
    """The trigger's w."""
    hesitation: float | None
    """What the trigger measured, if anything: HTDC's hesitation, the top-two margin, or M3ID's max p."""
    text: str = ""
    """The characters of the answer that this token completes."""
    logprob: float | None = None
    """With `logprobs=k`: log p of the token under the main branch, before any contrast or processor."""
    top_logprobs: dict[int, float] | None = field(default=None, hash=False)
    """The same for the main branch's k likeliest tokens, likeliest first."""
    branch_logprobs: dict[str, float] | None = field(default=None, hash=False)
    """The token's log p under each branch that ran on this step, by name."""
    thought: str = ""
    """The characters that it completes while the model is still thinking."""

    def as_json(self) -> dict[str, Any]:
        """Returns the fields, with log-probabilities only if it has them. For JSON, −inf becomes −9999."""
        fields = asdict(self)
        logprob, top, branches = (fields.pop(name) for name in ("logprob", "top_logprobs", "branch_logprobs"))
        if logprob is None:
            return fields
        return fields | {
            "logprob": max(logprob, LEAST_LOGPROB),
            "top_logprobs": {str(token): max(value, LEAST_LOGPROB) for token, value in top.items()},
            "branch_logprobs": {name: max(value, LEAST_LOGPROB) for name, value in branches.items()},
        }


@dataclass(frozen=True)
class Timings:
    """Wall-clock seconds. A branch's start-up is in `vision` and `prefill`, even if it comes mid-answer."""

    vision: float
    prefill: float
    decode: float
    first_token: float
    total: float
    steps: list[float]
    """`decode`, for each token after the first."""


@dataclass(frozen=True)
class Stats:
    forward_passes: int
    vision_passes: int
    prefill_tokens: int
    """Prompt tokens that were computed, over all branches."""
    reused_tokens: int
    """Prompt tokens that another branch or an earlier request had computed."""
    trigger_rate: float
    timings: Timings


@dataclass(frozen=True)
class Reply:
    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    steps: list[Step]
    stats: Stats
    gate: Verdict | None = None
    thought: str = ""
    """What a reasoning model wrote before `text`."""


@dataclass(frozen=True)
class Choice:
    answer: str
    scores: dict[str, float]
    """Log-probabilities, normalised over the candidates."""
    coverage: float
    """The main branch's probability on all the candidates."""
    plain_answer: str
    triggered: bool
    weight: float
    hesitation: float | None
    stats: Stats
