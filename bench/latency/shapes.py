"""Real architectures with random weights. Speed depends on the shapes alone, so nothing is downloaded."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForImageTextToText, LlavaConfig, Qwen3VLConfig

from .settings import ShapeName

_LOGIT_SPREAD = 4.0
# Random attention averages the context. At full strength that constant drowns the token, and answers loop.
_ATTENTION_GAIN = 0.1


def _stack(layers: int, hidden: int, intermediate: int, heads: int) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
    }


def _llava(text: dict[str, Any], vision: dict[str, Any], vocabulary: int, image_size: int) -> Any:
    fields: dict[str, Any] = {
        "text_config": text
        | {"model_type": "llama", "vocab_size": vocabulary, "rms_norm_eps": 1e-5}
        | {"max_position_embeddings": 4096},
        "vision_config": vision
        | {"model_type": "clip_vision_model", "image_size": image_size, "patch_size": 14},
        "image_token_index": vocabulary - 64,
        "image_seq_length": (image_size // 14) ** 2,
    }
    return LlavaConfig(**fields)


def _qwen3_vl(text: dict[str, Any], vision: dict[str, Any], tied: bool) -> Any:
    rope = {
        "rope_type": "default",
        "rope_theta": 5e6,
        "mrope_section": [24, 20, 20],
        "mrope_interleaved": True,
    }
    fields: dict[str, Any] = {
        "text_config": text
        | {"vocab_size": 151936, "num_key_value_heads": 8, "head_dim": 128}
        | {"max_position_embeddings": 262144, "rope_parameters": rope},
        "vision_config": vision | {"num_heads": 16, "patch_size": 16, "out_hidden_size": text["hidden_size"]},
        "tie_word_embeddings": tied,
    }
    return Qwen3VLConfig(**fields)


def _qwen3_tower(depth: int, hidden: int, intermediate: int, deepstack: list[int]) -> dict[str, Any]:
    sizes = {"depth": depth, "hidden_size": hidden, "intermediate_size": intermediate}
    return sizes | {"deepstack_visual_indexes": deepstack}


def _decoder_of(family: str, text: dict[str, Any], **rope: Any) -> Any:
    """About two billion weights in the family's own blocks, beside a tower of one layer that never runs."""
    text = _stack(28, 2048, 6144, 16) | {"num_key_value_heads": 8, "vocab_size": 151936} | text
    text |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, **rope}} if rope else {}
    config = AutoConfig.for_model(family, text_config=text, tie_word_embeddings=False)
    for depth in {"depth", "num_hidden_layers"} & vars(config.vision_config).keys():
        setattr(config.vision_config, depth, 1)
    return config


_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 768, "head_dim": 128}

CONFIGS: dict[ShapeName, Callable[[], Any]] = {
    "llava-1.5-7b": lambda: _llava(_stack(32, 4096, 11008, 32), _stack(24, 1024, 4096, 16), 32064, 336),
    "qwen3-vl-8b": lambda: _qwen3_vl(
        _stack(36, 4096, 12288, 32), _qwen3_tower(27, 1152, 4304, [8, 16, 24]), tied=False
    ),
    "qwen3-vl-2b": lambda: _qwen3_vl(
        _stack(28, 2048, 6144, 16), _qwen3_tower(24, 1024, 4096, [5, 11, 17]), tied=True
    ),
    "gemma3-2b": lambda: _decoder_of("gemma3", {"head_dim": 128, "sliding_window": 1024}),
    "glm4v-2b": lambda: _decoder_of("glm4v", {}, partial_rotary_factor=0.5, mrope_section=[8, 12, 12]),
    "mistral3-2b": lambda: _decoder_of("mistral3", {"model_type": "mistral", "sliding_window": None}),
    "qwen3-vl-moe-2b": lambda: _decoder_of(
        "qwen3_vl_moe", _EXPERTS | {"num_hidden_layers": 16}, mrope_section=[24, 20, 20]
    ),
    "qwen3.5-2b": lambda: _decoder_of("qwen3_5", {"num_hidden_layers": 24, "head_dim": 128}),
    "tiny": lambda: _llava(_stack(4, 64, 128, 2), _stack(2, 32, 64, 2), 512, 56),
}


@torch.no_grad()
def random_model(shape: ShapeName, dtype: torch.dtype, device: torch.device) -> Any:
    """Seeded, and drawn once, on the device. Scaled so that answers vary and HTDC's layers disagree."""
    with torch.device("meta"):
        model: Any = AutoModelForImageTextToText.from_config(CONFIGS[shape](), dtype=dtype)
    model.to_empty(device=device)
    model.tie_weights()
    generator = torch.Generator(device).manual_seed(0)
    readouts = (model.get_input_embeddings().weight, model.get_output_embeddings().weight)
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.fill_("norm" in name and name.endswith("weight"))
        else:
            gain = _ATTENTION_GAIN if "o_proj" in name else 1.0
            gain = _LOGIT_SPREAD if any(weight is readout for readout in readouts) else gain
            bound = gain * (3 / (weight.shape[-1] if "experts" in name else weight[0].numel())) ** 0.5
            weight.uniform_(-bound, bound, generator=generator)
        weight._is_hf_initialized = True
    model.initialize_weights()  # what is left: the buffers, such as RoPE's frequencies
    return model.eval()
