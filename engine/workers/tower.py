"""The vision tower and a transformers decoder on a backend's ops, where those are faster than torch's."""

import copy
import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.activations import GELUTanh, QuickGELUActivation
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_layers import GradientCheckpointingLayer

from ..ops.contract import GELU, Linear, TowerLinear, TowerOps
from .int8 import Int8Linear, linear_of
from .model_view import shallow

_NAME = "contrafuse_tower"
_STEP_TOKENS = 32
_ACTIVATIONS = {GELUTanh: GELU, QuickGELUActivation: (1.702, 0.0)}


def accelerated(module: nn.Module, ops: TowerOps) -> nn.Module:
    """Returns a private copy that shares the weights. The user's tower keeps its own attention."""
    twin: Any = shallow(module)
    for name, child in module.named_children():
        setattr(twin, name, accelerated(child, ops))
    if _is_dense_linear(module) and (op := ops.linears.get((linear := linear_of(module)).weight.dtype)):
        twin.forward = partial(_linear, op, linear, module)
    elif type(module) in _ACTIVATIONS:
        twin.forward = partial(_activate, ops, module)
    elif isinstance(module, GradientCheckpointingLayer):
        twin.register_forward_pre_hook(_token_major)
    elif _dispatches_to_sdpa(module):
        # Only the attention modules change their config, so masks are still made as SDPA wants them.
        AttentionInterface.register(_NAME, _attention)
        twin.config, twin.tower_ops = copy.copy(module.config), ops
        twin.config._attn_implementation_internal = _NAME
    return twin  # type: ignore[no-any-return]


def project_steps(module: Any, ops: TowerOps) -> None:
    """Makes a private module's linears, and private copies of its descendants', use `ops.project`."""
    for name, child in list(module.named_children()):
        setattr(module, name, twin := shallow(child))
        project_steps(twin, ops)
    if _is_dense_linear(module) and (linear := linear_of(module)).weight.dtype in ops.dtypes:
        module.forward = partial(_step_linear, ops.project, linear, shallow(module))


def _step_linear(op: TowerLinear, linear: Linear, module: Any, x: Tensor) -> Tensor:
    is_step = 0 < x.numel() <= _STEP_TOKENS * x.shape[-1] and not torch.is_autocast_enabled("cpu")
    return _linear(op, linear, module, x) if is_step else module.forward(x)


def _is_dense_linear(module: nn.Module) -> bool:
    dense = (type(p.data) is Tensor and p.is_contiguous() for p in module.parameters())
    return type(module) in (nn.Linear, Int8Linear) and all(dense)


def _dispatches_to_sdpa(module: nn.Module) -> bool:
    """Returns whether the module looks its attention up in transformers' interface, and finds SDPA."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    implementation = getattr(getattr(module, "config", None), "_attn_implementation", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names and implementation == "sdpa"


def _token_major(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """A patch convolution's output is channel-major, and every residual sum after it would inherit that."""
    is_states = bool(inputs) and isinstance(inputs[0], Tensor)
    return (inputs[0].contiguous(), *inputs[1:]) if is_states else inputs


def _linear(op: TowerLinear, linear: Linear, module: Any, x: Tensor) -> Tensor:
    """The dtypes differ under autocast, which only torch's own knows."""
    return op(x, linear) if x.dtype == linear.dtype else module.forward(x)


def _activate(ops: TowerOps, module: Any, x: Tensor) -> Tensor:
    return ops.activate(x, *_ACTIVATIONS[type(module)]) if x.dtype in ops.dtypes else module.forward(x)


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, **options: Any
) -> Any:
    ops: TowerOps = module.tower_ops
    causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    special = attention_mask is not None or causal or options.get("dropout") or k.shape[1] != q.shape[1]
    if special or q.dtype not in ops.dtypes or not q.is_cpu:
        return sdpa_attention_forward(module, q, k, v, attention_mask, **options)
    return ops.attend(q, k, v, options.get("scaling") or q.shape[-1] ** -0.5), None
