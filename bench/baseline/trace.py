"""What a baseline run records."""

from dataclasses import dataclass, field

from torch import Tensor


@dataclass(frozen=True)
class Step:
    """One generated token. `scores`, `logits` and `slack` are filled only under `explain=True`."""

    token_id: int
    plain_token_id: int
    hesitation: float | None
    """None unless the trigger is hesitation."""
    weight: float
    triggered: bool
    """Whether the method's rule applied. Without a trigger, it does if there is a contrast or a mask."""
    scores: Tensor | None = None
    """float32 [vocabulary], after the contrast, the mask, the processors and the warpers."""
    logits: dict[str, Tensor] | None = None
    """The raw float32 logits of each branch that the step used, main branch first."""
    slack: float | None = None
    """Distance to the nearest tie or threshold, where rounding alone could change the step."""


@dataclass
class Trace:
    """A whole run. Times are in seconds; `prefill_s` and `decode_s` add up to `total_s`."""

    steps: list[Step] = field(default_factory=list)
    forward_passes: int = 0
    prefill_s: float = 0.0
    """Everything up to the first token, and the start-up of probes that first ran later."""
    decode_s: list[float] = field(default_factory=list)
    """One entry for each token after the first."""
    first_token_s: float = 0.0
    total_s: float = 0.0

    @property
    def token_ids(self) -> list[int]:
        """The generated tokens, a closing EOS included."""
        return [step.token_id for step in self.steps]
