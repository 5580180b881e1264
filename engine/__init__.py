"""Contrastive decoding for vision-language models at the cost of plain decoding."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        # On first use, so that the kernels import without transformers and `--help` without torch.
        if name[0].isupper() or name == "__all__":
            return getattr(import_module("contrafuse.api"), name)
        raise AttributeError(f"module 'contrafuse' has no attribute {name!r}")
