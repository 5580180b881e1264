"""Sizes the step's two launches and gives them their scratch."""

from collections.abc import Callable
from functools import partial

import torch
import triton
from torch import Tensor

from contrafuse.rules import Lens, Rules
from contrafuse.rules.checks import check_reach, check_step

from ..gpu import Gpu, gpu_of
from ..scratch import scratch
from .merge import THREADS, merge
from .scan import BLOCKS, scan

_MOST_GROUPS = 4096  # the merge keeps their peaks in registers
_BUFFERS = 3  # the lens's product has four stages, and holds all but one in shared memory

# Without fused multiply-adds a score rounds as torch's does and alike in both kernels, so ties stay ties.
# A sum also comes out the same in every thread, which the merge's branches rely on.
_OPTIONS = {"num_stages": 1, "enable_fp_fusion": False}


def bind_step(
    main: Tensor, others: Tensor, rules: Rules, lens: Lens | None, scores: Tensor | None, record: Tensor
) -> Callable[[], None]:
    """Checks the tensors once and returns a launch that decides each row of `rules` from their contents.

    main [·, vocabulary] and others [·, vocabulary] are logits. The launch writes float32 scores
    [rows, vocabulary] if given them, and the float32 record [rows, 7] that `Decision.read` reads. It
    allocates nothing and reads nothing on the host; its first call compiles, and later ones can be captured.
    """
    reach = check_step(main, others, rules, lens, scores, record)
    extent, vocabulary = rules.extent, main.shape[1]
    if lens is None or not extent.layers:
        lens, states = Lens(main, None), None
    else:
        states = lens.states

    group = _rounded(triton.cdiv(vocabulary, _MOST_GROUPS), 16)
    groups = _rounded(triton.cdiv(vocabulary, group), 512)
    block = max(1024, group * groups // BLOCKS.value)
    blocks = triton.cdiv(vocabulary, block)
    depth, keywords = _rounded(extent.layers, 16), _rounded(extent.keywords, 32)

    def shared_scratch(role: str, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        # An engine binds many sets of rules to one logits buffer.
        return scratch(main, role, (_rounded(extent.rows, 1), *shape), dtype)

    pieces, hidden, chunk = None, 0, 0
    if lens.head is not None:
        hidden = lens.head.shape[1]
        dtype = (lens.head if lens.head_scale is None else lens.head_scale).dtype
        pieces = shared_scratch("pieces", 2, depth, hidden, dtype=dtype)
        longest = _longest_chunk(gpu_of(main.device), dtype, depth, keywords)
        chunk = min(longest, _rounded(hidden, 16))

    shared = {
        "table": rules.table,
        "table_stride": rules.table.stride(0),
        "layers_at": rules.layers_at,
        "reach": rules.device_reach,
        "main_rows": reach.main,
        "other_rows": reach.others,
        "lens_layers": reach.layers,
        "main": main,
        "main_stride": main.stride(0),
        "others": others if extent.contrasts else main,  # never read, but it may be empty
        "others_stride": others.stride(0),
        "vocabulary": vocabulary,
        "blocks": blocks,
        "states": states,
        "layer_stride": lens.states.stride(0),
        "state_stride": lens.states.stride(1),
        "pieces": pieces,
        "peaks": shared_scratch("peaks", groups),
        "seconds": shared_scratch("seconds", groups, dtype=torch.float32),
        "leaders": shared_scratch("leaders", 2, BLOCKS.value),
        "tallies": shared_scratch("tallies", 2, BLOCKS.value, dtype=torch.float32),
        "scores": scores,
        "BLOCK": block,
        "GROUP": group,
        "GROUPS": groups,
        "BRANCHES": _rounded(extent.contrasts, 2),
        "DEPTH": depth,
        "HIDDEN": hidden,
        **_OPTIONS,
    }
    first = partial(
        scan[blocks + (extent.layers if hidden else 0), extent.rows],
        **shared,
        norm_weight=lens.norm_weight,
        norm_eps=float(lens.norm_eps),
        num_warps=block // 256,  # 8 tokens a thread: one 128-bit load in half precision
    )
    second = partial(
        merge[extent.rows,],
        **shared,
        head=lens.head,
        head_scale=lens.head_scale,
        head_bias=lens.head_bias,
        lists=shared_scratch("lists", groups + blocks * block),
        record=record,
        KEYWORDS=keywords,
        CHUNK=chunk,
        BINS=min(groups, _rounded(2 * extent.plausible_k, 512)),
        num_warps=THREADS.value // 32,
        maxnreg=255,  # left alone, ptxas spills a little to fit more programs on an SM than will ever run
    )

    def launch() -> None:
        check_reach(rules, reach)
        with torch.cuda.device(main.get_device()):  # Triton launches on the current device
            first()
            second()

    return launch


def _longest_chunk(gpu: Gpu, dtype: torch.dtype, depth: int, keywords: int) -> int:
    """The channels in one turn of the lens's product: a power of two whose operands fit shared memory."""
    stage_bytes = gpu.shared_bytes // _BUFFERS
    if gpu.has_tensor_cores_for(dtype):
        return _rounded(stage_bytes // 4 // max(2 * depth, keywords) + 1, 32) // 2
    # In registers, longer chunks would spill.
    return 32 if 32 * 4 * (2 * depth + keywords) <= stage_bytes else 16


def _rounded(size: int, least: int) -> int:
    """Up to a power of two, so that few sizes are ever compiled."""
    return max(least, 1 << max(size - 1, 0).bit_length())
