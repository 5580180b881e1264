"""Notices what a user has done to a model, between calls too."""

from collections.abc import Hashable

from torch import nn

from .alterations import foreign_hooks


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
            marks += foreign_hooks(module)
        for parameter in () if dispatched else module._parameters.values():
            if parameter is not None:
                plain = type(parameter) is nn.Parameter
                version = 0 if parameter.is_inference() else parameter._version
                marks += (id(parameter), parameter.data_ptr() if plain else 0, version)
    return marks
