"""The ops as Triton kernels, with cuBLAS where it measures faster and FlashAttention for prefills."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import accumulate

import torch
from torch import Tensor

from contrafuse.triton_kernels import bind_step
from contrafuse.triton_kernels.decoder.attention import bind_attention
from contrafuse.triton_kernels.decoder.pointwise import bind_normalize
from contrafuse.triton_kernels.decoder.projection import DOT_TOKENS, MAX_WEIGHTS, Finish, Tile
from contrafuse.triton_kernels.decoder.rotary import Cache, bind_rotate
from contrafuse.triton_kernels.decoder.routes import Projection, Route, fastest, in_order

from . import checks, flash
from .contract import STATIC_TOKENS, Attention, Backend, Edits, Launch, Linear, Norm, Packing, Span

SHORT_SPAN = 64
"""Within a prefill, spans of up to this many tokens share one split-KV launch, which gathers nothing."""


def backend(choose: Callable[[Projection], Route]) -> Backend:
    """The backend whose projections of up to `STATIC_TOKENS` tokens take the route that `choose` names."""

    def bind(projection: Projection) -> Launch:
        fusable = len(projection.x) <= STATIC_TOKENS and len(projection.linears) <= MAX_WEIGHTS
        return in_order(projection.bind(choose(projection) if fusable else "library"), projection.x.device)

    def norm_project(stream: Tensor, norm: Norm, linears: Sequence[Linear], out: Tensor) -> Launch:
        checks.check_norm_project(stream, norm, linears, out)
        return bind(Projection(stream, norm, tuple(linears), Finish.STORE, out))

    def project_add(x: Tensor, linear: Linear, stream: Tensor) -> Launch:
        checks.check_project_add(x, linear, stream)
        return bind(Projection(x, None, (linear,), Finish.ADD, stream))

    def norm_gate(
        finish: Finish, stream: Tensor, norm: Norm, gate: Linear, up: Linear, out: Tensor
    ) -> Launch:
        checks.check_norm_gate(stream, norm, gate, up, out)
        return bind(Projection(stream, norm, (gate, up), finish, out))

    silu, gelu = partial(norm_gate, Finish.GATE), partial(norm_gate, Finish.GELU_GATE)
    ops = norm_project, _attend, _attend_edited, project_add, silu, bind_step, gelu, _norm_add
    return Backend("triton", *ops, capturable=True, token_cost=0.04)


def _norm_add(update: Tensor, norm: Norm, stream: Tensor) -> Launch:
    checks.check_norm_add(update, norm, stream)
    return in_order([bind_normalize(update, *norm, stream, add=True)], stream.device)


def _default_route(projection: Projection) -> Route:
    if projection.x.is_cuda:
        return fastest(projection)
    # The interpreter's time goes by the number of programs and hardly by their size.
    return Tile(1, 512, 128) if len(projection.x) == 1 else Tile(4 * DOT_TOKENS, 512, 128)


def _attend(qkv: Tensor, packing: Packing, attention: Attention, out: Tensor) -> Launch:
    checks.check_attend(qkv, packing, attention, out)
    return _attention(qkv, packing, attention, None, out)


def _attend_edited(qkv: Tensor, packing: Packing, attention: Attention, edits: Edits, out: Tensor) -> Launch:
    checks.check_attend_edited(qkv, packing, attention, edits, out)
    return _attention(qkv, packing, attention, edits, out)


def _attention(
    qkv: Tensor, packing: Packing, attention: Attention, edits: Edits | None, out: Tensor
) -> Launch:
    cache = Cache(attention.keys, attention.values, packing.table, packing.rows, packing.indices)
    # A launch of its own, because a token may attend to a slot that another token writes in this pass.
    rotate = bind_rotate(
        qkv, packing.cos, packing.sin, attention.q_norm, attention.k_norm, cache, attention.order
    )
    split_kv = partial(
        bind_attention, qkv, cache, attention.scale, out, last=packing.last, window=attention.window
    )
    if len(qkv) <= STATIC_TOKENS:
        return in_order([rotate, *split_kv(edits=edits)], qkv.device)
    return in_order([rotate, partial(_prefill, qkv, packing, attention, edits, split_kv, out)], qkv.device)


def _prefill(
    qkv: Tensor,
    packing: Packing,
    attention: Attention,
    edits: Edits | None,
    split_kv: Callable[..., list[Launch]],
    out: Tensor,
) -> None:
    long_spans, short_tokens = _sort_spans(tuple(packing.spans), qkv.device)
    if len(short_tokens):
        for launch in split_kv(short_tokens):
            launch()
    q = qkv[:, : out.shape[1]].unflatten(1, (-1, attention.keys.shape[2]))
    for tokens, span in long_spans:
        last = None if packing.last is None else packing.last[tokens]
        own = replace(packing, indices=packing.indices[tokens], last=last)
        flash.attend_span(q[tokens], span, own, attention, out[tokens])
    if edits and packing.edited:  # FlashAttention takes no bias, so these few tokens attend again.
        edited = _tokens_of(tuple(packing.edited.items()), qkv.device)
        for launch in split_kv(edited, edits):
            launch()


@lru_cache(maxsize=1)  # every layer of a pass asks the same, and the copy to the device waits for it
def _sort_spans(spans: tuple[Span, ...], device: torch.device) -> tuple[list[tuple[slice, Span]], Tensor]:
    """The long spans with their places in the pass, and the tokens of all the others."""
    long_spans, short_tokens = [], list[int]()
    for span, end in zip(spans, accumulate(span.fresh for span in spans), strict=True):
        if span.fresh > SHORT_SPAN:
            long_spans.append((slice(end - span.fresh, end), span))
        else:
            short_tokens += range(end - span.fresh, end)
    return long_spans, torch.tensor(short_tokens, dtype=torch.int32, device=device)


@lru_cache(maxsize=1)
def _tokens_of(spans: tuple[tuple[int, Span], ...], device: torch.device) -> Tensor:
    tokens = [first + at for first, span in spans for at in range(span.fresh)]
    return torch.tensor(tokens, dtype=torch.int32, device=device)


BACKEND = backend(_default_route)
