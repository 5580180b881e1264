"""BLIP-2 and InstructBLIP, whose `generate` encodes the image and then calls a language model's."""

from typing import Any

import torch
from torch import Tensor

FAMILIES = ("blip-2", "instructblip")


def language_model_of(model: Any) -> Any:
    """Returns the model that has the logits, the cache and the generation config. Mostly it is the same."""
    return model.language_model if model.config.model_type in FAMILIES else model


def with_prompt(model: Any, first: Tensor | None, arguments: dict[str, Any]) -> dict[str, Any]:
    """Their first argument is the pixels, and without a prompt they write a caption."""
    config, arguments = model.config, {**({} if first is None else {"pixel_values": first}), **arguments}
    if arguments.get("input_ids") is None and isinstance(pixels := arguments.get("pixel_values"), Tensor):
        start = [config.image_token_id] * config.num_query_tokens + [config.text_config.bos_token_id]
        arguments["input_ids"] = torch.tensor([start] * len(pixels), device=pixels.device)
    return arguments
