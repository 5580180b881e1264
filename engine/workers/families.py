"""Which models the fused decoder computes exactly. Everything else goes to the transformers runner."""

import logging
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedConfig

from ..qformer import language_model_of
from .alterations import alteration
from .decoder import Blocks, Decoder
from .int8 import Int8Linear


class Family(NamedTuple):
    position_axes: int = 1
    """3 for M-RoPE."""
    deepstack: bool = False
    """More image features are added after the first layers."""
    bidirectional: bool = False
    """The tokens of an image all attend to each other."""


_EXPERTS = """decoder_sparse_step first_k_dense_replace mlp_only_layers moe_intermediate_size n_group
    n_routed_experts n_shared_experts norm_topk_prob num_experts num_experts_per_tok num_local_experts
    router_aux_loss_coef routed_scaling_factor topk_group"""

LANGUAGE_MODELS = {
    "llama": Blocks(),
    "mistral": Blocks(windows="every layer"),
    "ministral3": Blocks(windows="every layer"),
    "qwen2": Blocks(),
    "qwen2_vl_text": Blocks(),
    "qwen2_5_vl_text": Blocks(),
    "qwen3": Blocks(qk_norm=True),
    "qwen3_moe": Blocks(qk_norm=True, settings=_EXPERTS),
    "qwen3_vl_text": Blocks(qk_norm=True),
    "qwen3_vl_moe_text": Blocks(qk_norm=True, settings=_EXPERTS),
    "glm4v_text": Blocks(
        post_norms=("post_self_attn_layernorm", "post_mlp_layernorm"), rope_pairs="neighbours in a part"
    ),
    "glm4v_moe_text": Blocks(rope_pairs="halves of a part", settings=f"{_EXPERTS} partial_rotary_factor"),
    "gemma3_text": Blocks(
        qk_norm=True,
        mlp_norm="pre_feedforward_layernorm",
        post_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
        unit_offset=True,
        gelu=True,
        windows="by layer type",
        settings="hidden_activation query_pre_attn_scalar",
    ),
}

FAMILIES = {
    # Each of the language models can also stand alone.
    **dict.fromkeys(LANGUAGE_MODELS, Family()),
    "llava": Family(),
    "llava_next": Family(),
    "llava_onevision": Family(),
    "idefics3": Family(),
    "smolvlm": Family(),
    "internvl": Family(),
    "instructblip": Family(),
    "mistral3": Family(),
    "gemma3": Family(bidirectional=True),
    "qwen2_vl": Family(position_axes=3),
    "qwen2_5_vl": Family(position_axes=3),
    "qwen3_vl": Family(position_axes=3, deepstack=True),
    "qwen3_vl_moe": Family(position_axes=3, deepstack=True),
    "glm4v": Family(position_axes=3),
    "glm4v_moe": Family(position_axes=3),
    "glm46v": Family(position_axes=3),
}

# These are known to attend causally over text. Any other model is fed as `generate` feeds it, the prompt and
# then a token at a time: PaliGemma, for one, attends both ways over all of its first pass.
KNOWN_FAMILIES = {*FAMILIES, "mllama", "qwen3_5", "qwen3_5_moe", "blip-2"}

# Frequencies that depend on the sequence's length would differ between packed branches. Those of "dynamic"
# change only past the model's context, where no answer goes.
FIXED_ROPE = {"default", "linear", "llama3", "yarn", "dynamic"}

# Fields whose effect the decoder reads off the modules, is checked below, or is absent at inference.
_KNOWN_FIELDS = frozenset(
    """attention_bias attention_dropout base_model_tp_plan bos_token_id eos_token_id head_dim
    hidden_act hidden_size ignore_keys_at_rope_validation
    initializer_range intermediate_size layer_types max_position_embeddings max_window_layers mlp_bias
    num_attention_heads num_hidden_layers num_key_value_heads pad_token_id pretraining_tp rms_norm_eps
    rope_parameters sliding_window tie_word_embeddings use_cache use_sliding_window vocab_size""".split()  # noqa: SIM905
)

_announced: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


def fused_decoder(model: Any) -> Decoder | str:
    """The model's decoder, or why it cannot be fused. A fused family's model logs each reason once."""
    if model.config.model_type not in FAMILIES:
        return f"{model.config.model_type} is not a family of the fused decoder"
    decoder = alteration(model) or _checked_decoder(model)
    if isinstance(decoder, str) and decoder not in _announced.setdefault(model, set()):
        _announced[model].add(decoder)
        logging.getLogger("contrafuse").warning(
            "this %s model runs on the slower transformers runner, because %s",
            model.config.model_type,
            decoder,
        )
    return decoder


