"""The decoder's kernels at 7B shapes, compiled for the GPUs that they are meant for."""

import re

import pytest
import torch
from compile_kernels import ARCHITECTURES, SHARED_BYTES, compiled

pytest.importorskip("triton")

from kernel_launches import launch_attention, launch_projection

from contrafuse.bench.kernel_cases import LLAVA, QWEN
from contrafuse.triton_kernels.decoder.pointwise import bind_activate, bind_normalize


def covering():
    """Every tile, every finish and every dtype at least once. Runs in a process of its own."""
    torch.set_default_device("meta")  # no memory, and every tensor counts as aligned
    for kind, tokens, shape, dtype in [
        ("gate", 1, LLAVA, torch.bfloat16),
        ("down", 2, LLAVA, torch.float16),
        ("qkv", 3, QWEN, torch.bfloat16),
        ("head", 32, QWEN, torch.bfloat16),
        ("gate", 128, QWEN, torch.float16),
        ("qkv", 4, LLAVA, torch.float32),
    ]:
        launch_projection(kind, tokens, shape, dtype)
    launch_attention(1, LLAVA, torch.bfloat16)
    launch_attention(128, QWEN, torch.float16, listed=True)
    launch_attention(2, QWEN, torch.float32)
    launch_attention(1, LLAVA, torch.bfloat16, edited=True)
    bind_activate(*torch.empty(2, 600, LLAVA.inner, dtype=torch.bfloat16))()


@pytest.fixture(params=ARCHITECTURES)
def kernels(request):
    return [kernel for kernel in compiled(covering) if kernel.architecture == request.param]


def test_nothing_spills_or_outgrows_shared_memory(kernels):
    names = {"_project", "_normalize", "_activate", "_rotate", "_mean_scores", "_attend", "_combine"}
    assert {kernel.name for kernel in kernels} == names
    for kernel in kernels:
        assert kernel.spilled == 0, kernel
        assert kernel.shared <= SHARED_BYTES[86], kernel


def test_streams_are_read_128_bits_at_a_time(kernels):
    for kernel in kernels:
        wide, narrow = kernel.load_widths.count(128), [width for width in kernel.load_widths if width != 128]
        if kernel.name == "_project":  # only a matvec's residual, 2 tokens × 8 rows here, comes in floats
            assert wide >= 8 and set(narrow) <= {32} and len(narrow) <= 2 * 8, kernel
        elif kernel.name == "_attend":  # only the table and the token lists are narrow
            assert wide >= 8 and set(narrow) == {32}, kernel
        else:
            assert wide >= 2 and set(narrow) <= {32}, kernel


def test_rotated_heads_are_written_128_bits_at_a_time(kernels):
    for kernel in kernels:
        if kernel.name == "_rotate":
            assert set(re.findall(r"st\.global\S*", kernel.ptx)) == {"st.global.v4.b32"}


def test_there_is_no_atomic_and_no_tf32(kernels):
    for kernel in kernels:
        assert not re.search(r"\b(atom|red)\.|\.tf32", kernel.ptx), kernel


def eight_bit():
    torch.set_default_device("meta")
    launch_projection("gate", 2, LLAVA, torch.bfloat16, int8=True)


def test_int8_weights_are_read_in_wide_loads_and_nothing_spills():
    for kernel in compiled(eight_bit, architectures=(90,)):
        if kernel.name == "_project":
            # A thread takes eight weights at a time where they go straight into a tensor core's operand.
            least = 64 if "mma" in kernel.ptx else 128
            assert kernel.spilled == 0 and min(kernel.load_widths_of("w = tl.load(rows")) >= least, kernel


def other_blocks():
    torch.set_default_device("meta")
    stream, gain = torch.empty(2, QWEN.hidden), torch.empty(QWEN.hidden, dtype=torch.bfloat16)
    bind_normalize(stream, gain, 1e-6, stream.clone(), add=True)()
    bind_activate(*gain.new_empty(2, 600, QWEN.inner), gelu=True)()
    launch_projection("gelu", 1, QWEN, torch.bfloat16)
    launch_attention(2, QWEN._replace(head_dim=256, heads=8, kv_heads=4), torch.bfloat16, local=True)


def test_the_blocks_of_gemma_and_glm_compile_and_nothing_spills():
    kernels = compiled(other_blocks, architectures=(80, 90))
    assert {"_normalize", "_activate", "_project", "_rotate", "_attend"} <= {
        kernel.name for kernel in kernels
    }
    for kernel in kernels:
        assert kernel.spilled == 0 and kernel.shared <= SHARED_BYTES[86], kernel


def test_the_matvec_loop_shuffles_nothing(kernels):
    matvecs = [kernel for kernel in kernels if kernel.name == "_project" and "mma" not in kernel.ptx]
    assert len(matvecs) == 8
    for kernel in matvecs:
        # After the loop, at most 4 tokens × (8 rows + the norm) meet in 5 steps in a warp and 2 across warps.
        assert kernel.ptx.count("shfl.sync") <= 4 * 9 * 7, kernel
