"""What a step's tensors must be before their pointers reach a kernel. Needs torch only."""

import torch
from torch import Tensor

from . import Decision, Lens, Reach, Rules

LARGEST_VOCABULARY = 524_288
MOST_KEYWORDS = 256
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def check_step(
    main: Tensor, others: Tensor, rules: Rules, lens: Lens | None, scores: Tensor | None, record: Tensor
) -> Reach:
    """Raises ValueError unless the step stays within these tensors, and returns what rows may name in them.

    One `Rules` may serve tensors of several sizes, so a launch has to check rows loaded later against that.

    `main`, `others` and `lens.states` may each have any of the three float dtypes, and any strides but the
    last, which is 1. `main` and `others` may be one tensor. Everything else is contiguous.
    """
    device = rules.table.device
    _check("main", main, (None, None), device, strided=True)
    vocabulary = main.shape[1]
    if not 0 < vocabulary <= LARGEST_VOCABULARY:
        raise ValueError(f"main has a vocabulary of {vocabulary}; it must be from 1 to {LARGEST_VOCABULARY}")
    _check("others", others, (None, vocabulary), device, strided=True)
    _check("record", record, (rules.extent.rows, len(Decision._fields)), device, dtypes=_FLOATS[:1])
    if scores is not None:
        _check("scores", scores, (rules.extent.rows, vocabulary), device, dtypes=_FLOATS[:1])
        if _overlap(scores, main) or _overlap(scores, others):
            raise ValueError("scores overlaps the logits, which are read again later; give it its own memory")

    reach = Reach(len(main), len(others), 0)
    if rules.extent.layers:
        if lens is None:
            raise ValueError("a row has a Hesitation trigger but lens is None; pass a Lens")
        if rules.extent.keywords > MOST_KEYWORDS:
            raise ValueError(f"keyword_k is {rules.extent.keywords}; it must be at most {MOST_KEYWORDS}")
        _check_lens(lens, vocabulary, device)
        reach = Reach(min(len(main), lens.states.shape[1]), len(others), len(lens.states))
    check_reach(rules, reach)
    return reach


def check_reach(rules: Rules, reach: Reach) -> None:
    for name, needed, there in zip(
        ("main row", "contrast row", "lens layer"), rules.reach, reach, strict=True
    ):
        if needed > there:
            raise ValueError(f"the rules name {name} {needed - 1}, but the bound tensors have only {there}")


def _check_lens(lens: Lens, vocabulary: int, device: torch.device) -> None:
    _check("lens.states", lens.states, (None, None, vocabulary if lens.head is None else None), device, True)
    hidden = lens.states.shape[2]
    if lens.head is None:
        if any(part is not None for part in (lens.head_bias, lens.norm_weight, lens.head_scale)):
            raise ValueError("lens has a scale, a bias or a norm but no head; pass the head, or logits alone")
        return
    stored = _FLOATS if lens.head_scale is None else (torch.int8,)
    _check("lens.head", lens.head, (vocabulary, hidden), device, dtypes=stored)
    if lens.head_scale is not None:
        _check("lens.head_scale", lens.head_scale, (vocabulary,), device)
    if lens.head_bias is not None:
        _check("lens.head_bias", lens.head_bias, (vocabulary,), device)
    if lens.norm_weight is not None:
        _check("lens.norm_weight", lens.norm_weight, (hidden,), device)


def _check(
    name: str,
    tensor: Tensor,
    shape: tuple[int | None, ...],
    device: torch.device,
    strided: bool = False,
    dtypes: tuple[torch.dtype, ...] = _FLOATS,
) -> None:
    if tensor.ndim != len(shape) or any(n not in (None, m) for n, m in zip(shape, tensor.shape, strict=True)):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be [{wanted}]")
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} is {tensor.dtype}; it must be {' or '.join(map(str, dtypes))}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device} but the rules are on {device}; use one device")
    if not (tensor.is_contiguous() or (strided and (tensor.stride(-1) == 1 or tensor.shape[-1] == 1))):
        raise ValueError(f"{name} has strides {tensor.stride()}; call .contiguous() on it")


def _overlap(scores: Tensor, logits: Tensor) -> bool:
    if not len(logits):
        return False
    span = ((len(logits) - 1) * logits.stride(0) + logits.shape[1]) * logits.element_size()
    return -span < logits.data_ptr() - scores.data_ptr() < scores.nbytes
