"""Makes this processor stand in for one with an older instruction set."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec

from contrafuse.errors import InputError

from .settings import InstructionSet

_TORCH_LIMITS = {
    "avx2": {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
}


def restrict_torch(name: InstructionSet | None) -> None:
    """Works only before torch is imported. The portable ops are timed against torch at its best."""
    os.environ.update(_TORCH_LIMITS.get(name or "", {}))


@contextmanager
def restricted(name: InstructionSet | None) -> Iterator[None]:
    """Inside, the native ops see no other instruction set."""
    if name is None:
        yield
        return
    from unittest.mock import patch

    native = import_module("contrafuse.ops.native") if find_spec("contrafuse._cpu") else None
    available = native.instruction_sets() if native else []
    if name not in available:
        raise InputError(
            f"--instruction-set: {name} cannot run here; there is {', '.join(available) or 'none'}"
        )
    with patch.object(native, "instruction_sets", lambda: [name]):
        yield
