"""The ops that a backend provides, and the values they take.

An op is *bound* to its tensors once, which checks them and returns a `Launch`. Calling the launch reads
whatever those tensors hold then and writes the output in place, so a decoder is a list of launches.

T counts packed tokens. The residual stream and the logits are float32; weights, the KV pool and the
activations between ops have the model's dtype. Every tensor is contiguous.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ..rules import Lens, Rules

Launch = Callable[[], object]

GELU = (2 * math.sqrt(2 / math.pi), 0.044715 * 2 * math.sqrt(2 / math.pi))
"""An activation is x · sigmoid(a · x + b · x³). GELU's tanh form is one, as 1 + tanh(u) = 2 · sigmoid(2u)."""


class Linear(NamedTuple):
    weight: Tensor
    """[outputs, inputs]: the model's own tensor."""
    bias: Tensor | None = None
    scale: Tensor | None = None
    """[outputs]. If it is given, `weight` is int8, and each of its rows stands for itself times its scale.
    The linears of one op are all int8 or none, and a backend may round their input to 16-bit integers."""

    @property
    def dtype(self) -> torch.dtype:
        """The model's dtype."""
        return (self.weight if self.scale is None else self.scale).dtype


class Norm(NamedTuple):
    """x / sqrt(mean(x²) + eps) · weight over the last axis, in float32."""

    weight: Tensor
    eps: float


class Span(NamedTuple):
    """`fresh` adjacent packed tokens, which follow the first `cached` tokens of the branch in `row`."""

    row: int
    cached: int
    fresh: int


@dataclass
class Packing:
    """Where each packed token stands. Its owner rewrites the contents between launches.

    Token t is stored in slot `table[rows[t], indices[t]]` and attends to the slots
    `table[rows[t], : indices[t] + 1]`, some of which another branch may be writing in the same pass.
    """

    table: Tensor
    """int32 [branches, longest]: each branch's slots in the pool, in order."""
    rows: Tensor
    """int32 [T]"""
    indices: Tensor
    """int32 [T]"""
    cos: Tensor
    """float32 [T, head_dim / 2]. Channel i rotates with channel i + head_dim / 2."""
    sin: Tensor
    spans: list[Span]
    """`rows` and `indices` again, on the host and in packed order, for launches that are not captured."""
    edited: dict[int, Span] = field(default_factory=dict)
    """Likewise, the parts of spans whose tokens may have gains in `Edits`, by their first packed token."""
    last: Tensor | None = None
    """int32 [T]: the last index that each token attends to, where that may be a later one of its span."""


class Attention(NamedTuple):
    """One layer's attention. Query head h reads KV head h // (query heads / KV heads)."""

    keys: Tensor
    """[KV heads, slots, head_dim]. Slots that no token attends to may hold anything, NaN too."""
    values: Tensor
    scale: float
    q_norm: Norm | None = None
    """Applied to each head before the rotation."""
    k_norm: Norm | None = None
    window: int | None = None
    """A token attends to no key that is this many places before it, or more."""
    order: Tensor | None = None
    """int32 [head_dim]. First of all, each head of q and k becomes head[order], which changes no score.
    That lets one rotation serve models that pair their channels in other ways."""


class Edits(NamedTuple):
    """One layer's attention edits. A token's scores e for image keys, after scaling, become

    e + mean gain · (mean over all heads of |e|) + own gain · |e|
    """

    images: Tensor
    """int32, of the table's shape: not 0 where a branch has an image token."""
    gains: Tensor
    """float32 [T, 2]: each token's mean gain and own gain. With two zeros it is not edited."""


class Region(NamedTuple):
    """`size` bytes from `address` on, which lie inside `storage` and which it keeps alive."""

    storage: UntypedStorage
    address: int
    size: int


Checksum = Callable[[Sequence[Region]], Tensor]
"""int64 [regions], for one or more regions on one device. It is the one op that is not bound, and that is
chosen by the device and not by the backend."""


