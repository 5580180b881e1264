"""Several branches' transformers caches as one batch, padded on the left, for one step of decoding."""

import copy
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves
from transformers import DynamicCache, cache_utils

_BY_TOKEN = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
_RECURRENT = cache_utils.LinearAttentionLayer
_STATES = ("conv_states", "recurrent_states")


def batch_kind(cache: Any, across: Collection[int]) -> Hashable | None:
    """Caches of one kind can be batched, and None cannot. The layers `across` hold an image's keys."""
    known = (type(layer) in (*_BY_TOKEN, _RECURRENT) for layer in getattr(cache, "layers", ()))
    if type(cache) is not DynamicCache or not all(known):
        return None
    return tuple(cache.get_seq_length(at) for at in across)


def joined(caches: Sequence[Any]) -> Any:
    """The longest cache comes first, and lends the batch its counters."""
    batch = copy.copy(caches[0])
    batch.layers = [_joined_layer(layers) for layers in zip(*(cache.layers for cache in caches), strict=True)]
    return batch


def scatter(batch: Any, caches: Sequence[Any], across: Collection[int]) -> None:
    """Gives each cache its row of the batch, which has taken one more token."""
    for at, layer in enumerate(batch.layers):
        for row, own in enumerate(cache.layers[at] for cache in caches if at not in across):
            if type(layer) is _RECURRENT:
                for name in _STATES:
                    states = getattr(layer, name).items()
                    setattr(own, name, {key: x if x is None else x[row, None] for key, x in states})
            else:
                length = min(own.keys.shape[2] + 1, layer.keys.shape[2])
                own.keys, own.values = (
                    layer.keys[row, None, :, -length:],
                    layer.values[row, None, :, -length:],
                )
            for counter in vars(own).keys() & {"cumulative_length", "cumulative_length_linear"}:
                setattr(own, counter, getattr(own, counter) + 1)


def copied(cache: Any) -> Any:
    """Returns a deep copy. `deepcopy` alone would copy the whole batch of which a tensor is a row."""
    tensors = tree_leaves([vars(layer) for layer in getattr(cache, "layers", ())])
    return copy.deepcopy(cache, {id(x): x.clone() for x in tensors if isinstance(x, Tensor)})


def _joined_layer(layers: Sequence[Any]) -> Any:
    batch = copy.copy(first := layers[0])
    if type(first) is _RECURRENT:
        vars(batch).update({k: v.clone() for k, v in vars(first).items() if isinstance(v, Tensor)})
        for name in _STATES:
            own = [getattr(layer, name) for layer in layers]
            rows = {
                key: x if x is None else torch.cat([one[key] for one in own]) for key, x in own[0].items()
            }
            setattr(batch, name, rows)
    elif first.get_seq_length():
        batch.keys = _padded([layer.keys for layer in layers])
        batch.values = _padded([layer.values for layer in layers])
    return batch


def _padded(rows: Sequence[Tensor]) -> Tensor:
    longest = rows[0].shape[2]
    return torch.cat(
        [x if x.shape[2] == longest else F.pad(x, (0, 0, longest - x.shape[2], 0)) for x in rows]
    )
