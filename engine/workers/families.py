"""Which models the fused decoder computes exactly. Everything else goes to the transformers runner."""

import logging
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedConfig

from .alterations import alteration
from .decoder import Decoder
from .int8 import Int8Linear


class Family(NamedTuple):
    position_axes: int = 1
    """3 for M-RoPE."""
    deepstack: bool = False
    """More image features are added after the first layers."""


FAMILIES = {
    "llava": Family(),
    "llava_next": Family(),
    "llava_onevision": Family(),
    "idefics3": Family(),
    "smolvlm": Family(),
    "internvl": Family(),
    "qwen2_vl": Family(position_axes=3),
    "qwen2_5_vl": Family(position_axes=3),
    "qwen3_vl": Family(position_axes=3, deepstack=True),
}

# The language models inside them, and whether they normalise q and k.
_QK_NORM = {
    "llama": False,
    "mistral": False,
    "qwen2": False,
    "qwen2_vl_text": False,
    "qwen2_5_vl_text": False,
    "qwen3": True,
    "qwen3_vl_text": True,
}

# Frequencies that depend on the sequence's length would differ between packed branches.
_FIXED_ROPE = ("default", "linear", "llama3", "yarn")

# Fields whose effect the decoder reads off the modules, is checked below, or is absent at inference.
_KNOWN_FIELDS = frozenset(
    """attention_bias attention_dropout bos_token_id eos_token_id head_dim hidden_act hidden_size
    initializer_range intermediate_size layer_types max_position_embeddings max_window_layers mlp_bias
    num_attention_heads num_hidden_layers num_key_value_heads pad_token_id pretraining_tp rms_norm_eps
    rope_parameters sliding_window tie_word_embeddings use_cache use_sliding_window vocab_size""".split()  # noqa: SIM905
)

_announced: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


def fused_decoder(model: Any) -> Decoder | str:
    """The model's decoder, or why it cannot be fused. A fused family's model logs each reason once."""
    family = FAMILIES.get(model.config.model_type)
    if family is None:
        return f"{model.config.model_type} is not a family of the fused decoder"
    decoder = _decoder(model, family)
    if isinstance(decoder, str) and decoder not in _announced.setdefault(model, set()):
        _announced[model].add(decoder)
        logging.getLogger("contrafuse").warning(
            "this %s model runs on the slower transformers runner, because %s",
            model.config.model_type,
            decoder,
        )
    return decoder


def _decoder(model: Any, family: Family) -> Decoder | str:
    text = model.get_decoder()
    if reason := alteration(model) or _unknown_setting(text) or _unknown_module(model, text):
        return reason
    decoder = Decoder.of(model, _QK_NORM[text.config.model_type], family.position_axes)
    parameters = dict(text.named_parameters()) | dict(model.lm_head.named_parameters("lm_head"))
    for name, module in [*text.named_modules(), ("lm_head", model.lm_head)]:
        if type(module) is Int8Linear:  # Its scale has the dtype that its weight stands for.
            parameters[f"{name}.weight"] = module.scale
    used = tree_leaves((decoder.embedding, decoder.layers, decoder.norm, decoder.head))
    pointers = {tensor.data_ptr() for tensor in used if isinstance(tensor, Tensor)}
    for name, parameter in parameters.items():
        if type(parameter.data) is not Tensor or parameter.dtype not in (
            torch.float32,
            torch.half,
            torch.bfloat16,
        ):
            return f"{name} is quantised, or not float32, float16 or bfloat16"
        if (parameter.device, parameter.dtype) != (decoder.embedding.device, decoder.embedding.dtype):
            return f"{name} has another device or dtype than the embeddings"
        if parameter.data_ptr() not in pointers or not parameter.is_contiguous():
            return f"the fused decoder cannot read {name}"
    return decoder


def _unknown_setting(text: Any) -> str | None:
    config = text.config
    if config.model_type not in _QK_NORM:
        return f"its language model is {config.model_type}"
    rope = config.rope_parameters
    if text.rotary_emb.rope_type not in _FIXED_ROPE or rope.get("partial_rotary_factor") not in (None, 1):
        return f"its RoPE is {rope}"
    layer_types = getattr(config, "layer_types", None)
    if set(layer_types) != {"full_attention"} if layer_types else getattr(config, "sliding_window", None):
        return "it has sliding-window attention"
    if not getattr(config, "is_causal", True) or len(text.layers) != config.num_hidden_layers:
        return "its config changes is_causal or num_hidden_layers"
    if text.training and config.attention_dropout:
        return "it is in training mode, with dropout"
    # Only declared fields count: the model's code reads no others, and checkpoints carry many.
    declared = vars(type(config)()).keys() - vars(PreTrainedConfig()).keys() - _KNOWN_FIELDS
    unknown = sorted(name for name in declared if not name.startswith("_") and getattr(config, name, None))
    return f"its config sets {', '.join(unknown)}" if unknown else None


def _unknown_module(model: Any, text: Any) -> str | None:
    for name, module in [*text.named_modules(), ("lm_head", model.lm_head)]:
        kind = type(module)
        if name.endswith("act_fn"):
            known = kind.__name__ in ("SiLU", "SiLUActivation")
        elif name.endswith(("_proj", "lm_head")):
            known = kind is (Int8Linear if type(model.lm_head) is Int8Linear else nn.Linear)
        elif kind is nn.Embedding:
            known = module.max_norm is None
        else:
            known = kind is nn.ModuleList or kind.__module__ == type(text).__module__
        if not known:
            return f"{name} is a {kind.__name__}"
    return None
