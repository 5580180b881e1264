"""Every kernel, compiled for every GPU that we support. Only `make test-targets` runs this file."""

import pytest
import torch
from compile_kernels import SHARED_BYTES, compiled
from kernel_launches import KERNELS, launch_attention, launch_projection, launch_step

from contrafuse.bench.kernel_cases import LLAVA, QWEN, SMOL_256M
from contrafuse.triton_kernels.decoder.pointwise import bind_activate, bind_normalize

KINDS = ("qkv", "output", "gate", "down", "head")
SPILL_BYTES = 64
"""A few registers cost nothing. A product that has lost its tensor cores spills hundreds of bytes."""


def real_models():
    """Every tile at every model's shape, with the kinds of projection in rotation."""
    torch.set_default_device("meta")
    models = [(LLAVA, torch.float16), (QWEN, torch.bfloat16), (SMOL_256M, torch.float16)]
    for i, (shape, dtype) in enumerate(models):
        for j, tokens in enumerate((1, 2, 4, 16, 32, 128)):
            launch_projection(KINDS[(i + j) % len(KINDS)], tokens, shape, dtype, padded=False)
        launch_projection("qkv", (4, 2, 1)[i], shape, torch.float32)
        launch_attention(2, shape, dtype)
        launch_attention(2, shape, dtype, edited=True)
        stream = torch.empty(600, shape.hidden)
        bind_normalize(stream, stream[0].to(dtype), 1e-6, stream.to(dtype))()
        bind_activate(*torch.empty(2, 600, shape.inner, dtype=dtype))()
    for edited in (False, True):
        launch_attention(128, QWEN, torch.float16, listed=True, edited=edited)
        launch_attention(2, LLAVA, torch.float32, edited=edited)
    launch_step(LLAVA, torch.float16)
    launch_step(QWEN, torch.bfloat16, dense=True)
    launch_step(SMOL_256M, torch.float32)
    for kind, tokens in (("qkv", 1), ("down", 2), ("gate", 16), ("head", 128)):
        launch_projection(kind, tokens, LLAVA, torch.float16, padded=False, int8=True)
    launch_step(LLAVA, torch.float16, int8=True)


def largest_lens():
    """Every layer of the deepest of those models, and the most keywords."""
    launch_step(QWEN, torch.float32, layers=36, keywords=256)


@pytest.fixture(scope="module")
def everything():
    return compiled(real_models, architectures=tuple(SHARED_BYTES))


@pytest.mark.parametrize("architecture", SHARED_BYTES)
def test_every_kernel_fits(architecture, everything):
    kernels = [kernel for kernel in everything if kernel.architecture == architecture]
    assert {kernel.name for kernel in kernels} == KERNELS
    assert [(kernel, kernel.shared) for kernel in kernels if not kernel.fits] == []
    assert [(kernel, kernel.spilled) for kernel in kernels if kernel.spilled > SPILL_BYTES] == []


def test_the_largest_lens_fits_the_two_smallest_limits():
    kernels = compiled(largest_lens, architectures=(75, 86))
    assert [(kernel, kernel.shared) for kernel in kernels if not kernel.fits] == []
