"""What `contrafuse-bench kernels` times: each op at the shapes of real models, on seeded random values."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from contrafuse.methods.htdc import HTDC
from contrafuse.methods.tpcd import TPCD
from contrafuse.methods.vcd import VCD
from contrafuse.ops.contract import Attention, Linear, Norm, Packing, Span
from contrafuse.rules import Decision, Hesitation, Lens, Row, Rules


class Shape(NamedTuple):
    name: str
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    context: int
    qk_norm: bool = False


LLAVA = Shape("llava-1.5-7b", 4096, 11008, 32, 32, 128, 32064, context=664)
QWEN = Shape("qwen3-vl-8b", 4096, 12288, 32, 8, 128, 151936, context=664, qk_norm=True)
SMOL_256M = Shape("smolvlm-256m", 576, 1536, 9, 3, 64, 49280, context=144)
SMOL_500M = Shape("smolvlm-500m", 960, 2560, 15, 5, 64, 49280, context=144)
TINY = Shape("tiny", 64, 96, 4, 2, 16, 320, context=40, qk_norm=True)

_LENS_LAYERS = 9
# No hesitation is below 0, so this trigger always fires: the step's costliest path.
_FIRING = Hesitation(tuple(range(_LENS_LAYERS)), trigger_center=-1.0)
_ROWS = {
    "tpcd": Row(0, ((0, TPCD.alpha),), TPCD.plausible_k),
    "vcd": Row(0, ((0, VCD.alpha),), beta=VCD.beta),
    "htdc": Row(
        0,
        ((0, HTDC.lambda_v), (1, HTDC.lambda_x)),
        HTDC.plausible_k,
        hysteresis=HTDC.hysteresis,
        trigger=_FIRING,
    ),
}


@dataclass(frozen=True)
class Problem:
    arguments: tuple[object, ...]
    outputs: Sequence[Tensor]
    """What a launch writes, in pieces that each have one scale."""
    moved: int
    """The fewest bytes that a launch must read and write."""


class Values:
    """Seeded random tensors on a device, bfloat16 unless told otherwise."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.generator = device, torch.Generator(device).manual_seed(0)

    def normal(self, *shape: int, dtype: torch.dtype = torch.bfloat16, std: float = 1.0) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device).normal_(0, std, generator=self.generator)

    def stream(self, tokens: int, width: int) -> Tensor:
        return self.normal(tokens, width, dtype=torch.float32)

    def norm(self, size: int) -> Norm:
        return Norm(1 + self.normal(size, std=0.1), 1e-6)

    def linear(self, outputs: int, inputs: int) -> Linear:
        return Linear(self.normal(outputs, inputs, std=inputs**-0.5))

    def integers(self, values: Sequence[object]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)


@dataclass(frozen=True)
class Case:
    op: str
    """The field of `Backend`."""
    name: str
    make: Callable[[Values], Problem]

    def problem(self, device: torch.device) -> Problem:
        """Fresh tensors, with the same values every time."""
        return self.make(Values(device))


def cases(device: torch.device, tiny: bool = False) -> list[Case]:
    """7B models on a GPU, and on the CPU models that it can decode at a useful speed."""
    shapes = [TINY] if tiny else [LLAVA, QWEN] if device.type == "cuda" else [SMOL_256M, SMOL_500M]
    found = [
        Case("step", f"{method}, vocabulary {shape.vocabulary}", partial(_step, shape, row))
        for shape in ([TINY] if tiny else [LLAVA, QWEN])
        for method, row in _ROWS.items()
    ]
    for shape in shapes:
        # Each case costs a `torch.compile`, so only the first model takes the whole range of rows.
        for tokens in (1, 2, 64) if shape is shapes[0] else (2,):
            found += _projections(shape, tokens)
        found.append(Case("norm_project", f"{shape.name} head, 2 rows", partial(_head, shape, 2)))
        for name, fresh in {"1 branch": (1,), "2 branches": (1, 1), "catch-up of 2 × 16": (16, 16)}.items():
            found.append(Case("attend", f"{shape.name}, {name}", partial(_attend, shape, fresh)))
    return found


