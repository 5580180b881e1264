"""What the scheduler sees of a worker."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ..ops.contract import Launch
from ..prompts.prompt import Images, Prompt
from .forward_batch import Features, ForwardBatch, Output


@dataclass
class Usage:
    """The work done for one request, over all its branches."""

    forward_passes: int = 0
    vision_passes: int = 0
    prefill_tokens: int = 0
    reused_tokens: int = 0
    vision_seconds: float = 0.0
    startup_seconds: float = 0.0
    """The time of the steps that encoded or prefilled for it, which includes `vision_seconds`."""


class Encoding(NamedTuple):
    """Features that are pending, the images that they are of, and whom the work is for."""

    features: Features
    images: Images
    usage: Usage


class Budget(NamedTuple):
    """The most work that one pass takes on, apart from the next token of each running answer."""

    tokens: int
    tiles: int


class Drafting(NamedTuple):
    """What it takes to verify drafts in a decoding pass."""

    pass_tokens: int
    """The most tokens that such a pass should have."""
    token_cost: float
    """What one more token adds to the time of a pass, as a share of a lone token's."""
    any_size: bool
    """Whether rounding is so fine that the size of a pass does not matter."""
    invariant: bool
    """Whether a token gets the same bits in every such pass."""


@dataclass(frozen=True)
class Capabilities:
    """What the scheduler has to know about a worker."""

    idle_budget: Budget
    busy_budget: Budget
    """The budget that holds while other requests wait for their next token."""
    max_rows: int
    """How many rows of logits a pass should produce, apart from those of running answers."""
    slots: int | None = None
    """How many KV slots fit the memory budget. With None, each branch has a cache and a pass of its own."""
    max_branches: int = 1 << 30
    causal: bool = True
    """Whether the model is known to attend causally over text, so that a prompt may be fed in pieces."""
    separate_prefill: bool = False
    """Whether rounding depends on the size of a pass. A prompt's last token is then never prefilled with the
    others, since a warm cache leaves it alone too."""
    drafting: Drafting | None = None
    batches_tiles: bool = False
    """Whether the tower gains from taking the tiles of several prompts in one call."""
    whole_images: bool = False
    """Whether an image's tokens attend to each other, so that a span must not end among them."""
    batches_steps: bool = False
    """Whether branches that have caches of their own still take their next tokens in one pass."""

    def shares_steps(self, edited: bool) -> bool:
        """Whether one more branch is nearly free while decoding. An edited one joins no batch."""
        return self.packs_branches or (self.batches_steps and not edited)

    @property
    def packs_branches(self) -> bool:
        """Whether all spans share a forward pass."""
        return self.slots is not None


def max_rows(vocabulary: int) -> int:
    """Returns how many rows of float32 logits fit in 64 MiB, up to 512."""
    return min(512, (1 << 24) // vocabulary)


class Stage(Protocol):
    """Work that follows the forward pass on the device. A worker may keep its binding, and capture it."""

    def bind(self, output: Output) -> Launch: ...

    def __hash__(self) -> int: ...


class Worker(Protocol):
    """Owns the weights, the KV storage and the vision tower. It knows nothing of requests or methods."""

    name: str
    capabilities: Capabilities

    def positions(self, prompt: Prompt) -> list[list[int]]:
        """Returns the prompt's position ids, for each RoPE axis."""

    def features(self, prompt: Prompt) -> Features:
        """Returns the features of the prompt's images, perhaps still pending. Equal images share them."""

    def encode(self, features: Features, prompt: Prompt, tiles: int, usage: Usage) -> int:
        """Runs the tower on at most this many of the tiles that remain, and returns how many it took."""

    def encode_together(self, encodings: Sequence[Encoding], tiles: int) -> int:
        """Gets ahead of `encode` for several prompts at once, and returns how many tiles it took."""

    def run(self, batch: ForwardBatch, stage: Stage | None) -> Output | None:
        """Runs one forward pass, then the stage. Returns None if no span asks for a row."""

    def fork(self, parent: int, child: int, cached: int) -> None:
        """Starts a branch from all the `cached` tokens that another has now."""

    def release(self, branch: int) -> None:
        """Forgets a branch."""

    def clear(self) -> None:
        """Forgets all image features."""

    def reset(self, shrink: bool = False) -> None:
        """Forgets every branch, whatever state a failed pass has left. `shrink` also frees the KV storage."""
