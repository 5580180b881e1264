"""Tiny random-weight models of every supported family, with their real processors. Nothing is downloaded."""

from functools import cache

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig

from contrafuse import HTDC

from .families import BUILDERS
from .relatives import RELATIVES, TEXT_ONLY, UNLISTED
from .samples import conversation, picture
from .weights import randomise

__all__ = ["FAMILIES", "TEXT_ONLY", "UNLISTED", "build", "conversation", "htdc_for", "load", "picture"]

FAMILIES = tuple(BUILDERS)


def build(name):
    """A fresh (model, processor) in fp32 on the CPU, for tests that alter either. Always the same weights."""
    config, processor = (BUILDERS | RELATIVES)[name]()
    tokenizer = getattr(processor, "tokenizer", processor)
    kind = AutoModelForCausalLM if tokenizer is processor else AutoModelForImageTextToText
    with torch.random.fork_rng(devices=[]):
        model = kind.from_config(config, dtype=torch.float32).eval()
    randomise(model, silent_tokens=list(tokenizer.added_tokens_decoder))
    model.generation_config = GenerationConfig(
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    if hasattr(model, "qformer"):
        model.language_model.generation_config = model.generation_config
    return model, processor


@cache
def load(name):
    """As `build`, but shared by all tests, which must leave it as it is."""
    return build(name)


def htdc_for(name, **fields):
    """An HTDC that triggers on about half of this family's steps."""
    return HTDC(**{"trigger_center": 0.92, **fields})
