"""A private view of the user's model, and what transformers computes on it: positions and image features."""

import copy
import inspect
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..lru import LRU
from ..prompts.prompt import Prompt
from .runner import Branch


@dataclass(eq=False)
class Features:
    value: Any


class Shell:
    """Shares every weight and submodule with the model, but has its own attributes.

    So the model is never patched, and state that transformers keeps on it (`rope_deltas`) is left alone.
    """

    def __init__(self, model: Any, cache_bytes: int) -> None:
        self.model: Any = shallow(model)
        self.inner: Any = self.model
        if model.base_model is not model:
            self.inner = shallow(model.base_model)
            setattr(self.model, model.base_model_prefix, self.inner)
        self.device = home(model)
        self.dtype: torch.dtype = model.dtype
        self.arguments = frozenset(inspect.signature(type(model).forward).parameters)
        self._recent: LRU[Features] = LRU(cache_bytes)
        self._in_use: WeakValueDictionary[bytes, Features] = WeakValueDictionary()

    def replace_tower(self, change: Callable[[Any], nn.Module]) -> None:
        tower = self.inner.get_encoder(modality="image")
        for name, child in list(self.inner.named_children()):
            if child is tower:
                setattr(self.inner, name, change(tower))

    def positions(self, prompt: Prompt) -> Tensor:
        """[1, tokens], or [axes, 1, tokens] for M-RoPE. Later tokens count on from the last."""
        ids = torch.tensor([prompt.ids])
        inputs = {**prompt.token_inputs, **(prompt.images.untransformed if prompt.images else {})}
        inputs = {k: v.cpu() if "pixel" not in k and isinstance(v, Tensor) else v for k, v in inputs.items()}
        inputs["attention_mask"] = torch.ones_like(ids)
        return self.model._prepare_position_ids_for_generation(ids, inputs)  # type: ignore[no-any-return]

    def placed(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: value.to(self.device, self.dtype if name == "pixel_values" else None)
            if isinstance(value, Tensor)
            else value
            for name, value in inputs.items()
        }

    def features(self, branch: Branch, encode: Callable[[], Any]) -> Features:
        """What `encode` returns for the branch's images. Hold on to it, and other branches can share it."""
        assert branch.prompt.images
        key = branch.prompt.images.key
        features = self._recent.get(key) or self._in_use.get(key)
        if features is None:
            start = time.perf_counter()
            features = self._in_use[key] = Features(encode())
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
            branch.usage.vision_passes += 1
            branch.usage.vision_seconds += time.perf_counter() - start
            size = sum(leaf.nbytes for leaf in tree_leaves(features.value) if isinstance(leaf, Tensor))
            self._recent.put(key, features, size)
        return features

    def clear(self) -> None:
        self._recent.clear()


def home(model: Any) -> torch.device:
    """Where its inputs go. An offloaded model's own device can be "meta"."""
    if model.device.type != "meta":
        return torch.device(model.device)
    placed = [place for place in getattr(model, "hf_device_map", {}).values() if place not in ("cpu", "disk")]
    return torch.device(placed[0] if placed else "cpu")


def shallow(module: nn.Module) -> Any:
    """A copy with the same children and parameters, whose own children and hooks can be changed."""
    twin = copy.copy(module)
    state = vars(twin)
    state.update(
        {name: copy.copy(value) for name, value in state.items() if name == "_modules" or "hooks" in name}
    )
    if "_hf_hook" in state and isinstance(state.get("forward"), partial):
        # accelerate binds its wrapper to the original module.
        state["forward"] = partial(state["forward"].func, twin)
        state["_old_forward"] = partial(type(module).forward, twin)
    return twin
