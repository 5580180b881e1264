"""The vision tower on the native kernels and oneDNN, where they are faster than torch's defaults."""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.activations import GELUTanh, QuickGELUActivation
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ..ops import native
from .model_view import shallow

_NAME = "contrafuse_native"
_TANH = 2 * math.sqrt(2 / math.pi)  # 1 + tanh(u) = 2 · sigmoid(2u)
_ACTIVATIONS = {GELUTanh: (_TANH, 0.044715 * _TANH), QuickGELUActivation: (1.702, 0.0)}


def accelerated(module: nn.Module) -> nn.Module:
    """A private copy that shares the weights. The user's tower keeps its own attention."""
    AttentionInterface.register(_NAME, _attention)
    twin: Any = shallow(module)
    for name, child in module.named_children():
        setattr(twin, name, accelerated(child))
    if type(module) is nn.Linear and (linear := _better_linear(module)):
        twin.forward = partial(_linear, linear, module)
    if type(module) in _ACTIVATIONS:
        twin.forward = partial(_activate, module)
    if type(module).__name__.endswith("Embeddings"):
        twin.register_forward_hook(_token_major)
    config = getattr(module, "config", None)
    # Only the attention modules change their config, so masks are still made as SDPA wants them.
    if type(module).__name__.endswith("Attention") and config and config._attn_implementation == "sdpa":
        twin.config = copy.copy(config)
        twin.config._attn_implementation_internal = _NAME
    return twin  # type: ignore[no-any-return]


def _token_major(module: nn.Module, inputs: Any, output: Any) -> Any:
    """A patch convolution's output is channel-major, and every residual sum after it would inherit that."""
    return output.contiguous() if isinstance(output, Tensor) else output


def _better_linear(module: nn.Linear) -> Callable[..., Tensor] | None:
    best, weight = native.instruction_sets()[0], module.weight
    if best == "portable" or not all(
        type(p.data) is Tensor and p.is_contiguous() for p in module.parameters()
    ):
        return None
    if weight.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        return _onednn_linear
    # Without instructions for bfloat16, torch's is several times slower. With them, it is a little ahead.
    return native.linear if weight.dtype == torch.bfloat16 and best != "avx512bf16" else None


def _linear(better: Callable[..., Tensor], module: nn.Linear, x: Tensor) -> Tensor:
    """The dtypes differ under autocast, which only torch's own knows."""
    return better(x, module.weight, module.bias) if x.dtype == module.weight.dtype else module.forward(x)


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """In float32 torch would call MKL, which is a tenth slower on AMD processors."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")  # type: ignore[no-any-return]


def _activate(module: Any, x: Tensor) -> Tensor:
    return native.activate(x, *_ACTIVATIONS[type(module)]) if x.dtype in native.DTYPES else module.forward(x)


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, **options: Any
) -> Any:
    causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    special = attention_mask is not None or causal or options.get("dropout") or k.shape[1] != q.shape[1]
    if special or q.dtype not in native.DTYPES or not q.is_cpu:
        return sdpa_attention_forward(module, q, k, v, attention_mask, **options)
    return native.full_attention(q, k, v, options.get("scaling") or q.shape[-1] ** -0.5), None
