"""An edit of the attention that a branch pays to its images."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class AttentionEdit:
    """A bias on the attention scores e of image keys, after scaling and before the softmax:

        e += mean_gain · (mean over all heads of |e|) + own_gain · |e| + bias(e, layer, step)

    It applies in these decoder layers, to the queries from the prompt's last token on. That token's query is
    step 1. Earlier tokens are unedited, so their KV is the plain one.
    """

    layers: tuple[int, ...]
    mean_gain: float = 0.0
    own_gain: float = 0.0
    bias: Callable[[Tensor, int, int], Tensor] | None = None
    """Takes one query's float32 scores as [heads, image keys], and returns what broadcasts to that shape."""
