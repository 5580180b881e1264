"""The C++ ops in `csrc/` as a backend. Importing this raises ImportError if they were not built.

Tensors cross over as NumPy views. A view keeps its memory alive and makes torch refuse to `resize_` it, so a
launch needs no checks of its own.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch  # before `_cpu`, which then finds torch's OpenMP runtime loaded and shares its threads
from torch import Tensor

from .. import _cpu
from ..rules import Lens, Rules
from ..rules.checks import check_step
from . import checks, torch_decoder
from .contract import Attention, Backend, Edits, Launch, Linear, Norm, Packing, Region, TowerLinear, TowerOps
from .torch_checksum import keys_on

DTYPES = (torch.float32, torch.bfloat16)
"""Of the models that the decoder ops, `full_attention`, `project` and `activate` take."""


def instruction_sets() -> list[str]:
    """Those of "avx512bf16", "avx512", "avx2" and "portable" that this processor can run, best first."""
    return _cpu.instruction_sets()


def backend(instruction_set: str | None = None) -> Backend:
    """The ops on one instruction set: by default the best."""
    chosen = _choose(instruction_set)
    invariant = _backend(_Form(chosen, invariant=True))
    return replace(
        _backend(_Form(chosen)),
        invariant=invariant,
        invariant_tokens=13,
        token_cost={"avx2": 0.2, "portable": 0.5}.get(chosen, 0.1),
        tower=_tower_ops(chosen),
    )


def full_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, instruction_set: str | None = None
) -> Tensor:
    """softmax(scale · q · kᵀ) · v without a mask or gradients, as [batch, tokens, heads, head_dim].

    The inputs are [batch, heads, tokens, head_dim], with any strides but the last, which is 1.
    """
    _check_dtype("q", q)
    for name, x, like in (("q", q, q), ("k", k, k), ("v", v, k)):
        if x.ndim != 4 or not x.numel() or x.shape != (*q.shape[:2], like.shape[2], q.shape[3]):
            raise ValueError(
                f"{name} has shape {list(x.shape)}; give [batch, heads, tokens, head_dim] with no empty "
                "axis, the same for k and v, and the same as q's but for the tokens"
            )
        if x.dtype != q.dtype:
            raise ValueError(f"{name} is {x.dtype}; give {q.dtype}, as q is")
        if x.stride(3) != 1 and x.shape[3] > 1:
            raise ValueError(f"{name} has strides {x.stride()}; the last must be 1")
    out = q.new_empty(q.shape[0], q.shape[2], q.shape[1], q.shape[3])
    operands = _views(q, k, v, scale, out.transpose(1, 2))
    _cpu.bind("full_attention", _choose(instruction_set), torch.get_num_threads, operands)()
    return out


def project(x: Tensor, linear: Linear, instruction_set: str | None = None) -> Tensor:
    """linear(x) without gradients, for x of any number of axes."""
    rows = x[None].flatten(0, -2).contiguous() if x.ndim else x
    checks.check_linear(rows, linear)
    out = rows.new_empty(len(rows), len(linear.weight))
    _project(_Form(_choose(instruction_set)), "store", rows, None, [linear], out)()
    return out.view(*x.shape[:-1], -1)


def activate(x: Tensor, linear: float, cubic: float, instruction_set: str | None = None) -> Tensor:
    """x · sigmoid(linear · x + cubic · x³) without gradients, rounded once."""
    _check_dtype("x", x)
    out = x.new_empty(x.shape)
    if x.numel():
        rows = (-1, *x.shape[-1:]) if x.ndim else (1, 1)
        operands = _views(x.contiguous().view(rows), linear, cubic, out.view(rows))
        _cpu.bind("activate", _choose(instruction_set), torch.get_num_threads, operands)()
    return out


def checksum(regions: Sequence[Region], instruction_set: str | None = None) -> Tensor:
    """`torch_checksum.checksum` at the speed of memory. It takes no views, so tensors stay resizable."""
    for region in regions:
        if region.storage.device != _CPU:
            raise ValueError(f"a region is on {region.storage.device}; the native ops need it on the CPU")
    out = torch.empty(len(regions), dtype=torch.int64, device=_CPU)
    operands = _views([region[1:] for region in regions], keys_on(_CPU), out)
    _cpu.bind("checksum", _choose(instruction_set), torch.get_num_threads, operands)()
    return out


class _Form(NamedTuple):
    """Which kernels the decoder ops run on."""

    isa: str
    invariant: bool = False


def _backend(form: _Form) -> Backend:
    return Backend(
        "native",
        norm_project=partial(_norm_project, form),
        attend=partial(_attend, form),
        attend_edited=partial(_attend_edited, form),
        project_add=partial(_project_add, form),
        norm_gate=partial(_norm_gate, form, "silu"),
        norm_gate_gelu=partial(_norm_gate, form, "gelu"),
        norm_add=_norm_add,
        step=partial(_step, form.isa),
    )


def _tower_ops(isa: str) -> TowerOps:
    linears: dict[torch.dtype, TowerLinear] = {}
    if isa != "portable" and torch.backends.mkldnn.is_available():
        linears[torch.float32] = _onednn_linear
    # Without instructions for bfloat16, torch's is several times slower. With them, it is a little ahead.
    if isa not in ("portable", "avx512bf16"):
        linears[torch.bfloat16] = partial(project, instruction_set=isa)
    amx = torch.cpu.get_capabilities().get("amx_bf16")
    if isa != "portable" and not amx:
        linears[torch.int8] = partial(project, instruction_set=isa)
    return TowerOps(
        DTYPES,
        linears,
        project=partial(project, instruction_set=isa),
        attend=partial(full_attention, instruction_set=isa),
        activate=partial(activate, instruction_set=isa),
        # One tile's activations stay in cache. Only AMX gains more from a longer product.
        tiles_together=None if amx else 1,
    )


def _onednn_linear(x: Tensor, linear: Linear) -> Tensor:
    """In float32 torch would call MKL, which is a tenth slower on AMD processors."""
    return torch.ops.mkldnn._linear_pointwise(x, linear.weight, linear.bias, "none", [], "")  # type: ignore[no-any-return]


def _norm_project(form: _Form, stream: Tensor, norm: Norm, linears: Sequence[Linear], out: Tensor) -> Launch:
    checks.check_norm_project(stream, norm, linears, out)
    return _project(form, "store", stream, norm, linears, out)


def _project_add(form: _Form, x: Tensor, linear: Linear, stream: Tensor) -> Launch:
    checks.check_project_add(x, linear, stream)
    return _project(form, "add", x, None, [linear], stream)


def _norm_gate(
    form: _Form, activation: str, stream: Tensor, norm: Norm, gate: Linear, up: Linear, out: Tensor
) -> Launch:
    checks.check_norm_gate(stream, norm, gate, up, out)
    return _project(form, activation, stream, norm, [gate, up], out)


def _norm_add(update: Tensor, norm: Norm, stream: Tensor) -> Launch:
    """It reads no matrix, so torch's time for it is lost beside the projections'."""
    checks.check_norm_add(update, norm, stream)
    return partial(torch_decoder.norm_add, update, norm, stream)


def _project(
    form: _Form, finish: str, x: Tensor, norm: Norm | None, linears: Sequence[Linear], out: Tensor
) -> Launch:
    _check_dtype("the weight", linears[0])
    parameters = _views(*(parameter for linear in linears for parameter in linear))
    operands = _views(finish, x, *(norm or _NO_NORM), parameters, out, form.invariant)
    return _cpu.bind("project", form.isa, torch.get_num_threads, operands)


def _attend(form: _Form, qkv: Tensor, packing: Packing, attention: Attention, out: Tensor) -> Launch:
    checks.check_attend(qkv, packing, attention, out)
    return _attention(form, qkv, packing, attention, None, out)


def _attend_edited(
    form: _Form, qkv: Tensor, packing: Packing, attention: Attention, edits: Edits, out: Tensor
) -> Launch:
    checks.check_attend_edited(qkv, packing, attention, edits, out)
    return _attention(form, qkv, packing, attention, edits, out)


def _attention(
    form: _Form, qkv: Tensor, packing: Packing, attention: Attention, edits: Edits | None, out: Tensor
) -> Launch:
    keys, values, scale, q_norm, k_norm, window, order = attention
    _check_dtype("attention.keys", keys)
    places = (packing.table, packing.rows, packing.indices, packing.cos, packing.sin)
    reach = packing.last, window or 0, order
    norms = (*(q_norm or _NO_NORM), *(k_norm or _NO_NORM))
    operands = _views(
        qkv, *places, keys, values, scale, *norms, *(edits or (None, None)), out, form.invariant, *reach
    )
    return _cpu.bind("attend", form.isa, torch.get_num_threads, operands)


def _step(
    isa: str,
    main: Tensor,
    others: Tensor,
    rules: Rules,
    lens: Lens | None,
    scores: Tensor | None,
    record: Tensor,
) -> Launch:
    check_step(main, others, rules, lens, scores, record)
    reader: tuple[object, ...] = (None, None, None, None, *_NO_NORM)
    if lens is not None and rules.extent.layers:
        reader = (lens.states, lens.head, lens.head_bias, lens.head_scale, lens.norm_weight, lens.norm_eps)
    operands = _views(main, others, rules.table, rules.layers_at, *reader, scores, record)
    return _cpu.bind("step", isa, torch.get_num_threads, operands)


_NO_NORM = (None, 0.0)
_CPU = torch.device("cpu")


def _choose(instruction_set: str | None) -> str:
    available = instruction_sets()
    if instruction_set not in (None, *available):
        raise ValueError(f"this processor cannot run {instruction_set!r}; choose from {', '.join(available)}")
    return instruction_set or available[0]


def _check_dtype(name: str, x: Tensor | Linear) -> None:
    if x.dtype not in DTYPES:
        raise ValueError(f"{name} is {x.dtype}; use bfloat16 or float32, or the torch backend")


def _views(*operands: object) -> tuple[object, ...]:
    return tuple(_view(x) if isinstance(x, Tensor) else x for x in operands)


def _view(x: Tensor) -> object:
    if not x.is_cpu:
        raise ValueError(f"a tensor is on {x.device}; the native ops need it on the CPU")
    # NumPy has no bfloat16, so the module reads int16 as that.
    return (x.view(torch.int16) if x.dtype == torch.bfloat16 else x.detach()).numpy()
