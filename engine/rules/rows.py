"""The rule for one decision, what its lens reads, and its outcome."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from torch import Tensor


@dataclass(frozen=True)
class Hesitation:
    """HTDC's trigger. `layers` indexes the first axis of `Lens.states`, shallowest first; at least three."""

    layers: tuple[int, ...]
    keyword_k: int = 20
    keyword_temperature: float = 1.0
    momentum: float = 0.7
    update_floor: float = 0.01
    spike_weight: float = 0.5
    spike_threshold: float = 0.5
    trigger_center: float = 1.1
    trigger_temperature: float = 0.1
    min_weight: float = 0.5


@dataclass(frozen=True)
class Margin:
    """Fires, with w = 1, where the two largest logits are less than `below` apart."""

    below: float


@dataclass(frozen=True)
class Confidence:
    """Fires, with w = 1, where the largest probability is less than `below`."""

    below: float


Trigger = Hesitation | Margin | Confidence


@dataclass(frozen=True)
class Row:
    """One decision and its parameters."""

    main: int
    """Its row of the main logits, and of `Lens.states`."""
    contrasts: tuple[tuple[int, float], ...] = ()
    """For each contrast branch, its row of the other logits and its weight a. Weight 0 is not read."""
    plausible_k: int | None = None
    beta: float = 0.0
    hysteresis: float | None = None
    """The plain token stays unless the winner's score exceeds its score by more than this."""
    trigger: Trigger | None = None


@dataclass(frozen=True)
class Lens:
    """What reads keyword logits out of intermediate layers: head(norm(states))[keywords]."""

    states: Tensor
    """[layers, rows, hidden]: each layer's output at the last position."""
    head: Tensor | None
    """[vocabulary, hidden]. None if `states` are logits already, [layers, rows, vocabulary]."""
    head_bias: Tensor | None = None
    norm_weight: Tensor | None = None
    """[hidden]: the final RMS norm. None if `states` are normalised already."""
    norm_eps: float = 1e-6
    head_scale: Tensor | None = None
    """[vocabulary]. If it is given, `head` is int8, and each row stands for itself times its scale."""


class Decision(NamedTuple):
    """One row of a step's float32 [rows, 7] record, in column order."""

    token: int
    plain_token: int
    signal: float
    """What the trigger measured: the hesitation, the margin or the largest probability. 0 without one."""
    weight: float
    """w: 1 without a trigger, and 0 where a margin or confidence trigger did not fire."""
    triggered: bool
    """The rule applies: the trigger fired, or there is none."""
    contested: bool
    """The rule applies and several tokens are plausible, so contrast branches can change the step."""
    invalid: bool
    """A logit that the row names is NaN or +inf; the other fields then mean nothing."""

    @classmethod
    def read(cls, record: Tensor) -> list[Self]:
        """Copies a record to the host."""
        return [
            cls(int(token), int(plain), signal, weight, bool(triggered), bool(contested), bool(invalid))
            for token, plain, signal, weight, triggered, contested, invalid in record.tolist()
        ]
