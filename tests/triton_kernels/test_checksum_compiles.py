"""The checksum's kernel, compiled for the GPUs that it is meant for."""

import pytest
import torch
from compile_kernels import compiled

pytest.importorskip("triton")

from contrafuse.ops.checksum import region_of, triton_checksum


def launch():
    triton_checksum([region_of(torch.empty(size)) for size in (5, 100_000)])


def test_it_reads_128_bits_at_a_time_and_keeps_its_sums_in_registers():
    for kernel in compiled(launch):
        assert kernel.spilled == 0 and kernel.shared <= 1024, kernel
        assert kernel.load_widths_of("words = tl.load(data + tl.arange") == [128] * 8, kernel
