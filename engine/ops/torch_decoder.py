"""The decoder ops in plain torch: their definition, the portable backend and the others' oracle.

On a GPU, decoding with these is bound by the host's time for each call, so they make few.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from .contract import Attention, Edits, Linear, Norm, Packing, Span
from .torch_edit import gain_bias

# On Hopper torch would put cuDNN first, which builds a plan for every new context length.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_GATHERED = 16_384  # slots copied out of the pool at a time


def normalize(x: Tensor, norm: Norm) -> Tensor:
    """In float32."""
    return F.rms_norm(x.float(), norm.weight.shape, eps=norm.eps) * norm.weight


def project(x: Tensor, linear: Linear) -> Tensor:
    weight, bias, scale = linear
    return F.linear(x, weight if scale is None else weight * scale[:, None], bias)


def norm_project(stream: Tensor, norm: Norm, linears: Sequence[Linear], out: Tensor) -> None:
    hidden = normalize(stream, norm).to(linears[0].dtype)
    torch.cat([project(hidden, linear) for linear in linears], dim=1, out=out)


def project_add(x: Tensor, linear: Linear, stream: Tensor) -> None:
    stream += project(x, linear)


def norm_gate(stream: Tensor, norm: Norm, gate: Linear, up: Linear, out: Tensor, gelu: bool = False) -> None:
    hidden = normalize(stream, norm).to(out.dtype)
    gates = project(hidden, gate)
    torch.mul(F.gelu(gates, approximate="tanh") if gelu else F.silu(gates), project(hidden, up), out=out)


def norm_add(update: Tensor, norm: Norm, stream: Tensor) -> None:
    stream += normalize(update, norm)
    update.zero_()


def visible(packing: Packing, attention: Attention, tokens: slice, keys: range) -> Tensor:
    """Returns bool [tokens, keys]: which of its branch's keys each of these packed tokens attends to."""
    own, index = (
        packing.indices[tokens, None],
        torch.arange(keys.start, keys.stop, device=packing.rows.device),
    )
    seen = index <= (own if packing.last is None else packing.last[tokens, None])
    return seen & (index > own - attention.window) if attention.window else seen


def attend(qkv: Tensor, packing: Packing, attention: Attention, out: Tensor) -> None:
    _attend_rotated(_rotate_and_store(qkv, packing, attention), packing, attention, out)


def attend_edited(qkv: Tensor, packing: Packing, attention: Attention, edits: Edits, out: Tensor) -> None:
    q = _rotate_and_store(qkv, packing, attention)
    qkv[:, : out.shape[1]] = q.flatten(1)
    if sum(span.fresh for span in packing.edited.values()) < len(qkv):
        _attend_rotated(q, packing, attention, out)
    for token, span in packing.edited.items():
        images = edits.images[span.row, : span.cached + span.fresh] != 0
        mean_gain, own_gain = edits.gains[token : token + span.fresh].T[..., None] * images
        bias = partial(gain_bias, mean_gain=mean_gain, own_gain=own_gain)
        attend_biased(qkv, token, span, packing, attention, bias, out)


def attend_biased(
    qkv: Tensor,
    token: int,
    span: Span,
    packing: Packing,
    attention: Attention,
    bias: Callable[[Tensor], Tensor],
    out: Tensor,
) -> None:
    """Attends in float32 for the span that starts at this packed token, whose q in qkv is rotated.

    `bias` takes the scores [heads, tokens, keys], and returns what to add to them.
    """
    tokens, length = slice(token, token + span.fresh), span.cached + span.fresh
    slots = packing.table[span.row, :length]
    k, v = (pool.index_select(1, slots).float() for pool in (attention.keys, attention.values))
    kv_heads, _, head_dim = k.shape
    q = qkv[tokens, : out.shape[1]].unflatten(1, (-1, head_dim)).transpose(0, 1).float()
    scores = (q.reshape(kv_heads, -1, head_dim) @ k.mT).view(len(q), -1, length) * attention.scale
    scores += bias(scores)
    if span.fresh > 1 or attention.window:
        scores.masked_fill_(~visible(packing, attention, tokens, range(length)), -torch.inf)
    mixed = scores.softmax(-1).view(kv_heads, -1, length) @ v
    out[tokens] = mixed.view(q.shape).transpose(0, 1).flatten(1)


