"""The torch definitions as a backend. torch checks its own arguments."""

from collections.abc import Callable
from functools import partial

from . import torch_decoder, torch_step
from .contract import Backend, Launch


def bound(op: Callable[..., object]) -> Callable[..., Launch]:
    """Turns a function that runs at once into one that binds."""
    return partial(partial, op)


BACKEND = Backend(
    "torch",
    norm_project=bound(torch_decoder.norm_project),
    attend=bound(torch_decoder.attend),
    attend_edited=bound(torch_decoder.attend_edited),
    project_add=bound(torch_decoder.project_add),
    norm_gate=bound(torch_decoder.norm_gate),
    step=bound(torch_step.step),
    norm_gate_gelu=bound(partial(torch_decoder.norm_gate, gelu=True)),
    norm_add=bound(torch_decoder.norm_add),
)