TowerLinear = Callable[[Tensor, Linear], Tensor]


@dataclass(frozen=True, eq=False)
class TowerOps:
    """What a backend offers transformers' modules in place of torch's own ops. These are not bound."""

    dtypes: tuple[torch.dtype, ...]
    """Those that `project`, `attend` and `activate` take."""
    linears: Mapping[torch.dtype, TowerLinear]
    """linear(x), for the dtypes of weights with which it is faster than the torch definition."""
    project: TowerLinear
    """linear(x) for a few tokens, at the speed at which the weights can be read."""
    attend: Callable[[Tensor, Tensor, Tensor, float], Tensor]
    """softmax(scale · q · kᵀ) · v, from [batch, heads, tokens, ·] to [batch, tokens, heads, ·]."""
    activate: Callable[[Tensor, float, float], Tensor]
    """x · sigmoid(a · x + b · x³)"""
    tiles_together: int | None
    """The most tiles that one call of the tower should take."""


@dataclass(frozen=True)
class Backend:
    """One implementation of every op. Outputs come last."""

    name: str
    norm_project: Callable[[Tensor, Norm, Sequence[Linear], Tensor], Launch]
    """out [T, Σ outputs] = each linear of norm(stream [T, hidden]), side by side. `out` may be float32."""
    attend: Callable[[Tensor, Packing, Attention, Tensor], Launch]
    """Rotates q and k of qkv [T, (query + 2 · KV heads) · head_dim], which it may overwrite, stores every
    token's k and v, then attends: out [T, query heads · head_dim]."""
    attend_edited: Callable[[Tensor, Packing, Attention, Edits, Tensor], Launch]
    """The same under edits, with a positive scale. It leaves the rotated q in qkv."""
    project_add: Callable[[Tensor, Linear, Tensor], Launch]
    """stream [T, hidden] += linear(x [T, inputs])."""
    norm_gate: Callable[[Tensor, Norm, Linear, Linear, Tensor], Launch]
    """out [T, inner] = silu(gate(h)) · up(h), where h = norm(stream)."""
    step: Callable[[Tensor, Tensor, Rules, Lens | None, Tensor | None, Tensor], Launch]
    """Decides each row of the rules from main [·, vocabulary] and other [·, vocabulary] logits of any float
    dtype. Writes float32 scores [rows, vocabulary] if given them, and the record [rows, 7]."""
    norm_gate_gelu: Callable[[Tensor, Norm, Linear, Linear, Tensor], Launch]
    """`norm_gate` with GELU in the place of SiLU."""
    norm_add: Callable[[Tensor, Norm, Tensor], Launch]
    """stream [T, hidden] += norm(update), which is float32 too. It leaves zeros in `update`."""
    capturable: bool = False
    """Launches of up to `STATIC_TOKENS` tokens read nothing on the host, `Packing`'s spans included."""
    graphs: bool = True
    """Whether capturable launches are in fact captured, on CUDA."""
    invariant: "Backend | None" = None
    """The same ops in a form that gives a token the same bits however its branch is cut into passes, whatever
    shares the pass, and on any number of threads. It is slower on few tokens, so it is meant for prefills."""
    invariant_tokens: int = 0
    """These ops too give a token the same bits in any pass of up to so many tokens, if no span is longer than
    a token and its longest draft."""
    token_cost: float = 0.1
    """What one more token adds to the time of a lone token's pass over 16-bit weights, as a share of it."""
    tower: TowerOps | None = None


STATIC_TOKENS = 128
"""Passes of up to this many tokens run on static buffers; larger ones are prefills."""
LONGEST_DRAFT = 7


def bucket(size: int, backend: Backend) -> int:
    """What a size is padded to, so that few graphs and bindings serve every size."""
    if not backend.capturable:
        return size
    return 1 << (size - 1).bit_length() if size <= STATIC_TOKENS else -(-size // 64) * 64
