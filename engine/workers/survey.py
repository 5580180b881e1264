"""Notices what a user has done to a model, between calls too."""

from collections.abc import Hashable
from typing import Any

from torch import nn


def fingerprint(model: nn.Module) -> list[Hashable]:
    """Changes when a module, a hook or a parameter is replaced, or a parameter is updated in place."""
    marks: list[Hashable] = []
    modules = [model]
    # accelerate replaces offloaded parameters in every pass. Such a model keeps no cache anyway.
    dispatched = hasattr(model, "_hf_hook")
    for module in modules:
        modules += [child for child in module._modules.values() if child is not None]
        marks += (id(module), module.training, type(module).forward, vars(module).get("forward"))
        if module._forward_hooks or module._forward_pre_hooks:
            marks += _hooks(module)
        for parameter in () if dispatched else module._parameters.values():
            if parameter is not None:
                plain = type(parameter) is nn.Parameter
                version = 0 if parameter.is_inference() else parameter._version
                marks += (id(parameter), parameter.data_ptr() if plain else 0, version)
    return marks


def alteration(model: nn.Module) -> str | None:
    """Code that is not transformers' own and runs in the forward pass. What it does can change unseen."""
    for name, module in model.named_modules():
        where = name or "the model"
        if hasattr(module, "_hf_hook"):
            return "a device_map spreads it over several devices"
        if _hooks(module):
            return f"{where} has a forward hook"
        if "forward" in vars(module):
            return f"{where} has a replaced forward"
        for code in (type(module), type(module).forward):
            if not code.__module__.startswith(("torch.nn.", "transformers.")):
                return f"{where} is a {type(module).__name__} with code from {code.__module__}"
    return None


def _hooks(module: nn.Module) -> list[Any]:
    """The ids of its forward hooks, less those with which transformers collects hidden states."""
    hooks = [*module._forward_pre_hooks.items(), *module._forward_hooks.items()]
    return [
        key for key, hook in hooks if not str(getattr(hook, "__module__", "")).startswith("transformers.")
    ]
