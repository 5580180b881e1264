"""Prefill attention on FlashAttention: the `flash-attn` package where it runs, torch's kernel otherwise."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from importlib import import_module

import torch
from torch import Tensor

from .contract import Attention, Packing, Span
from .torch_decoder import attend_spans


def attend_span(q: Tensor, span: Span, packing: Packing, attention: Attention, out: Tensor) -> None:
    """Attention of one span's rotated q [fresh, heads, head_dim]. The packing starts at its first token."""
    flash_attn_func = _package() if _supported(q) and packing.last is None and not attention.window else None
    if flash_attn_func is None:
        attend_spans(q, replace(packing, spans=[span]), attention, out)
        return
    # The package pages in blocks of 256 slots, so the branch is gathered. Its mask aligns bottom-right.
    slots = packing.table[span.row, : span.cached + span.fresh]
    k, v = (pool.index_select(1, slots).transpose(0, 1)[None] for pool in (attention.keys, attention.values))
    out.copy_(flash_attn_func(q[None], k, v, softmax_scale=attention.scale, causal=True)[0].flatten(1))


def _supported(q: Tensor) -> bool:
    return (
        q.is_cuda
        and q.dtype != torch.float32
        and q.shape[-1] <= 256
        and torch.cuda.get_device_capability(q.device) >= (8, 0)
    )


@cache
def _package() -> Callable[..., Tensor] | None:
    try:
        # FlashAttention 4 alone installs a `flash_attn` namespace without this function.
        return getattr(import_module("flash_attn"), "flash_attn_func", None)
    except Exception:  # A build for another torch or CUDA fails in many ways, and all mean "absent".
        return None
