"""The memory that a tensor covers, and the fastest checksum of it that a device has."""

import logging
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

from . import torch_checksum
from .contract import Checksum, Region


def region_of(tensor: Tensor) -> Region | None:
    """The bytes from a tensor's first element to its last, with any gaps between them.

    Returns None if it has no memory of its own, as a meta, sparse or wrapper tensor, or if that was freed.
    """
    try:
        storage, address = tensor.untyped_storage(), tensor.data_ptr()
        start = storage.data_ptr()
    except (RuntimeError, ValueError):  # torch has no other way to ask whether a tensor has memory
        return None
    if not start or not address:
        return None
    if tensor.is_contiguous():
        size = tensor.nbytes
    else:
        last = sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride(), strict=True))
        size = (last + 1) * tensor.itemsize
    # A storage can be shrunk under its tensors, and 4-bit dtypes count a whole byte for each element.
    size = min(size, start + storage.nbytes() - address)
    return Region(storage, address, size) if size > 0 else None


@cache
def checksum_for(device: torch.device) -> Checksum:
    """Every choice gives the same integers."""
    if device.type == "cpu" and find_spec("contrafuse._cpu"):
        return import_module("contrafuse.ops.native").checksum  # type: ignore[no-any-return]
    if device.type == "cuda" and find_spec("triton"):
        return proven(triton_checksum, device)
    return torch_checksum.checksum


def triton_checksum(regions: Sequence[Region]) -> Tensor:
    from contrafuse.triton_kernels.checksum import checksum  # Importing Triton takes a second.

    return checksum([region[1:] for region in regions], torch_checksum.keys_on(regions[0].storage.device))


def proven(candidate: Checksum, device: torch.device) -> Checksum:
    """Returns the candidate if it agrees with the definition on this device, and otherwise the definition."""
    generator = torch.Generator().manual_seed(0)
    sample = torch.randint(256, (70_001,), generator=generator, dtype=torch.uint8, device="cpu").to(device)
    regions = [region for part in (sample, sample[3:5000], sample[16:21]) if (region := region_of(part))]
    try:
        if torch.equal(candidate(regions), torch_checksum.checksum(regions)):
            return candidate
        reason = "it gave a wrong sum"
    except Exception as error:  # a compiler or a driver can raise anything
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
    logging.getLogger("contrafuse").warning(
        "the Triton checksum failed on %s (%s), so changed weights are looked for with slower torch ops",
        device,
        reason,
    )
    return torch_checksum.checksum
