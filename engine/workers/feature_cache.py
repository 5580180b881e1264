"""Image features, kept by the content of their pixels."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..lru import LRU
from ..prompts.prompt import Prompt
from .forward_batch import Features
from .worker import Usage


class FeatureCache:
    """Holds the latest features within a budget, and finds any others that a branch still holds."""

    def __init__(self, cache_bytes: int, device: torch.device) -> None:
        self._device = device
        self._recent: LRU[Features] = LRU(cache_bytes)
        self._in_use: WeakValueDictionary[tuple[bytes, bool], Features] = WeakValueDictionary()

    def find(self, prompt: Prompt) -> Features:
        """Returns the features of the prompt's images, which are empty if nobody has encoded them."""
        key = self._key(prompt)
        return self._recent.get(key) or self._in_use.setdefault(key, Features())

    @contextmanager
    def filling(self, features: Features, prompt: Prompt, usage: Usage) -> Iterator[None]:
        """Books a run of the tower, and keeps the features if that run has completed them."""
        began = time.perf_counter()
        yield
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        usage.vision_seconds += time.perf_counter() - began
        if features.value is not None:
            usage.vision_passes += 1
            size = sum(leaf.nbytes for leaf in tree_leaves(features.value) if isinstance(leaf, Tensor))
            self._recent.put(self._key(prompt), features, size)

    def clear(self) -> None:
        self._recent.clear()
        self._in_use.clear()

    def _key(self, prompt: Prompt) -> tuple[bytes, bool]:
        """The model's own forward follows a caller's autocast, under which the tower gives other features."""
        assert prompt.images
        return prompt.images.key, torch.is_autocast_enabled(self._device.type)
