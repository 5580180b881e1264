"""For each family, a tiny config and the real processor around a tiny tokenizer."""

import transformers as hf

from . import templates
from .vocabulary import byte_level, sentencepiece

HIDDEN = 64
TILE = {"height": 16, "width": 16}
GRIDS = [[16, 32], [32, 16], [32, 32]]
VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
VIT = {**VISION, "image_size": 16, "patch_size": 4}
# Images keep their aspect ratio here, and become 4 to 16 tokens.
FLEXIBLE_VIT = {"depth": 2, "num_heads": 2, "patch_size": 4}
FLEXIBLE_IMAGES = {"patch_size": 4, "size": {"shortest_edge": 4 * 64, "longest_edge": 16 * 64}}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
CHATML = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}


def _decoder(tokenizer, rope=None, **fields):
    return {
        "vocab_size": len(tokenizer),
        "hidden_size": HIDDEN,
        "intermediate_size": 96,
        "num_hidden_layers": 6,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        # A low base, so that every rotated pair turns noticeably within a short prompt.
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, **(rope or {})},
        "tie_word_embeddings": False,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
        **fields,
    }


def _llava(config_class, processor_class, image_class, template, decoder, **tiling):
    tokenizer = sentencepiece(
        [], prefix_space=True, bos_token="<s>", eos_token="</s>", pad_token="<pad>", image_token="<image>"
    )
    config = config_class(
        text_config=_decoder(tokenizer, **decoder),
        vision_config={"model_type": "clip_vision_model", **VIT},
        image_token_index=tokenizer.image_token_id,
        image_seq_length=16,
        **tiling,
    )
    return config, processor_class(
        image_class(size={"shortest_edge": 16}, crop_size=TILE, **tiling),
        tokenizer,
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=template,
    )


def llava():
    classes = hf.LlavaConfig, hf.LlavaProcessor, hf.CLIPImageProcessor
    return _llava(*classes, templates.LLAVA, {"model_type": "llama"})


def llava_next():
    classes = hf.LlavaNextConfig, hf.LlavaNextProcessor, hf.LlavaNextImageProcessor
    decoder = {"model_type": "mistral", "sliding_window": None}
    return _llava(*classes, templates.LLAVA_NEXT, decoder, image_grid_pinpoints=GRIDS[:2])


def llava_onevision():
    tokenizer = byte_level(["<|im_start|>"], image_token="<image>", video_token="<video>", **CHATML)
    config = hf.LlavaOnevisionConfig(
        text_config=_decoder(tokenizer, model_type="qwen2"),
        vision_config={"model_type": "siglip_vision_model", **VIT, "patch_size": 8, "vision_use_head": False},
        image_token_index=tokenizer.image_token_id,
        video_token_index=tokenizer.video_token_id,
        image_grid_pinpoints=GRIDS,
    )
    return config, hf.LlavaOnevisionProcessor(
        hf.LlavaOnevisionImageProcessor(size=TILE, image_grid_pinpoints=GRIDS),
        tokenizer,
        hf.LlavaOnevisionVideoProcessor(),
        num_image_tokens=4,
        vision_feature_select_strategy="full",
        chat_template=templates.LLAVA_ONEVISION,
    )


