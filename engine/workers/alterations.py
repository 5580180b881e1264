"""Finds code in a model's forward pass that is not transformers' own.

The fused decoder would leave such code out, and what it does can change unseen between two calls.
"""

from collections.abc import Mapping
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel
from transformers.integrations import hub_kernels
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils.import_utils import is_kernels_available

from .int8 import Int8Linear


def alteration(model: nn.Module) -> str | None:
    """The first foreign code in the model, in words, or None if there is none."""
    if global_hooks():
        return "a global forward hook is registered"
    for name, module in model.named_modules():
        if problem := _placement(module, model) or foreign_code(module):
            return f"{name or 'the model'} {problem}"
    return None


def foreign_hooks(module: nn.Module) -> list[int]:
    """The ids of the module's own forward hooks, less transformers'."""
    return _foreign(module._forward_pre_hooks, module._forward_hooks)


def global_hooks() -> list[int]:
    """The ids of the forward hooks that torch runs on every module."""
    return _foreign(torch_module._global_forward_pre_hooks, torch_module._global_forward_hooks)


def _foreign(*registries: Mapping[int, Any]) -> list[int]:
    """Leaves out the hooks with which transformers collects hidden states."""
    return [key for hooks in registries for key, hook in hooks.items() if not _is_from(hook, "transformers.")]


def _is_from(code: object, *packages: str) -> bool:
    return str(getattr(code, "__module__", "")).startswith(packages)


def _placement(module: nn.Module, model: Any) -> str | None:
    """accelerate's hook is harmless if it only moves inputs to the device that the whole model is on."""
    hook = getattr(module, "_hf_hook", None)
    if hook is None:
        return None
    if type(hook) is not import_module("accelerate.hooks").AlignDevicesHook:
        return f"has the accelerate hook {type(hook).__name__}"
    if hook.offload:
        return "is offloaded by a device_map"
    # A tensor resolves 0, "cuda" and "cuda:0" to one device.
    if (
        hook.execution_device is not None
        and torch.empty(0, device=hook.execution_device).device != model.device
    ):
        return "is part of a device_map over several devices"
    return None


def foreign_code(module: nn.Module) -> str | None:
    """Says in words what foreign code the module itself runs, if any."""
    if foreign_hooks(module):
        return "has a forward hook"
    if not _has_stock_forward(module):
        return "has a replaced forward"
    # Functions that a kernel can replace, such as RoPE, are modules that `named_modules` does not list.
    for name, function in getattr(module, "_kernel_funcs", {}).items():
        if not _has_stock_forward(function):
            return f"has a replaced {name}"
    for code in (type(module), type(module).forward):
        if not _is_from(code, "torch.nn.", "transformers.", Int8Linear.__module__):
            return f"is a {type(module).__name__} with code from {code.__module__}"
    if isinstance(module, PreTrainedModel):
        name = module.config._attn_implementation
        if name in ALL_ATTENTION_FUNCTIONS and not _is_from(ALL_ATTENTION_FUNCTIONS[name], "transformers."):
            return f"has the custom attention {name!r}"
    return None


def _has_stock_forward(module: nn.Module) -> bool:
    """Whether it runs its class's `forward`, or the Hub kernel that transformers puts there by default."""
    forward = vars(module).get("forward")
    if isinstance(forward, partial) and _is_from(forward.func, "accelerate.hooks"):
        forward = module._old_forward
    if forward is None:
        return True
    if getattr(forward, "__self__", None) is not module:
        return False
    return forward.__func__ is type(module).forward or forward.__func__ in _stock_kernels(module)


def _stock_kernels(module: Any) -> list[object]:
    """The `forward` of each loaded build of the module's kernel, if that is in transformers' own mapping."""
    repository = vars(module).get("_kernel_repo")
    if repository is None or not is_kernels_available():
        return []
    if repository not in tree_leaves(
        hub_kernels.get_kernel_mapping_transformers().get(module.kernel_layer_name)
    ):
        return []
    # A folder that `LOCAL_KERNELS` puts in the repository's place has no `repo_info`.
    layers = [
        getattr(kernel.module.layers, repository.layer_name, None)  # Another version may lack it.
        for kernel in import_module("kernels").get_loaded_kernels()
        if kernel.repo_info and kernel.repo_info.repo_id == repository._repo_id
    ]
    return [layer.forward for layer in layers if layer]
