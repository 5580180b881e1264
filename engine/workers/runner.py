"""What the step loop sees of a runner: admit, extend, release."""

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torch import Tensor

from ..ops.contract import Launch
from ..prompts.prompt import Prompt
from ..rules import Lens


@dataclass
class Usage:
    """The work done for one request, over all its branches."""

    forward_passes: int = 0
    vision_passes: int = 0
    prefill_tokens: int = 0
    reused_tokens: int = 0
    vision_seconds: float = 0.0


@dataclass(eq=False)
class Branch:
    """A token sequence with a cached length. To extend it is to feed it the rest."""

    prompt: Prompt
    room: int
    """The most tokens that will follow the prompt."""
    usage: Usage
    tokens: list[int] = field(init=False)
    cached: int = 0

    def __post_init__(self) -> None:
        self.tokens = list(self.prompt.ids)


class Output(NamedTuple):
    """Row i belongs to the last token of branch i. Valid until the next extend; spare rows may follow."""

    logits: Tensor
    lens: Lens | None


class Stage(Protocol):
    """What follows the forward pass on the device. A runner may keep its binding, and capture it."""

    first_layer: int | None
    """The shallowest layer whose output it reads."""
    watched: Container[int]
    """The rows for which it reads them."""

    def bind(self, output: Output) -> Launch: ...

    def __hash__(self) -> int: ...


class BranchError(Exception):
    """A branch could not be prepared. The extend can be repeated without it."""

    def __init__(self, branch: Branch, cause: Exception) -> None:
        self.branch, self.cause = branch, cause


@contextmanager
def preparing(branch: Branch) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise BranchError(branch, error) from error


class Runner(Protocol):
    name: str
    packs: bool
    """Branches share a forward pass, so that one more is nearly free."""

    def admit(self, branches: Sequence[Branch]) -> bool:
        """Reserves the worst case for all the branches, or says that they must wait. Alone, they never do."""

    def extend(self, branches: Sequence[Branch], stage: Stage) -> Output:
        """Feeds each branch its uncached tokens, then runs the stage."""

    def release(self, branches: Sequence[Branch]) -> None:
        """Takes back branches that were admitted together."""

    def clear(self) -> None:
        """Forgets what no admitted branch holds."""

    def reset(self) -> None:
        """Forgets every branch, whatever state an interrupted call has left."""


def nearest(branches: Sequence[Branch], at: int) -> tuple[Branch, int]:
    """Of the few branches before this one, the first with which it shares most tokens, and how many."""
    prompt = branches[at].prompt
    shared = [(other, prompt.common_prefix(other.prompt)) for other in branches[max(at - 8, 0) : at]]
    return max(shared, key=lambda pair: pair[1], default=(branches[at], 0))
