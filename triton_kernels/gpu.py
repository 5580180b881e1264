"""What the kernels' sizes depend on, for the GPU at hand."""

from functools import cache
from typing import NamedTuple

import torch
import triton

from .portable import INTERPRETED

_SHARED_BYTES = 96 * 1024
"""The tiles were measured with this much. Every NVIDIA GPU since the sm_80 gives a program at least 99 KB."""


class Gpu(NamedTuple):
    shared_bytes: int
    """The shared memory that a program may fill with the stages of a pipeline."""
    ampere: bool
    """Before the sm_80, Triton neither uses tensor cores nor pipelines loads."""

    def has_tensor_cores_for(self, dtype: torch.dtype) -> bool:
        """Otherwise a product is made in registers. That includes float32, since we never use TF32."""
        return self.ampere and dtype.itemsize == 2


@cache
def gpu_of(device: torch.device) -> Gpu:
    """Asks Triton's driver, which also enforces the limit. The interpreter counts as a recent GPU."""
    if INTERPRETED:
        return Gpu(_SHARED_BYTES, ampere=True)
    driver = triton.runtime.driver.active
    with torch.cuda.device(device if device.type == "cuda" else -1):
        target = driver.get_current_target()
        limit = driver.utils.get_device_properties(driver.get_current_device())["max_shared_mem"]
    return Gpu(min(limit, _SHARED_BYTES), ampere=target.backend != "cuda" or target.arch >= 80)
