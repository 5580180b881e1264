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
    signs = {weight_signs(weight) for weight in _readable(model) if weight.is_floating_point()}
    signs |= {module.original_signs for module in model.modules() if "original_signs" in vars(module)}
    return hashlib.sha256(b"".join(sorted(signs))).hexdigest()[:16]


def weight_signs(weight: Tensor) -> bytes:
    """A module that quantises its weight keeps these as `original_signs`."""
    return _sample(weight, _SAMPLES).signbit().cpu().numpy().tobytes()


def weight_samples(model: Any, count: int) -> Iterator[Tensor]:
    """Yields about `count` evenly spaced values of each weight, in float32."""
    return (_sample(weight, count) for weight in _readable(model))


def _readable(model: Any) -> Iterator[Tensor]:
    """Another library's quantised weight may not slice."""
    return (
        weight for weight in model.parameters() if type(weight) is torch.nn.Parameter and not weight.is_meta
    )


def _sample(weight: Tensor, count: int) -> Tensor:
    return weight.detach().flatten()[:: max(1, weight.numel() // count)].float()
