"""What the scheduler hands a worker for one forward pass. It is plain data, and can be pickled."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ..rules import AttentionEdit, Lens


@dataclass(eq=False)
class Features:
    """The vision tower's output for all the images of one prompt. Only a worker reads or fills it."""

    value: Any = None
    tiles: dict[bytes, Tensor] = field(default_factory=dict)
    """The output for the tiles that are done, by their keys, while others remain."""
    encoded: bool = False
    """Whether the tower has run for any of them."""
    pending: bool = True
    """Whether the tower has more to do before the prompt's image tokens can be prefilled."""


class NewBranch(NamedTuple):
    """Introduces a branch, in the batch of its first span or an earlier one."""

    id: int
    """A small positive number, which may be given to another branch once this one is released."""
    cached: int
    """How many leading tokens have KV already: in the branch's first slots, or in its parent's cache."""
    positions: Sequence[Sequence[int]]
    """The prompt's position ids, for each RoPE axis. Later tokens count on from the last."""
    parent: int | None = None
    inputs: Mapping[str, Any] = {}
    """The model's other arguments, for a worker that calls the model's own forward."""

    def positions_between(self, start: int, end: int) -> list[list[int]]:
        return [
            [*axis[start:end], *(axis[-1] + 1 + at - len(axis) for at in range(max(start, len(axis)), end))]
            for axis in self.positions
        ]


class Span(NamedTuple):
    """Adjacent tokens of one branch, which follow the `start` tokens that have KV."""

    branch: int
    start: int
    tokens: Sequence[int]
    slots: Sequence[int]
    """The KV slots of all the branch's tokens, and of some that are still to come."""
    rows: int = 0
    """How many of the last tokens get a row of logits."""
    layers: tuple[int, ...] = ()
    """The decoder layers whose outputs are wanted for those rows."""
    features: Features | None = None
    image_positions: Sequence[int] = ()
    """Where the branch's image tokens stand, which `features` and `edit` are for."""
    checkpoint: bool = False
    """Whether another branch will start from the cache as it is after this span."""
    edit: AttentionEdit | None = None
    edit_start: int = 0
    """The position of the first token whose query is edited, which is the prompt's last."""
    blocks: Sequence[range] = ()
    """The runs of the branch's tokens that attend to each other, in a model that has such."""

    @property
    def is_step(self) -> bool:
        """Whether it only reads one token after the prompt, unedited."""
        return len(self.tokens) == self.rows == 1 and self.start > self.edit_start and not self.edit

    @property
    def edited(self) -> int:
        """How many of the last tokens have an edited query."""
        return max(0, len(self.tokens) - max(0, self.edit_start - self.start)) if self.edit else 0


@dataclass
class ForwardBatch:
    new: list[NewBranch] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    """A span never precedes one whose KV it reads."""
    layers: tuple[int, ...] = ()
    """The layers that any span wants, in rising order."""
    slots: int = 0
    """The highest slot that the KV storage must hold."""
    prefill: bool = False
    """Whether it starts any branch, and so computes KV that later requests may reuse."""


Head = Callable[[Tensor, bool], Tensor]
"""Returns the float32 logits of some layers' outputs [rows, hidden], through the final norm or without it."""


class Output(NamedTuple):
    """One row for each that the spans ask for, in their order. It is valid until the worker's next pass."""

    logits: Tensor
    """[rows, vocabulary]. Rows of padding may follow."""
    lens: Lens | None
    """Its states hold the outputs of `layers`."""
    layers: tuple[int, ...]
    states: Tensor | None = None
    """[layers, rows, hidden]: the same outputs, as `head` takes them."""
    head: Head | None = None
