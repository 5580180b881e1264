"""Tiny models that only some tests use: text-only ones, the BLIPs, and unlisted classes."""

from functools import partial

import transformers as hf

from . import families, templates
from .families import CHATML, EXPERTS, HIDDEN, TILE, VISION, VIT, _decoder
from .vocabulary import byte_level, sentencepiece

SIGLIP = {"model_type": "siglip_vision_model", **VIT, "vision_use_head": False}


def _text_only(model_type, **fields):
    tokenizer = byte_level(["<|im_start|>"], **CHATML)
    tokenizer.chat_template = templates.TEXT_ONLY
    return hf.AutoConfig.for_model(model_type, **_decoder(tokenizer, **fields)), tokenizer


def gemma3_text():
    config, processor = families.gemma3()
    processor.tokenizer.chat_template = processor.chat_template
    config.text_config.tie_word_embeddings = False
    return config.text_config, processor.tokenizer


def glm46v():
    config, processor = families.glm4v()
    return hf.Glm46VConfig(**{**config.to_dict(), "model_type": "glm46v"}), processor


def _blip(config_class, processor_class, decoder, *qformer_tokenizer):
    tokenizer = sentencepiece([], prefix_space=True, bos_token="<s>", eos_token="</s>", pad_token="<pad>")
    images = hf.BlipImageProcessor(size=TILE)
    processor = processor_class(images, tokenizer, *qformer_tokenizer, num_query_tokens=4)
    config = config_class(
        text_config=_decoder(tokenizer, **decoder),
        vision_config=VIT,
        qformer_config={**VISION, "vocab_size": 1024, "encoder_hidden_size": 32},
        num_query_tokens=4,
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    return config, processor


def instructblip():
    qformer = byte_level([], pad_token="[PAD]")
    qformer.padding_side = "right"
    return _blip(hf.InstructBlipConfig, hf.InstructBlipProcessor, {"model_type": "llama"}, qformer)


def blip2():
    decoder = {"model_type": "opt", "ffn_dim": 96, "word_embed_proj_dim": HIDDEN, "num_key_value_heads": 4}
    return _blip(hf.Blip2Config, hf.Blip2Processor, decoder)


def idefics2():
    tokenizer = byte_level(
        ["<fake_token_around_image>", "<image>"],
        bos_token="<s>",
        eos_token="<end_of_utterance>",
        pad_token="<pad>",
    )
    perceiver = {
        "hidden_size": HIDDEN,
        "resampler_n_latents": 4,
        "resampler_depth": 1,
        "resampler_n_heads": 4,
    }
    config = hf.Idefics2Config(
        text_config=_decoder(tokenizer, model_type="mistral"),
        vision_config={**VIT, "image_size": 32},
        perceiver_config={**perceiver, "resampler_head_dim": 16},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
    )
    images = hf.Idefics2ImageProcessor(size={"shortest_edge": 8, "longest_edge": 32})
    return config, hf.Idefics2Processor(images, tokenizer, image_seq_len=4, chat_template=templates.IDEFICS3)


def lfm2_vl():
    marks = ["<|im_start|>", "<|image_start|>", "<|image_end|>", "<|img_thumbnail|>"]
    tokenizer = byte_level(marks, image_token="<image>", **CHATML)
    config = hf.Lfm2VlConfig(
        text_config=_decoder(tokenizer, model_type="lfm2", layer_types=["conv", "full_attention"] * 3),
        vision_config={"model_type": "siglip2_vision_model", **VISION, "patch_size": 4, "num_patches": 16},
        image_token_id=tokenizer.image_token_id,
        projector_hidden_size=32,
        tie_word_embeddings=False,
    )
    sizes = {"encoder_patch_size": 4, "tile_size": 32, "min_image_tokens": 4, "max_image_tokens": 16}
    images = hf.Lfm2VlImageProcessor(**sizes, min_tiles=1, max_tiles=1, do_image_splitting=False)
    return config, hf.Lfm2VlProcessor(images, tokenizer, chat_template=templates.chatml("<image>"))


def aya_vision():
    marks = [
        "<|START_OF_IMG|>",
        "<|END_OF_IMG|>",
        "<|IMG_PATCH|>",
        "<|IMG_LINE_BREAK|>",
        "TILE",
        "TILE_GLOBAL",
    ]
    tokenizer = byte_level(["<|im_start|>", "<image>", *marks], **CHATML)
    config = hf.AyaVisionConfig(
        text_config=_decoder(tokenizer, model_type="cohere2"),
        vision_config=SIGLIP,
        image_token_index=tokenizer.convert_tokens_to_ids("<|IMG_PATCH|>"),
        tie_word_embeddings=False,
    )
    images = hf.GotOcr2ImageProcessor(size=TILE, max_patches=4, crop_to_patches=True)
    template = templates.chatml("<image>")
    return config, hf.AyaVisionProcessor(images, tokenizer, patch_size=8, img_size=16, chat_template=template)


def cohere2_vision():
    marks = {
        "boi_token": "<boi>",
        "eoi_token": "<eoi>",
        "img_line_break_token": "<br>",
        "image_token": "<image>",
    }
    tokenizer = byte_level(["<|im_start|>"], **marks, **CHATML)
    config = hf.Cohere2VisionConfig(
        text_config=_decoder(tokenizer, model_type="cohere2"),
        vision_config=SIGLIP,
        image_token_id=tokenizer.image_token_id,
        alignment_intermediate_size=32,
        tie_word_embeddings=False,
    )
    images = hf.Cohere2VisionImageProcessor(size=TILE, max_patches=4, patch_size=2)
    return config, hf.Cohere2VisionProcessor(images, tokenizer, chat_template=templates.chatml("<image>"))


def deepseek_vl():
    tokenizer = byte_level(["<|im_start|>"], image_token="<image>", **CHATML)
    config = hf.DeepseekVLConfig(
        text_config=_decoder(tokenizer, model_type="llama"),
        vision_config=SIGLIP,
        image_token_id=tokenizer.image_token_id,
        tie_word_embeddings=False,
    )
    images, template = hf.DeepseekVLImageProcessor(size=TILE, min_size=4), templates.chatml("<image>")
    return config, hf.DeepseekVLProcessor(images, tokenizer, chat_template=template, num_image_tokens=16)


def vipllava():
    classes = (
        partial(hf.VipLlavaConfig, vision_feature_layers=[-2, -1]),
        hf.LlavaProcessor,
        hf.CLIPImageProcessor,
    )
    return families._llava(*classes, templates.LLAVA, {"model_type": "llama"})


TEXT_ONLY = {
    "llama": partial(_text_only, "llama"),
    "mistral": partial(_text_only, "mistral", sliding_window=9),
    "qwen2": partial(_text_only, "qwen2"),
    "qwen3": partial(_text_only, "qwen3", head_dim=16),
    "qwen3_moe": partial(_text_only, "qwen3_moe", head_dim=16, **EXPERTS),
    "gemma3_text": gemma3_text,
}
UNLISTED = {
    one.__name__: one for one in (idefics2, lfm2_vl, aya_vision, cohere2_vision, deepseek_vl, vipllava)
}
# Its queries grow with the position, here from the ninth token on.
_GROWING = {"llama_4_scaling_beta": 0.5, "original_max_position_embeddings": 8}
RELATIVES = {
    **TEXT_ONLY,
    **UNLISTED,
    **{one.__name__: one for one in (glm46v, instructblip, blip2)},
    "ministral3": partial(families.mistral3, "ministral3", _GROWING),
}
