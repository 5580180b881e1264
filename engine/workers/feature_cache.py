"""Image features, kept by the content of their pixels."""

import copy
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..lru import LRU
from ..prompts.prompt import Prompt
from ..prompts.tiles import digest
from .forward_batch import Features
from .model_view import shallow
from .worker import Usage

_MOST_TILES = 8192


class FeatureCache:
    """Holds the tower's latest outputs within a budget, and finds the features that a branch still holds."""

    def __init__(self, cache_bytes: int, device: torch.device) -> None:
        self._device = device
        self._recent: LRU[Any] = LRU(cache_bytes, _MOST_TILES)
        self._in_use: WeakValueDictionary[tuple[bytes, bool], Features] = WeakValueDictionary()

    def find(self, prompt: Prompt) -> Features:
        """Returns the features of the prompt's images, which are empty if no branch holds them."""
        assert prompt.images
        return self._in_use.setdefault(self._key(prompt.images.key), Features())

    def get(self, pixels: bytes) -> Any:
        """Returns the tower's output for the tile or the images with this key, or None."""
        return self._recent.get(self._key(pixels))

    def put(self, pixels: bytes, output: Any) -> None:
        size = sum(leaf.nbytes for leaf in tree_leaves(output) if isinstance(leaf, Tensor))
        self._recent.put(self._key(pixels), output, size)

    def remembering(self, tower: nn.Module) -> nn.Module:
        """Returns a twin of a tower that keeps its outputs, for features that also depend on the prompt."""

        def forward(pixel_values: Tensor, **options: Any) -> Any:
            key = digest((pixel_values, options))
            if (output := self.get(key)) is None:
                self.put(key, output := tower(pixel_values, **options))
            return copy.copy(output)

        twin: nn.Module = shallow(tower)
        twin._forward_hooks.clear()
        twin._forward_pre_hooks.clear()
        twin.forward = forward
        return twin

    @contextmanager
    def timed(self, *usages: Usage) -> Iterator[None]:
        """Books the time of a run of the tower to each request that waited for it."""
        began = time.perf_counter()
        yield
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        seconds = time.perf_counter() - began
        for usage in usages:
            usage.vision_seconds += seconds

    def clear(self) -> None:
        self._recent.clear()
        self._in_use.clear()

    def _key(self, pixels: bytes) -> tuple[bytes, bool]:
        """The model's own forward follows a caller's autocast, under which the tower gives other features."""
        return pixels, torch.is_autocast_enabled(self._device.type)
