"""Bind-time argument checks of the decoder ops, for backends that hand raw pointers to a kernel.

Each takes its op's arguments and raises a `ValueError` that names the first one to break the contract.
"""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from .contract import Attention, Edits, Linear, Norm, Packing

MODEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def check_norm_project(stream: Tensor, norm: Norm, linears: Sequence[Linear], out: Tensor) -> None:
    if not linears:
        raise ValueError("linears is empty; give at least one")
    op = _Op.of("linears[0]", linears[0])
    tokens, hidden = op.expect("stream", stream, (None, None), torch.float32)
    op.norm("norm", norm, hidden)
    outputs = sum(op.linear(f"linears[{i}]", linear, None, hidden) for i, linear in enumerate(linears))
    op.expect("out", out, (tokens, outputs), op.dtype, torch.float32)


def check_linear(x: Tensor, linear: Linear) -> None:
    _Op.of("linear", linear).product(x, linear)


def check_project_add(x: Tensor, linear: Linear, stream: Tensor) -> None:
    op = _Op.of("linear", linear)
    op.expect("stream", stream, op.product(x, linear), torch.float32)


def check_norm_gate(stream: Tensor, norm: Norm, gate: Linear, up: Linear, out: Tensor) -> None:
    op = _Op.of("gate", gate)
    tokens, hidden = op.expect("stream", stream, (None, None), torch.float32)
    op.norm("norm", norm, hidden)
    inner = op.linear("gate", gate, None, hidden)
    op.linear("up", up, inner, hidden)
    op.expect("out", out, (tokens, inner), op.dtype)


def check_norm_add(update: Tensor, norm: Norm, stream: Tensor) -> None:
    op = _Op("norm.weight", norm.weight)
    tokens, hidden = op.expect("update", update, (None, None), torch.float32)
    op.norm("norm", norm, hidden)
    op.expect("stream", stream, (tokens, hidden), torch.float32)


def check_attend(qkv: Tensor, packing: Packing, attention: Attention, out: Tensor) -> None:
    op = _Op("attention.keys", attention.keys)
    kv_heads, slots, head_dim = op.expect("attention.keys", attention.keys, (None, None, None), op.dtype)
    op.expect("attention.values", attention.values, (kv_heads, slots, head_dim), op.dtype)
    if head_dim % 2:
        raise ValueError(f"attention.keys has head_dim {head_dim}; the rotation needs an even one")
    tokens, width = op.expect("out", out, (None, None), op.dtype)
    if width % (kv_heads * head_dim):
        raise ValueError(f"out is {width} wide; give a multiple of {kv_heads} KV heads of {head_dim}")
    op.expect("qkv", qkv, (tokens, width + 2 * kv_heads * head_dim), op.dtype)
    op.expect("packing.table", packing.table, (None, None), torch.int32)
    op.expect("packing.rows", packing.rows, (tokens,), torch.int32)
    op.expect("packing.indices", packing.indices, (tokens,), torch.int32)
    op.expect("packing.cos", packing.cos, (tokens, head_dim // 2), torch.float32)
    op.expect("packing.sin", packing.sin, (tokens, head_dim // 2), torch.float32)
    for name, norm in (("attention.q_norm", attention.q_norm), ("attention.k_norm", attention.k_norm)):
        if norm is not None:
            op.norm(name, norm, head_dim)
    if packing.last is not None:
        op.expect("packing.last", packing.last, (tokens,), torch.int32)
    if attention.order is not None:
        op.expect("attention.order", attention.order, (head_dim,), torch.int32)
    if attention.window is not None and attention.window < 1:
        raise ValueError(f"attention.window is {attention.window}; give 1 or more, or None")


def check_attend_edited(
    qkv: Tensor, packing: Packing, attention: Attention, edits: Edits, out: Tensor
) -> None:
    check_attend(qkv, packing, attention, out)
    op = _Op("attention.keys", attention.keys)
    op.expect("edits.images", edits.images, tuple(packing.table.shape), torch.int32)
    op.expect("edits.gains", edits.gains, (len(qkv), 2), torch.float32)
    if not attention.scale > 0:
        raise ValueError(f"attention.scale is {attention.scale}; an edit needs a positive one")


class _Op:
    """Takes the model's dtype and device from one tensor, and holds an op's other tensors to them."""

    def __init__(self, name: str, first: Tensor, int8: bool = False) -> None:
        if first.dtype not in MODEL_DTYPES:
            raise ValueError(f"{name} is {first.dtype}; give float32, bfloat16 or float16")
        self.dtype, self.device, self.int8 = first.dtype, first.device, int8

    @classmethod
    def of(cls, name: str, first: Linear) -> Self:
        if first.scale is None:
            return cls(f"{name}.weight", first.weight)
        return cls(f"{name}.scale", first.scale, int8=True)

    def expect(self, name: str, x: Tensor, shape: tuple[int | None, ...], *dtypes: torch.dtype) -> torch.Size:
        """Returns the shape of `x`. None in `shape` stands for any size but 0."""
        sizes = x.shape
        if len(sizes) != len(shape) or any(
            not size or want not in (None, size) for size, want in zip(sizes, shape, strict=True)
        ):
            wanted = ", ".join("1 or more" if size is None else str(size) for size in shape)
            raise ValueError(f"{name} has shape {list(sizes)}; give [{wanted}]")
        if x.dtype not in dtypes:
            raise ValueError(f"{name} is {x.dtype}; give {' or '.join(map(str, dict.fromkeys(dtypes)))}")
        if x.device != self.device:
            raise ValueError(f"{name} is on {x.device}; move it to {self.device}, where the model is")
        if not x.is_contiguous():
            raise ValueError(f"{name} has strides {x.stride()}; give a contiguous tensor")
        return sizes

    def norm(self, name: str, norm: Norm, size: int) -> None:
        self.expect(f"{name}.weight", norm.weight, (size,), self.dtype)

    def product(self, x: Tensor, linear: Linear) -> tuple[int, int]:
        """Returns the shape of linear(x)."""
        tokens, inputs = self.expect("x", x, (None, None), self.dtype)
        return tokens, self.linear("linear", linear, None, inputs)

    def linear(self, name: str, linear: Linear, outputs: int | None, inputs: int) -> int:
        """Returns its number of outputs."""
        if (linear.scale is not None) != self.int8:
            raise ValueError(f"{name}.scale must be given for all of an op's linears, or for none")
        stored = torch.int8 if self.int8 else self.dtype
        outputs, _ = self.expect(f"{name}.weight", linear.weight, (outputs, inputs), stored)
        if linear.scale is not None:
            self.expect(f"{name}.scale", linear.scale, (outputs,), self.dtype)
        if linear.bias is not None:
            self.expect(f"{name}.bias", linear.bias, (outputs,), self.dtype)
        return outputs
