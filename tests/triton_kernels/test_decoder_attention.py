"""What the shared case table does not reach: splits, capture, huge pools and the prefill's kernels."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import pytest
import torch
from decoder_cases import EDITED_PASSES, PASSES, AttendProblem, Pass, Tensors, assert_accurate
from torch.utils._python_dispatch import TorchDispatchMode

pytest.importorskip("triton")

from contrafuse.ops import flash
from contrafuse.ops.triton_backend import BACKEND
from contrafuse.triton_kernels.decoder import attention, edit
from contrafuse.triton_kernels.gpu import Gpu

MIXED = Pass(((9, 1), (5, 140), *((i, 1) for i in range(6)), (70, 5), (0, 70)), heads=4, kv_heads=1)
SPLIT = {
    **{name: PASSES[name] for name in ("first-token", "decode-long", "decode-odd-head", "saturated-decode")},
    "padding": Pass(((70, 1), (5, 2)), heads=2, kv_heads=1, padding=2),
    # The first fresh tokens see nothing in the second block, and three heads do not fill a tile.
    "across-blocks": Pass(((3, 1), (61, 7)), heads=3, kv_heads=1),
    "group-above-a-tile": Pass(((80, 2),), heads=20, kv_heads=1),
    **{f"edited-{name}": EDITED_PASSES[name] for name in ("long", "catch-up", "prefill")},
    "within-a-prefill": Pass(((70, 1), (0, 130), (63, 2)), heads=2, kv_heads=1),
}


def bound(problem):
    return problem.bind(BACKEND)


def assert_attends(problem, launch):
    problem.draw()
    expected = problem.expected()[0]
    launch()
    assert_accurate(problem.out[: problem.real], expected, problem.tensors.dtype)
    problem.tensors.assert_sentinels()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", SPLIT.values(), ids=SPLIT)
def test_splits_combine(case, dtype, device, monkeypatch):
    monkeypatch.setattr(attention, "MAX_SPLITS", 4)
    monkeypatch.setattr(edit, "_PROGRAMS", 32)
    monkeypatch.setattr(edit, "_ELEMENTS", 2048)
    problem = AttendProblem(case, Tensors(dtype, device))
    assert_attends(problem, bound(problem))


def test_branches_may_alternate_within_a_tile(device):
    problem = AttendProblem(Pass(((10, 3), (20, 3)), heads=2, kv_heads=2), Tensors(torch.float32, device))
    for tensor in (problem.packing.rows, problem.packing.indices):
        tensor.copy_(tensor[[3, 0, 4, 1, 2, 5]])
    assert_attends(problem, bound(problem))


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


def test_a_static_launch_is_only_kernels_whose_grids_ignore_the_context(device, monkeypatch):
    monkeypatch.setattr(attention, "MAX_SPLITS", 16)
    grids = []
    monkeypatch.setattr(type(attention._attend), "run", lambda *args, grid, **kwargs: grids.append(grid))
    for cached in (3, 900):
        problem = AttendProblem(Pass(((cached, 1), (2, 3))), Tensors(torch.bfloat16, device))
        problem.packing.spans = None
        launch = bound(problem)
        with Operations() as operations:
            launch()
        assert not operations.seen
    assert len(grids) == 6 and grids[:3] == grids[3:]


def test_offsets_pass_two_to_the_31(device):
    problem = AttendProblem(Pass(((5, 2),), heads=2, kv_heads=2), Tensors(torch.float16, device))
    problem.draw()
    expected, small = problem.expected()[0], problem.attention
    # One 4 GB allocation, of which a few pages are touched. The values lie right after the keys' used slots.
    used, slots = small.keys.shape[1], 2**26 + 64
    memory = small.keys.new_empty((2 * slots + used) * 16)
    keys, values = (memory[16 * start :][: 2 * slots * 16].view(2, slots, 16) for start in (0, used))
    keys[:, -used:], values[:, -used:] = small.keys, small.values
    problem.packing.table.add_(slots - used)
    BACKEND.attend(problem.qkv, problem.packing, small._replace(keys=keys, values=values), problem.out)()
    assert_accurate(problem.out, expected, torch.float16)


@pytest.fixture
def flash_attn(monkeypatch):
    """Installs an empty stand-in for the package, and lets any tensor reach it."""
    module = module_from_spec(ModuleSpec("flash_attn", None))
    monkeypatch.setitem(sys.modules, "flash_attn", module)
    monkeypatch.setattr(flash, "_supported", lambda q: True)
    flash._package.cache_clear()
    yield module
    flash._package.cache_clear()


def test_only_long_spans_reach_the_flash_attn_package(flash_attn, device):
    calls = []

    def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False):
        """As version 2.1 and later document it: [batch, tokens, heads, dim], grouped, masked bottom-right."""
        assert q.dtype == k.dtype == v.dtype == torch.bfloat16 and k.shape == v.shape and not dropout_p
        assert q.stride(3) == k.stride(3) == v.stride(3) == 1
        calls.append((q.shape[1], k.shape[1]))
        k, v = (x.float().repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
        scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k) * (softmax_scale or q.shape[3] ** -0.5)
        if causal:
            scores += torch.full_like(scores, -torch.inf).triu(k.shape[1] - q.shape[1] + 1)
        return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(3), v).to(q.dtype)

    flash_attn.flash_attn_func = flash_attn_func
    problem = AttendProblem(MIXED, Tensors(torch.bfloat16, device))
    problem.attention = problem.attention._replace(scale=0.4)
    assert_attends(problem, bound(problem))
    assert calls == [(140, 145), (70, 70)]


def test_a_bare_flash_attn_namespace_leaves_long_spans_to_torch(flash_attn, device):
    problem = AttendProblem(MIXED, Tensors(torch.bfloat16, device))
    assert_attends(problem, bound(problem))


@pytest.mark.parametrize("error", ["ImportError", "OSError", "RuntimeError"])
def test_a_flash_attn_that_fails_to_import_counts_as_absent(error, flash_attn, tmp_path, monkeypatch, device):
    (tmp_path / "flash_attn.py").write_text(f"raise {error}('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "flash_attn")
    problem = AttendProblem(Pass(((0, 130),)), Tensors(torch.float16, device))
    assert_attends(problem, bound(problem))
    assert flash._package.cache_info().misses == 1


def test_the_blocks_of_a_gpu_without_tensor_cores_attend_alike(monkeypatch, device):
    monkeypatch.setattr(attention, "gpu_of", lambda device: Gpu(64 << 10, ampere=False))
    problem = AttendProblem(
        Pass(((70, 1), (33, 3)), heads=2, kv_heads=1, head_dim=128), Tensors(torch.float16, device)
    )
    assert_attends(problem, bound(problem))


@pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0),
    reason="needs an sm_80 or later",
)
def test_torch_runs_grouped_prefills_on_its_flash_kernel(flash_attn, device):
    problem = AttendProblem(MIXED, Tensors(torch.bfloat16, device))
    problem.draw()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        bound(problem)()
    assert [event.name for event in profile.events()].count("aten::_flash_attention_forward") == 2
