"""What the scheduler schedules: jobs, and their branches."""

import traceback
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from ..prompts.prompt import Prompt
from ..rules import AttentionEdit
from ..workers.forward_batch import Features, Output
from ..workers.worker import Capabilities, Usage
from .drafts import History
from .reply import Step

if TYPE_CHECKING:
    from .generation import Generation


@dataclass(eq=False)
class Branch:
    """A token sequence, of which the first `cached` tokens have KV. Every pass feeds it some of the rest."""

    prompt: Prompt
    tokens: list[int]
    """The prompt, then the tokens that follow it. Its job appends to them."""
    max_length: int
    usage: Usage
    rows: int = 1
    """How many of its last tokens the job wants logits for."""
    layers: tuple[int, ...] = ()
    """The layers whose outputs the job wants with them."""
    edit: AttentionEdit | None = None

    scope: Hashable = None
    """If set, its tokens are final, and branches of the same scope share the KV of those after the prompt."""

    # The rest belongs to the scheduler.
    id: int = 0
    """Its number in the worker, or 0 while it has no KV."""
    cached: int = 0
    slots: list[int] = field(default_factory=list)
    draft: list[int] = field(default_factory=list)
    """Guesses at its next tokens, which the current pass reads too. Each is cached once it proves right."""
    features: Features | None = None
    prefilling: bool = True
    """Whether it has yet to give logits since it started."""
    row: int = 0
    """Its first row in the output of the pass that last read it."""
    shared_tokens: int | None = None
    """How many leading tokens it has in common with an earlier branch of its job."""


class Job(ABC):
    """Branches that are admitted, preempted and released together, and so share their prefixes."""

    def __init__(self, branches: Sequence[Branch], prompt_tokens: int) -> None:
        self.branches = list(branches)
        """The branches that the job still needs, and that count against the KV cache."""
        self.dropped: list[Branch] = []
        """The branches that it has given up, and whose KV the scheduler has yet to free."""
        self.forks: list[tuple[Branch, Branch]] = []
        """New branches, each with the one whose KV the scheduler has yet to give it."""
        self.prompt_tokens = prompt_tokens
        self.answering = False
        """Whether it has given a token, so that somebody is waiting for the next."""
        self.finished = False
        self.error: Exception | None = None
        self.done = False
        """Whether it has left the scheduler, finished or with an error."""
        self.isolated = False
        """Whether it must run alone, because a pass that it shared has failed."""
        self.on_step: Callable[[Step], object] | None = None
        self.notifications: deque[Callable[[], object]] = deque()
        """Calls of a streamer or of `on_step`, which its caller makes, so as to hold up nobody else."""
        self.notifies_at_once = False

    @property
    def generations(self) -> Sequence["Generation"]:
        """What the sampler picks tokens for."""
        return ()

    def notify(self, call: Callable[[], object]) -> None:
        call() if self.notifies_at_once else self.notifications.append(call)

    def keep(self, branches: Sequence[Branch]) -> None:
        """Makes these its branches, and gives up the KV of any others."""
        kept = set(branches)
        self.dropped += [branch for branch in self.branches if branch not in kept]
        self.branches = list(branches)
        for branch in branches:
            branch.shared_tokens = None

    def fail(self, error: Exception) -> None:
        self.error = self.error or error
        if isinstance(error, torch.OutOfMemoryError | MemoryError):
            # The frames hold the very tensors that a retry needs memory for.
            traceback.clear_frames(error.__traceback__)

    def draft(self, history: History | None, most: int, least: float) -> list[int]:
        """Guesses up to `most` tokens to follow its due branches, each with a probability of `least`."""
        return []

    @abstractmethod
    def due(self, worker: Capabilities) -> list[Branch]:
        """Returns the branches whose logits it needs next, all from one pass."""

    @abstractmethod
    def update(self, output: Output) -> None:
        """Is called after the pass that read the due branches. It may set `finished`."""

    @abstractmethod
    def result(self) -> Any:
        """Returns what the caller gets, once the job has finished."""
