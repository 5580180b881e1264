"""Launches at real models' shapes, on empty tensors, for `compile_kernels` to compile."""

from dataclasses import replace

import torch

from contrafuse.triton_kernels import Hesitation, Lens, Row, Rules, bind_step
from contrafuse.triton_kernels.decoder.attention import bind_attention
from contrafuse.triton_kernels.decoder.projection import Finish
from contrafuse.triton_kernels.decoder.rotary import Cache, bind_rotate
from contrafuse.triton_kernels.decoder.routes import Projection, candidates

KERNELS = {
    "_project",
    "_normalize",
    "_activate",
    "_rotate",
    "_mean_scores",
    "_attend",
    "_combine",
    "scan",
    "merge",
}


def projection(kind, tokens, shape, dtype, int8=False):
    def linear(outputs, inputs):
        weight = torch.empty(outputs, inputs, dtype=torch.int8 if int8 else dtype)
        return weight, None, torch.empty(outputs, dtype=dtype) if int8 else None

    stream, norm = torch.empty(tokens, shape.hidden), (torch.empty(shape.hidden, dtype=dtype), 1e-6)
    if kind in ("output", "down"):
        x = torch.empty(tokens, shape.inner if kind == "down" else shape.hidden, dtype=dtype)
        return Projection(x, None, (linear(shape.hidden, x.shape[1]),), Finish.ADD, stream)
    kv = shape.kv_heads * shape.head_dim
    sizes, finish, out = {
        "qkv": ((shape.hidden, kv, kv), Finish.STORE, norm[0].new_empty(tokens, shape.hidden + 2 * kv)),
        "gate": ((shape.inner, shape.inner), Finish.GATE, norm[0].new_empty(tokens, shape.inner)),
        "gelu": ((shape.inner, shape.inner), Finish.GELU_GATE, norm[0].new_empty(tokens, shape.inner)),
        "head": ((shape.vocabulary,), Finish.STORE, torch.empty(tokens, shape.vocabulary)),
    }[kind]
    linears = tuple(linear(size, shape.hidden) for size in sizes)
    return Projection(stream, norm, linears, finish, out)


def launch_projection(kind, tokens, shape, dtype, padded=True, int8=False):
    """Every candidate tile. Without `padded`, only those that the tokens fill."""
    bound = projection(kind, tokens, shape, dtype, int8)
    for tile in candidates(bound)[:-1]:
        if padded or tile.tokens <= tokens:
            for launch in bound.bind(tile):
                launch()


def launch_attention(tokens, shape, dtype, listed=False, edited=False, local=False):
    """`local` adds a window, tokens that see later ones, and an order of channels."""
    pool = torch.empty(shape.kv_heads, 9001, shape.head_dim, dtype=dtype)
    rows, angles = torch.empty(tokens, dtype=torch.int32), torch.empty(tokens, shape.head_dim // 2)
    cache = Cache(pool, pool, rows.new_empty(5, 777), rows, rows)
    qkv = pool.new_empty(tokens, (shape.heads + 2 * shape.kv_heads) * shape.head_dim)
    out = pool.new_empty(tokens, shape.heads * shape.head_dim)
    norm = (pool.new_empty(shape.head_dim), 1e-6) if shape.qk_norm else None
    bind_rotate(qkv, angles, angles, norm, norm, cache, rows.new_empty(shape.head_dim) if local else None)()
    edits = (cache.table, torch.empty(tokens, 2)) if edited else None
    for launch in bind_attention(
        qkv, cache, 0.1, out, rows if listed else None, edits, *((rows, 1024) if local else ())
    ):
        launch()


def launch_step(shape, dtype, layers=9, keywords=Hesitation.keyword_k, dense=False, int8=False):
    """HTDC's step on the fused runner's float32 logits and states. Without layers, a plain contrast's."""
    with torch.device("cpu"):  # Meta tensors all start at 0, and the step refuses tensors that overlap.
        logits, head = (
            torch.empty(3, shape.vocabulary),
            torch.empty(shape.vocabulary, shape.hidden, dtype=dtype),
        )
        lens = Lens(torch.empty(layers, 3, shape.hidden), head, norm_weight=head[0]) if layers else None
        if int8:
            lens = replace(
                lens, head=torch.empty_like(head, dtype=torch.int8), head_scale=logits[0].to(dtype)
            )
        row = Row(
            0,
            ((1, 0.5), (2, 0.5)),
            200,
            trigger=lens and Hesitation(tuple(range(layers)), keyword_k=keywords),
        )
        scores = torch.empty(1, shape.vocabulary) if dense else None
        bind_step(logits, logits, Rules([row], logits.device), lens, scores, torch.empty(1, 7))()