def _rotate_and_store(qkv: Tensor, packing: Packing, attention: Attention) -> Tensor:
    """Stores every token's k and v, and returns the rotated q [T, heads, head_dim]."""
    kv_heads, _, head_dim = attention.keys.shape
    qk, v = qkv.view(len(qkv), -1, head_dim).tensor_split([-kv_heads], dim=1)
    if attention.order is not None:
        qk = qk.index_select(2, attention.order)
    if attention.q_norm or attention.k_norm:
        pairs = zip(qk.tensor_split([-kv_heads], dim=1), (attention.q_norm, attention.k_norm), strict=True)
        qk = torch.cat([normalize(x, norm) if norm else x for x, norm in pairs], dim=1)
    q, k = _rotate(qk, packing).to(qkv.dtype).tensor_split([-kv_heads], dim=1)
    slots = packing.table[packing.rows, packing.indices]
    attention.keys[:, slots] = k.transpose(0, 1)
    attention.values[:, slots] = v.transpose(0, 1)
    return q


def _attend_rotated(q: Tensor, packing: Packing, attention: Attention, out: Tensor) -> None:
    decoding = 1 < len(packing.spans) == len(q)
    (_attend_tokens if decoding else attend_spans)(q, packing, attention, out)


def attend_spans(q: Tensor, packing: Packing, attention: Attention, out: Tensor) -> None:
    """Attention of rotated q [T, heads, head_dim] over the pool, a branch at a time, on torch's kernels."""
    start = 0
    with sdpa_kernel(_KERNELS):
        for row, cached, fresh in packing.spans:
            first = max(0, cached + 1 - (attention.window or cached + 1))
            slots, mask = packing.table[row, first : cached + fresh], None
            if fresh > 1 and (
                packing.last is not None or cached + fresh > (attention.window or cached + fresh)
            ):
                mask = visible(packing, attention, slice(start, start + fresh), range(first, cached + fresh))
            elif cached and fresh > 1:  # `is_causal` aligns the mask top-left, which would hide a cache.
                mask = causal_lower_right(fresh, cached + fresh)
            mixed = F.scaled_dot_product_attention(
                q[None, start : start + fresh].transpose(1, 2),
                attention.keys.index_select(1, slots)[None],
                attention.values.index_select(1, slots)[None],
                attn_mask=mask,
                is_causal=not cached and mask is None,
                scale=attention.scale,
                enable_gqa=True,
            )
            out[start : start + fresh] = mixed[0].transpose(0, 1).flatten(1)
            start += fresh


def _attend_tokens(q: Tensor, packing: Packing, attention: Attention, out: Tensor) -> None:
    """The same where every span is one token, for many branches at a time."""
    longest = 1 + max(span.cached for span in packing.spans)
    seen = visible(packing, attention, slice(None), range(longest))
    slots = packing.table[packing.rows, :longest]
    slots = torch.where(seen, slots, slots[:, :1])  # a masked slot must still hold numbers
    grouped = q.unflatten(1, (len(attention.keys), -1))  # a KV head's query heads stand as its query tokens
    size = max(_GATHERED // longest, 1)
    with sdpa_kernel(_KERNELS):
        for some in (slice(start, start + size) for start in range(0, len(q), size)):
            k, v = (pool[:, slots[some]].transpose(0, 1) for pool in (attention.keys, attention.values))
            mixed = F.scaled_dot_product_attention(
                grouped[some], k, v, seen[some, None, None], scale=attention.scale
            )
            out[some] = mixed.flatten(1)


def _rotate(x: Tensor, packing: Packing) -> Tensor:
    """In float32."""
    low, high = x.chunk(2, dim=-1)
    cos, sin = packing.cos[:, None], packing.sin[:, None]
    return torch.cat([(low * cos).addcmul_(high, sin, value=-1), (high * cos).addcmul_(low, sin)], dim=-1)
