"""One timed run, in the same terms for every entrant."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Sample:
    token_ids: list[int]
    """Of the last request."""
    steps: list[float]
    """Seconds for each of its tokens after the first, without the start-up of any branch."""
    total_s: float | None
    """The whole call, by a clock outside it. None for a peer that only decodes."""
    after_first_s: float = 0.0
    """From its first token to its last."""
    forward_passes: int = 0
    trigger_rate: float | None = None
    width: float = 1.0
    """How many requests got a token in such a step."""
    read_bytes_per_s: float | None = None
    """The better of the bandwidths just before and just after. On a shared machine it drifts."""
    triggered: Sequence[bool] = ()
    """From the engine: for each of the last request's tokens, whether the method applied."""

    @property
    def pass_s(self) -> float:
        """The mean step, or the mean pass if drafts let one serve several."""
        return sum(self.steps) / (min(len(self.steps), max(self.forward_passes - 1, 0)) or len(self.steps))

    @property
    def first_token_s(self) -> float | None:
        """By subtraction, so that no overhead before or after an entrant's own clock goes uncounted."""
        return None if self.total_s is None else self.total_s - self.after_first_s


Run = Callable[[], Sample]
"""Answers once. What is not to be timed has been done before, or is done outside its clock."""
