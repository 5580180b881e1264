"""Notices any change to a model that can change an answer, however it was made."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import is_dataclass
from types import NoneType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig

from ..ops.checksum import checksum_for, region_of
from ..ops.contract import Region
from .alterations import foreign_hooks, global_hooks

_SCALARS = frozenset({NoneType, bool, int, float, str, bytes, torch.dtype, torch.device})
_SETTINGS = (PreTrainedConfig, GenerationConfig, SimpleNamespace)
# What transformers leaves on a model merely by running it.
_TRACES = {
    "rope_deltas",
    "_output_capturing_hooks_installed",
    "_cache",
    "_previous_max_cache_length",
    "_compiled_call",
    "_last_compile_config",
}
# Of torch's own attributes, children, tensors and forward hooks are read apart, and the rest do not matter.
_SKIPPED = frozenset(vars(nn.Module()).keys() - {"training"} | _TRACES)


class ModelWatcher:
    """Watches a model's modules, hooks, attributes and configs, and every byte of its tensors.

    It holds no tensor between calls. Calls from several threads need a lock.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._last = _Fingerprint(model)

    def changed(self) -> bool:
        """Whether the model differs from what it was at the previous call, or else at construction."""
        previous, self._last = self._last, _Fingerprint(self._model)
        return previous.facts != self._last.facts


class _Fingerprint:
    """A model's state at one moment, as a flat list of plain values."""

    def __init__(self, model: nn.Module) -> None:
        self.facts: list[object] = [global_hooks()]
        self._opaque: list[object] = []  # recorded by their ids, which no other object can take meanwhile
        self._seen: dict[int, int] = {}
        self._classes = set(nn.Module.__mro__)  # left out, since torch.compile patches them
        # Tied weights have the same address and size, so they are read once.
        self._regions: dict[torch.device, dict[tuple[int, int], Region]] = defaultdict(dict)
        self._add(model)
        # Every device starts before the host waits for any.
        sums = [checksum_for(device)([*regions.values()]) for device, regions in self._regions.items()]
        self.facts += [one.tolist() for one in sums]
        self._regions.clear()

    def _add(self, value: Any) -> None:
        kind = type(value)  # `isinstance` would run a config's slow `__getattribute__`
        if kind in _SCALARS:
            self.facts.append(value)
        elif issubclass(kind, Tensor):
            self._add_tensor(value)
        elif issubclass(kind, tuple):
            self._add_items(value)
        elif self._is_repeat(value):
            pass
        elif issubclass(kind, nn.Module):
            self._add_module(value)
        elif issubclass(kind, list | set | frozenset):
            self._add_items(value)
        elif issubclass(kind, dict):
            self._add_items(value.keys())
            self._add_items(value.values())
        elif issubclass(kind, _SETTINGS) or (is_dataclass(kind) and hasattr(value, "__dict__")):
            self._add_named(vars(value))
        elif issubclass(kind, np.ndarray):
            self.facts += (value.shape, value.dtype.str, value.tobytes())
        else:
            self._add_opaque([value])

    def _is_repeat(self, value: object) -> bool:
        """Records an object that was met before by its number, which also ends any cycle."""
        count = len(self._seen)
        number = self._seen.setdefault(id(value), count)
        if number < count:
            self.facts.append(number)
        return number < count

    def _add_items(self, items: Collection[object]) -> None:
        self.facts.append(len(items))
        if _SCALARS.issuperset(map(type, items)):  # a config can hold a whole vocabulary
            self.facts += items
        else:
            for item in items:
                self._add(item)

    def _add_named(self, values: Mapping[str, object], skipped: Collection[str] = ()) -> None:
        facts = self.facts
        for name, value in values.items():
            if name in skipped:
                continue
            if type(value) in _SCALARS:  # most are, and a call for each would double the time
                facts += (name, value)
            else:
                facts.append(name)
                self._add(value)

    def _add_opaque(self, objects: Iterable[object]) -> None:
        kept = list(objects)
        self._opaque += kept
        self.facts += map(id, kept)

    def _add_module(self, module: nn.Module) -> None:
        state, kind = vars(module), type(module)
        self.facts += (id(module), id(kind))
        if kind not in self._classes:
            self._add_class(kind)
        if state["_forward_hooks"] or state["_forward_pre_hooks"]:
            self.facts += foreign_hooks(module)
        skipped = _SKIPPED | _dynamic_rope_state(state["rope_type"]) if "rope_type" in state else _SKIPPED
        self._add_named(state, skipped)
        if state["_buffers"]:
            self._add_named(state["_buffers"], skipped)
        if state["_parameters"]:
            self._add_named(state["_parameters"])
        if state["_modules"]:
            self._add_named(state["_modules"])

    def _add_class(self, kind: type) -> None:
        """Records its methods, `forward` among them."""
        for base in kind.__mro__:
            if base not in self._classes:
                self._classes.add(base)
                self._add_opaque([base, *filter(callable, vars(base).values())])

    def _add_tensor(self, tensor: Tensor) -> None:
        region = region_of(tensor)
        if region:
            device = region.storage.device
            self._regions[device][region[1:]] = region
            self.facts += (device, region.address, tensor.dtype, *tensor.shape, *tensor.stride())
        elif hasattr(tensor, "__tensor_flatten__"):  # a wrapper, such as torchao's quantised weights
            self._add_items([getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]])
        else:
            # accelerate makes new meta tensors for offloaded weights in every pass.
            self.facts += (tensor.dtype, "meta" if tensor.is_meta else id(tensor))


def _dynamic_rope_state(rope_type: object) -> set[str]:
    """Names the attributes that a rotary embedding derives anew from each pass's length, if it does."""
    by_layer_type = rope_type if isinstance(rope_type, dict) else {None: rope_type}
    return {
        f"{layer_type}_{name}" if layer_type else name
        for layer_type, kind in by_layer_type.items()
        if "dynamic" in str(kind) or kind == "longrope"
        for name in ("inv_freq", "long_inv_freq", "max_seq_len_cached")
    }
