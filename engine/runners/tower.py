"""The vision tower on the native kernels, where they are faster than torch's."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.activations import GELUActivation, GELUTanh, QuickGELUActivation
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from contrafuse.ops import native
from contrafuse.runners.shell import shallow

_NAME = "contrafuse_native"
_ACTIVATIONS = (GELUActivation, GELUTanh, QuickGELUActivation)


def accelerated(module: nn.Module) -> nn.Module:
    """A private copy that shares the weights. The user's tower keeps its own attention."""
    AttentionInterface.register(_NAME, _attention)
    twin: Any = shallow(module)
    for name, child in module.named_children():
        setattr(twin, name, accelerated(child))
    if type(module) is nn.Linear and module.weight.dtype == torch.bfloat16 and _matmul_pays():
        twin.forward = partial(native.linear, weight=module.weight, bias=module.bias)
    if type(module) in _ACTIVATIONS:
        twin.forward = native.tabulate(module.forward)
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


def _matmul_pays() -> bool:
    """Without instructions for bfloat16, torch's is several times slower. With them, it is a little ahead."""
    return native.instruction_sets()[0] == "avx2"


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, **options: Any
) -> Any:
    causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    special = attention_mask is not None or causal or options.get("dropout") or k.shape[1] != q.shape[1]
    if special or q.dtype not in native.DTYPES or not q.is_cpu:
        return sdpa_attention_forward(module, q, k, v, attention_mask, **options)
    return native.full_attention(q, k, v, options.get("scaling") or q.shape[-1] ** -0.5), None
