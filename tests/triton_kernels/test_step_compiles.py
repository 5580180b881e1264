"""The step's real launches, compiled for GPUs that need not be here."""

import pytest
import torch
from compile_kernels import ARCHITECTURES, compiled
from torch.utils._python_dispatch import TorchDispatchMode

from contrafuse import triton_kernels as kernels
from contrafuse.triton_kernels import Hesitation, Lens, Row, Rules

pytest.importorskip("triton")

# Between them these take every compile-time branch, every dtype, and the smallest and largest block.
# (vocabulary, logits, lens, dense scores)
VARIANTS = {
    "llava": (32_064, "float32", "bfloat16", False),
    "qwen_sampling": (151_936, "float16", "logits", True),
    "gemma_float32_head": (262_208, "bfloat16", "float32", True),
    "no_lens": (49_280, "bfloat16", None, False),
}


class NoTorchOps(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        raise AssertionError(f"a launch must not allocate or read on the host, but it ran {op}")


def launch(vocabulary, dtype, lens_kind, dense):
    logits, lens = torch.empty(3, vocabulary, dtype=getattr(torch, dtype)), None
    if lens_kind == "logits":
        lens = Lens(logits.expand(9, -1, -1), None)
    elif lens_kind == "float32":
        lens = Lens(torch.empty(9, 3, 2560), torch.empty(vocabulary, 2560), torch.empty(vocabulary))
    elif lens_kind:
        head = torch.empty(vocabulary, 4096, dtype=getattr(torch, lens_kind))
        lens = Lens(torch.empty(9, 3, 4096), head, norm_weight=head[0])
    row = Row(0, ((1, 0.5), (2, 0.5)), 200, trigger=lens and Hesitation(tuple(range(9))))
    scores = torch.empty(1, vocabulary) if dense else None
    bound = kernels.bind_step(logits, logits, Rules([row], "cpu"), lens, scores, torch.empty(1, 7))
    with NoTorchOps():
        bound()


def launch_all():
    for variant in VARIANTS.values():
        launch(*variant)


@pytest.fixture(params=[(name, sm) for name in VARIANTS for sm in ARCHITECTURES], ids=str)
def variant(request):
    """(scan, merge)"""
    name, architecture = request.param
    launched = [kernel for kernel in compiled(launch_all) if kernel.architecture == architecture]
    assert [kernel.name for kernel in launched] == ["scan", "merge"] * len(VARIANTS)
    at = 2 * list(VARIANTS).index(name)
    return launched[at : at + 2]


def test_nothing_spills_and_shared_memory_fits_any_ampere(variant):
    for kernel in variant:
        assert kernel.spilled == 0, kernel
        assert kernel.shared <= 99 * 1024, kernel


def test_the_logits_stream_in_128_bit_loads(variant):
    scan, merge = variant
    for stream in ("tl.load(main +", "tl.load(others +"):
        assert set(scan.load_widths_of(stream)) == {128}
    assert min(merge.load_widths_of("tl.load(logits +")) >= 64  # a re-read gives each thread four tokens


def test_the_merge_never_reads_its_own_lists_through_the_read_only_cache(variant):
    assert "ld.global.nc" not in variant[1].ptx


def test_a_half_precision_lens_is_pipelined_onto_tensor_cores():
    merge = compiled(launch_all)[1]
    assert "cp.async.cg" in merge.ptx
    assert set(merge.load_widths_of("tl.load(columns +")) == {128}
    assert "mma.sync" in merge.ptx
