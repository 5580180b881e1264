"""Checks a request's processor options, so that each one takes effect or is refused."""

import copy
import inspect
import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, get_type_hints

import numpy as np
from torch import Tensor
from transformers.processing_utils import TextKwargs

from ..errors import InputError
from .messages import PIXEL_BOUNDS

_GROUPS = ("text_kwargs", "images_kwargs", "common_kwargs")
_TEXT = {
    "add_special_tokens",
    "max_length",
    "pad_to_multiple_of",
    "padding",
    "padding_side",
    "return_mm_token_type_ids",
    "return_token_type_ids",
    "truncation",
    "verbose",
}
# The engine gives the processor its inputs, always as PIL images, and chooses the form of its output.
_FIXED = {"return_tensors": "pt", "return_attention_mask": True, "input_data_format": None}
_INPUTS = {"self", "images", "text", "videos", "audio", "kwargs", "videos_kwargs", "audio_kwargs"}


def processor_options(
    processor: Any, given: Mapping[str, Any], image_options: Sequence[Mapping[str, int]]
) -> dict[str, Any]:
    """Returns a flat copy of `given`, overridden by the options that the image parts carry."""
    options = _flattened(given)
    if any(image_options):
        options |= _shared(image_options)
    if not options:
        return options
    for name, value in _FIXED.items():
        if options.pop(name, value) != value:
            raise InputError(f"the processor option {name!r} is set by the engine; drop it")
    known = _known(processor.__class__, getattr(processor.image_processor, "valid_kwargs", None))
    if unknown := sorted(map(repr, options.keys() - known)):
        raise InputError(
            f"{type(processor).__name__} has no option {', '.join(unknown)} that acts on a prompt's "
            "images or tokens; check its spelling, or drop it"
        )
    # Some releases ignore either bound when it comes without the other, but all of them read `size`.
    bounds = {edge: options.pop(name, None) for name, edge in PIXEL_BOUNDS.items()}
    if bounds := {edge: value for edge, value in bounds.items() if value is not None}:
        options["size"] = dict(options.get("size") or processor.image_processor.size) | bounds
    return options


def truncation_length(processor: Any, options: Mapping[str, Any]) -> float:
    """Returns a number of tokens up to which the processor truncates no prompt."""
    # A processor also takes these options from the settings that it and its tokenizer were saved with.
    settings = {**getattr(processor, "text_kwargs", {}), **processor.tokenizer.init_kwargs, **options}
    if isinstance(length := settings.get("max_length"), int):
        return length
    return processor.tokenizer.model_max_length if settings.get("truncation") else math.inf


def check_scale(processor: Any, options: Mapping[str, Any], sources: Sequence[object]) -> None:
    """Refuses options meant for an array's own range, since the processor gets it in 8 bits."""
    rescales = options.get("do_rescale", getattr(processor.image_processor, "do_rescale", True))
    if rescales is not False and "rescale_factor" not in options:
        return
    name = "do_rescale=False" if rescales is False else "rescale_factor"
    for source in sources:
        if isinstance(source, np.ndarray | Tensor) and not str(source.dtype).endswith("uint8"):
            raise InputError(f"an image of {source.dtype} is converted to 0..255 first, so drop {name}")


def _flattened(given: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise InputError(f"processor_kwargs must be a dict, not {type(given).__name__}")
    options: dict[str, Any] = {}
    for key, value in given.items():
        if key in _GROUPS and not isinstance(value, Mapping):
            raise InputError(f"the processor option {key!r} must be a dict, not {type(value).__name__}")
        for name, own in value.items() if key in _GROUPS else [(key, value)]:
            if options.setdefault(name, own) is not own and options[name] != own:
                raise InputError(f"the processor option {name!r} is given twice; keep one")
    return copy.deepcopy(options)


def _shared(image_options: Sequence[Mapping[str, int]]) -> Mapping[str, int]:
    first = image_options[0]
    for number, own in enumerate(image_options, 1):
        if differing := [name for name in PIXEL_BOUNDS if own.get(name) != first.get(name)]:
            raise InputError(
                f"images 1 and {number} differ in {differing[0]!r}, but the processor takes one value for a "
                "request; give every image the same, or resize them yourself"
            )
    return first


@cache
def _known(processor_class: Any, image_kwargs: Any) -> set[str]:
    groups = get_type_hints(processor_class.valid_processor_kwargs)
    images, text, extra = (
        getattr(kind, "__annotations__", {}).keys()
        for kind in (groups["images_kwargs"], groups["text_kwargs"], image_kwargs)
    )
    named = inspect.signature(processor_class.__call__).parameters
    # The other options of a tokenizer add a second text, or outputs that no model reads.
    own_text = {*text, *groups} - TextKwargs.__annotations__.keys()
    return {*_TEXT, *own_text, *images, *extra, *named} - _INPUTS