def decoder_of(model: Any) -> Decoder:
    """For a model that `fused_decoder` accepts, or its int8 twin."""
    family, own = FAMILIES[model.config.model_type], language_model_of(model)
    blocks = LANGUAGE_MODELS[own.get_decoder().config.model_type]
    return Decoder.of(own, blocks, family.position_axes, family.bidirectional)


def rope_types(text: Any) -> set[str]:
    kinds = getattr(getattr(text, "rotary_emb", None), "rope_type", "default")
    return set(kinds.values()) if isinstance(kinds, dict) else {kinds}


def _checked_decoder(model: Any) -> Decoder | str:
    text, head = language_model_of(model).get_decoder(), model.get_output_embeddings()
    if (blocks := LANGUAGE_MODELS.get(text.config.model_type)) is None:
        return f"its language model is {text.config.model_type}"
    if reason := _unknown_setting(text, blocks) or _unknown_module(text, head, blocks):
        return reason
    decoder = decoder_of(model)
    parameters = dict(text.named_parameters()) | dict(head.named_parameters("lm_head"))
    for name, module in [*text.named_modules(), ("lm_head", head)]:
        if type(module) is Int8Linear:  # Its scale has the dtype that its weight stands for.
            parameters[f"{name}.weight"] = module.scale
    used = tree_leaves((decoder.embedding, decoder.layers, decoder.norm, decoder.head))
    pointers = {tensor.data_ptr() for tensor in used if isinstance(tensor, Tensor)}
    experts = {id(p) for module in used if isinstance(module, nn.Module) for p in module.parameters()}
    for name, parameter in parameters.items():
        if id(parameter) in experts:
            continue
        if type(parameter.data) is not Tensor or parameter.dtype not in (
            torch.float32,
            torch.half,
            torch.bfloat16,
        ):
            return f"{name} is quantised, or not float32, float16 or bfloat16"
        if (parameter.device, parameter.dtype) != (decoder.embedding.device, decoder.embedding.dtype):
            return f"{name} has another device or dtype than the embeddings"
        is_read = parameter.data_ptr() in pointers or (blocks.unit_offset and name.endswith("norm.weight"))
        if not is_read or not parameter.is_contiguous():
            return f"the fused decoder cannot read {name}"
    return decoder


def _unknown_setting(text: Any, blocks: Blocks) -> str | None:
    config, rope = text.config, text.config.rope_parameters
    is_partial = rope.get("partial_rotary_factor") not in (None, 1)
    if rope_types(text) - FIXED_ROPE or (is_partial and blocks.rope_pairs == "halves"):
        return f"its RoPE is {rope}"
    layer_types = getattr(config, "layer_types", None)
    slides = (
        set(layer_types) != {"full_attention"} if layer_types else getattr(config, "sliding_window", None)
    )
    if slides and not blocks.windows:
        return "it has sliding-window attention"
    if not getattr(config, "is_causal", True) or len(text.layers) != config.num_hidden_layers:
        return "its config changes is_causal or num_hidden_layers"
    if text.training and config.attention_dropout:
        return "it is in training mode, with dropout"
    # Only declared fields count: the model's code reads no others, and checkpoints carry many.
    declared = vars(type(config)()).keys() - vars(PreTrainedConfig()).keys() - _KNOWN_FIELDS
    declared -= set(blocks.settings.split())
    unknown = sorted(name for name in declared if not name.startswith("_") and getattr(config, name, None))
    return f"its config sets {', '.join(unknown)}" if unknown else None


def _unknown_module(text: Any, head: nn.Module, blocks: Blocks) -> str | None:
    for name, module in [*text.named_modules(), ("lm_head", head)]:
        kind = type(module)
        if name.endswith(("act_fn", "activation_fn")):
            known = kind.__name__ in (("GELUTanh",) if blocks.gelu else ("SiLU", "SiLUActivation"))
        elif name.endswith(("_proj", "lm_head")):
            known = kind is (Int8Linear if type(head) is Int8Linear else nn.Linear)
        elif kind is nn.Embedding:
            known = module.max_norm is None
        else:
            known = kind is nn.ModuleList or kind.__module__ == type(text).__module__
        if not known:
            return f"{name} is a {kind.__name__}"
    return None
