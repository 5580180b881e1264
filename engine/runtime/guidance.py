"""transformers' `guidance_scale`, as a method and the inputs of its negative branch."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..methods.negative import Guidance
from ..methods.plain import Plain
from ..methods.registry import AnyMethod
from .options import GenerationOptions


def guided(
    options: GenerationOptions, methods: Sequence[AnyMethod]
) -> tuple[list[AnyMethod], Mapping[str, Mapping[str, Any]]]:
    """Without `negative_prompt_ids`, the negative branch is the prompt's last token, as in transformers."""
    assert options.guidance_scale is not None
    if any(method != Plain() for method in methods):
        raise InputError("guidance_scale is a method of its own; drop method=, or use Negative(prompt)")
    if options.config.num_beams > 1:
        raise InputError("guidance_scale cannot be combined with num_beams; use method=Negative(prompt)")
    ids = options.inputs["input_ids"][:, -1:] if options.negative_ids is None else options.negative_ids
    if not isinstance(ids, Tensor) or ids.ndim != 2 or len(ids) not in (1, len(methods)):
        raise InputError(
            "negative_prompt_ids must be a [batch, tokens] tensor with one row, or one for each prompt"
        )
    mask = torch.ones_like(ids) if options.negative_mask is None else options.negative_mask
    if not isinstance(mask, Tensor) or mask.shape != ids.shape:
        raise InputError("negative_prompt_attention_mask must be a tensor of negative_prompt_ids' shape")
    inputs = {"input_ids": ids.expand(len(methods), -1), "attention_mask": mask.expand(len(methods), -1)}
    return [Guidance(options.guidance_scale)] * len(methods), {"negative": inputs}
