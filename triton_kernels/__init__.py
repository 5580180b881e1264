"""Fused Triton kernels on plain tensors. Imports only torch, and triton once a launcher is asked for."""

from importlib import import_module
from typing import TYPE_CHECKING

from contrafuse.rules import Confidence, Decision, Hesitation, Lens, Margin, Row, Rules

if TYPE_CHECKING:
    from .launchers import bind_step, contrast, hesitation, step

__all__ = [
    "Confidence",
    "Decision",
    "Hesitation",
    "Lens",
    "Margin",
    "Row",
    "Rules",
    "bind_step",
    "contrast",
    "hesitation",
    "step",
]


def __getattr__(name: str) -> object:
    if name in __all__:
        return getattr(import_module(f"{__name__}.launchers"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
