"""Contrastive decoding for vision-language models at the cost of plain decoding."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from contrafuse.api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    # On first use, so that the kernels import without transformers and `--help` without torch.
    if name == "__all__" or not (name.startswith("_") or name in _SUBPACKAGES):
        api = import_module("contrafuse.api")
        if name == "__all__" or name in api.__all__:
            return getattr(api, name)
    raise AttributeError(f"module 'contrafuse' has no attribute {name!r}")


_SUBPACKAGES = ("api", "bench", "cli", "triton_kernels")