def _projections(shape: Shape, tokens: int) -> Iterator[Case]:
    for op, name, make in [
        ("norm_project", "qkv", partial(_qkv, shape, tokens)),
        ("project_add", "output", partial(_project_add, shape.heads * shape.head_dim, shape.hidden, tokens)),
        ("norm_gate", "gate and up", partial(_norm_gate, shape, tokens)),
        ("project_add", "down", partial(_project_add, shape.inner, shape.hidden, tokens)),
    ]:
        yield Case(op, f"{shape.name} {name}, {tokens} row{'s' * (tokens > 1)}", make)


def _qkv(shape: Shape, tokens: int, values: Values) -> Problem:
    sizes = [heads * shape.head_dim for heads in (shape.heads, shape.kv_heads, shape.kv_heads)]
    return _norm_project(shape.hidden, sizes, values.normal(tokens, sum(sizes)), values)


def _head(shape: Shape, tokens: int, values: Values) -> Problem:
    return _norm_project(shape.hidden, [shape.vocabulary], values.stream(tokens, shape.vocabulary), values)


def _norm_project(hidden: int, sizes: list[int], out: Tensor, values: Values) -> Problem:
    stream, norm = values.stream(len(out), hidden), values.norm(hidden)
    linears = [values.linear(size, hidden) for size in sizes]
    moved = _bytes(stream, norm.weight, *(linear.weight for linear in linears), out)
    return Problem((stream, norm, linears, out), [out], moved)


def _project_add(inputs: int, hidden: int, tokens: int, values: Values) -> Problem:
    x, linear, stream = (
        values.normal(tokens, inputs),
        values.linear(hidden, inputs),
        values.stream(tokens, hidden),
    )
    return Problem((x, linear, stream), [stream], _bytes(x, linear.weight, stream, stream))


def _norm_gate(shape: Shape, tokens: int, values: Values) -> Problem:
    stream, norm = values.stream(tokens, shape.hidden), values.norm(shape.hidden)
    gate, up = (values.linear(shape.inner, shape.hidden) for _ in range(2))
    out = values.normal(tokens, shape.inner)
    moved = _bytes(stream, norm.weight, gate.weight, up.weight, out)
    return Problem((stream, norm, gate, up, out), [out], moved)


def _attend(shape: Shape, fresh: tuple[int, ...], values: Values) -> Problem:
    """Branches that share nothing, as a clean and a noised image do."""
    spans = [Span(row, shape.context - count, count) for row, count in enumerate(fresh)]
    tokens, slots, dim = sum(fresh), len(spans) * shape.context, shape.head_dim
    angles = values.stream(tokens, dim // 2)
    packing = Packing(
        values.integers(range(slots)).view(len(spans), -1),
        values.integers([span.row for span in spans for _ in range(span.fresh)]),
        values.integers([index for span in spans for index in range(span.cached, shape.context)]),
        angles.cos(),
        angles.sin(),
        spans,
    )
    pools = values.normal(shape.kv_heads, slots, dim), values.normal(shape.kv_heads, slots, dim)
    norm = values.norm(dim) if shape.qk_norm else None
    qkv = values.normal(tokens, (shape.heads + 2 * shape.kv_heads) * dim)
    out = values.normal(tokens, shape.heads * dim)
    attention = Attention(*pools, dim**-0.5, norm, norm)
    return Problem((qkv, packing, attention, out), [out, *pools], _bytes(qkv, *pools, out))


def _step(shape: Shape, row: Row, values: Values) -> Problem:
    main, others = (3 * values.stream(rows, shape.vocabulary) for rows in (1, len(row.contrasts)))
    record = values.stream(1, len(Decision._fields))
    lens, moved = None, _bytes(main, others)
    if row.trigger:
        states = values.normal(_LENS_LAYERS, 1, shape.hidden, dtype=torch.float32)
        head = values.linear(shape.vocabulary, shape.hidden).weight
        lens = Lens(states, head, norm_weight=values.norm(shape.hidden).weight)
        moved = _bytes(main, others, states, head[: _FIRING.keyword_k])
    return Problem((main, others, Rules([row], values.device), lens, None, record), record.unbind(1), moved)


def _bytes(*tensors: Tensor) -> int:
    return sum(tensor.nbytes for tensor in tensors)
