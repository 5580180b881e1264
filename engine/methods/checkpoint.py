"""Recognises a checkpoint by its weights, whatever its name, its folder or its dtype."""

import hashlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_SAMPLES = 4096


def checkpoint_id(model: Any) -> str:
    """Digests the signs of evenly spaced values of every weight.

    A cast keeps every sign, even where it rounds to zero, and training flips those of some small values.
    """
    # They are a set, because a copy may store tied weights twice.
    signs = {sample.signbit().cpu().numpy().tobytes() for sample in weight_samples(model, _SAMPLES)}
    return hashlib.sha256(b"".join(sorted(signs))).hexdigest()[:16]


def weight_samples(model: Any, count: int) -> Iterator[Tensor]:
    """Yields about `count` evenly spaced values of each weight, in float32."""
    for weight in model.parameters():
        if type(weight) is torch.nn.Parameter and not weight.is_meta:  # A quantised weight may not slice.
            yield weight.detach().flatten()[:: max(1, weight.numel() // count)].float()