def _idefics3(config_class, image_class):
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer = byte_level(
        ["<fake_token_around_image>", "<image>", "<global-img>", *tiles],
        bos_token="<|im_start|>",
        eos_token="<end_of_utterance>",
        pad_token="<|im_end|>",
    )
    config = config_class(
        text_config=_decoder(tokenizer, model_type="llama"),
        vision_config=VIT,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    images = image_class(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    return config, hf.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=templates.IDEFICS3)


def idefics3():
    return _idefics3(hf.Idefics3Config, hf.Idefics3ImageProcessor)


def smolvlm():
    # SmolVLMProcessor lays out images as Idefics3Processor does, but cannot be built without num2words.
    return _idefics3(hf.SmolVLMConfig, hf.SmolVLMImageProcessor)


def _qwen(config_class, processor_class, video_class, template, vision, **decoder):
    tokens = {
        "image_token": "<|image_pad|>",
        "video_token": "<|video_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
    }
    tokenizer = byte_level(["<|im_start|>", "<think>", "</think>"], **tokens, **CHATML)
    config = config_class(
        text_config=_decoder(tokenizer, **decoder),
        vision_config={**FLEXIBLE_VIT, **vision},
        **{f"{role}_id": tokenizer.convert_tokens_to_ids(token) for role, token in tokens.items()},
    )
    images = hf.Qwen2VLImageProcessor(**FLEXIBLE_IMAGES)
    return config, processor_class(images, tokenizer, video_class(), chat_template=template)


QWEN_VIT = {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": HIDDEN}


def qwen2_vl():
    classes = hf.Qwen2VLConfig, hf.Qwen2VLProcessor, hf.Qwen2VLVideoProcessor
    vision = {"embed_dim": 32, "hidden_size": HIDDEN, "mlp_ratio": 2}
    return _qwen(*classes, templates.QWEN2_VL, vision, rope={"mrope_section": [2, 3, 3]})


def qwen2_5_vl():
    classes = hf.Qwen2_5_VLConfig, hf.Qwen2_5_VLProcessor, hf.Qwen2VLVideoProcessor
    vision = {**QWEN_VIT, "window_size": 16, "fullatt_block_indexes": [1]}
    return _qwen(*classes, templates.QWEN2_VL, vision, rope={"mrope_section": [2, 3, 3]})


def qwen3_vl(config_class=hf.Qwen3VLConfig, **decoder):
    classes = config_class, hf.Qwen3VLProcessor, hf.Qwen3VLVideoProcessor
    vision = {**QWEN_VIT, "depth": 3, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
    rope = {"mrope_section": [4, 2, 2], "mrope_interleaved": True}
    return _qwen(*classes, templates.QWEN3_VL, vision, rope=rope, head_dim=16, **decoder)


def qwen3_vl_moe():
    return qwen3_vl(hf.Qwen3VLMoeConfig, **EXPERTS, mlp_only_layers=[1])


def qwen3_5():
    return _qwen(
        *(hf.Qwen3_5Config, hf.Qwen3VLProcessor, hf.Qwen3VLVideoProcessor),
        templates.QWEN3_5,
        {**QWEN_VIT, "num_position_embeddings": 16},
        rope={"mrope_section": [2, 1, 1], "mrope_interleaved": True, "partial_rotary_factor": 0.5},
        head_dim=16,
        layer_types=["linear_attention", "full_attention"] * 3,
        linear_key_head_dim=16,
        linear_value_head_dim=16,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
    )


def internvl():
    tokenizer = byte_level(
        ["<|im_start|>"],
        start_image_token="<img>",
        end_image_token="</img>",
        context_image_token="<IMG_CONTEXT>",
        video_token="<video>",
        **CHATML,
    )
    config = hf.InternVLConfig(
        text_config=_decoder(tokenizer, model_type="qwen2"),
        vision_config={**VISION, "image_size": [16, 16], "patch_size": [4, 4]},
        image_token_id=tokenizer.context_image_token_id,
        image_seq_length=4,
        tie_word_embeddings=False,
    )
    return config, hf.InternVLProcessor(
        hf.GotOcr2ImageProcessor(size=TILE, max_patches=4),
        tokenizer,
        hf.InternVLVideoProcessor(),
        image_seq_length=4,
        chat_template=templates.INTERNVL,
    )


def mllama():
    tokenizer = byte_level(
        ["<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"],
        bos_token="<|begin_of_text|>",
        eos_token="<|eot_id|>",
        pad_token="<|finetune_right_pad_id|>",
        image_token="<|image|>",
    )
    vision = {key: value for key, value in VIT.items() if key != "num_attention_heads"}
    config = hf.MllamaConfig(
        # As in the real model, the image token has an embedding but no logit.
        text_config=_decoder(tokenizer, cross_attention_layers=[1, 4], vocab_size=tokenizer.image_token_id),
        vision_config={
            **vision,
            "attention_heads": 2,
            "num_global_layers": 1,
            "intermediate_layers_indices": [0],
            "vision_output_dim": 64,
        },
        image_token_index=tokenizer.image_token_id,
    )
    images = hf.MllamaImageProcessor(size=TILE, max_image_tiles=4)
    return config, hf.MllamaProcessor(images, tokenizer, chat_template=templates.MLLAMA)


def _glm4v(config_class, **decoder):
    tokens = {
        "image_token": "<|image|>",
        "video_token": "<|video|>",
        "image_start_token": "<|begin_of_image|>",
        "image_end_token": "<|end_of_image|>",
        "video_start_token": "<|begin_of_video|>",
        "video_end_token": "<|end_of_video|>",
    }
    specials = ["[gMASK]", "<sop>", "<|system|>", "<|assistant|>"]
    tokenizer = byte_level(specials, eos_token="<|user|>", pad_token="<|endoftext|>", **tokens)
    rope = {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
    config = config_class(
        text_config=_decoder(tokenizer, rope, **decoder),
        vision_config={**FLEXIBLE_VIT, **QWEN_VIT, "image_size": 16},
        **{f"{role}_id": tokenizer.convert_tokens_to_ids(token) for role, token in tokens.items()},
    )
    # This processor counts an image's pixels twice, as two video frames.
    images = hf.Glm4vImageProcessor(patch_size=4, size={"shortest_edge": 8 * 64, "longest_edge": 32 * 64})
    return config, hf.Glm4vProcessor(
        images, tokenizer, hf.Glm4vVideoProcessor(), chat_template=templates.GLM4V
    )


def glm4v():
    return _glm4v(hf.Glm4vConfig)


def glm4v_moe():
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    return _glm4v(hf.Glm4vMoeConfig, head_dim=16, **experts)


def gemma3():
    tokenizer = sentencepiece(
        ["<start_of_turn>"],
        prefix_space=False,
        bos_token="<bos>",
        eos_token="<end_of_turn>",
        pad_token="<pad>",
        boi_token="<start_of_image>",
        eoi_token="<end_of_image>",
        image_token="<image_soft_token>",
    )
    config = hf.Gemma3Config(
        text_config=_decoder(
            tokenizer,
            head_dim=16,
            query_pre_attn_scalar=12,
            sliding_window=12,
            layer_types=["sliding_attention", "full_attention"] * 3,
            rope_parameters={
                "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
                "full_attention": {"rope_type": "linear", "rope_theta": 1000.0, "factor": 2.0},
            },
        ),
        vision_config={**VIT, "image_size": 24, "vision_use_head": False},
        mm_tokens_per_image=9,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
        tie_word_embeddings=False,
    )
    images = hf.Gemma3ImageProcessor(size={"height": 24, "width": 24})
    return config, hf.Gemma3Processor(images, tokenizer, chat_template=templates.GEMMA3, image_seq_length=9)


def mistral3(model_type="mistral", rope=None):
    named = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    tokenizer = byte_level(["[IMG]", "[IMG_BREAK]", "[IMG_END]", "[INST]", "[/INST]"], **named)
    config = hf.Mistral3Config(
        text_config=_decoder(tokenizer, rope, model_type=model_type, sliding_window=None, head_dim=16),
        vision_config={"model_type": "pixtral", **VIT, "image_size": 32, "head_dim": 16},
        image_token_index=tokenizer.convert_tokens_to_ids("[IMG]"),
        tie_word_embeddings=False,
    )
    images = hf.PixtralImageProcessor(size={"longest_edge": 32}, patch_size={"height": 4, "width": 4})
    return config, hf.PixtralProcessor(
        images, tokenizer, patch_size=4, spatial_merge_size=2, chat_template=templates.MISTRAL3
    )


BUILDERS = {
    builder.__name__: builder
    for builder in (
        *(llava, llava_next, llava_onevision, idefics3, smolvlm, qwen2_vl, qwen2_5_vl, qwen3_vl, internvl),
        *(mllama, glm4v, glm4v_moe, gemma3, qwen3_5, qwen3_vl_moe, mistral3),
    )
}
