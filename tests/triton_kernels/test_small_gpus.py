"""The sm_75 has the least shared memory, and no tensor cores under Triton."""

import pytest
import torch
from compile_kernels import compiled

pytest.importorskip("triton")

from kernel_launches import launch_attention, launch_projection, launch_step

from contrafuse.bench.kernel_cases import LLAVA


def decoding():
    torch.set_default_device("meta")
    launch_projection("gate", 4, LLAVA, torch.float16)
    launch_projection("gate", 32, LLAVA, torch.float16)
    launch_attention(2, LLAVA, torch.float16)
    launch_step(LLAVA, torch.float16)


def test_decoding_fits_an_sm_75_without_spills():
    kernels = compiled(decoding, architectures=(75,))
    # One matvec is the only tile on offer, so 32 tokens go to cuBLAS.
    assert [kernel.name for kernel in kernels] == [
        "_project",
        "_rotate",
        "_attend",
        "_combine",
        "scan",
        "merge",
    ]
    for kernel in kernels:
        assert kernel.fits and kernel.spilled == 0, kernel
