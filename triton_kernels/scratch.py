"""Working memory, shared between launches that cannot overlap."""

from weakref import WeakValueDictionary

import torch
from torch import Tensor

_buffers: WeakValueDictionary[tuple[object, ...], Tensor] = WeakValueDictionary()


def scratch(owner: Tensor, role: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """An uninitialised buffer that lives as long as some launch holds it.

    Ops bound to the same `owner` buffer already have to run in turn, so they get the same scratch. Ops of
    another decoder, which may run in another thread or stream, never do.
    """
    key = (owner.device, owner.data_ptr(), role, shape, dtype)
    buffer = _buffers.get(key)
    if buffer is None:
        buffer = _buffers[key] = torch.empty(shape, dtype=dtype, device=owner.device)
    return buffer
