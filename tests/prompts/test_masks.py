"""An attention mask gives what transformers gives or is refused, whatever is cached."""

import pytest
import torch
import zoo
from agreement import tokenized

import contrafuse as cf

MESSAGES = zoo.conversation("What is in the picture? Describe this image.", zoo.picture(0))
LOGITS = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}


def prepared(engine):
    inputs = tokenized(engine.processor, MESSAGES).to(engine.model.device)
    return inputs, (inputs["input_ids"][0] == engine.model.config.image_token_id).nonzero()[:, 0]


@pytest.mark.parametrize("runner", ["auto", "transformers"])
@pytest.mark.parametrize("family", ["llava", "idefics3", "qwen3_vl"])
def test_hidden_or_missing_image_tokens_are_refused_cold_and_warm(engine_for, family, runner):
    engine = engine_for(family, runner=runner)
    inputs, image = prepared(engine)
    hidden = inputs["attention_mask"].index_fill(1, image[1:3], 0)
    kept = torch.arange(hidden.shape[1], device=image.device) != image[-1]
    short = {name: value[:, kept] if value.shape == hidden.shape else value for name, value in inputs.items()}

    def answer(model):
        try:
            return model.generate(**short, max_new_tokens=2).tolist()
        except (ValueError, RuntimeError):
            return "refused"

    cold = answer(engine)
    assert cold in ("refused", answer(engine.model))
    for _ in range(2):
        with pytest.raises(cf.InputError, match="attention_mask hides image tokens"):
            engine.generate(**{**inputs, "attention_mask": hidden}, max_new_tokens=1)
        engine.generate(**inputs, max_new_tokens=1)
    assert answer(engine) == cold


@pytest.mark.parametrize("family", ["llava", "qwen3_vl", "gemma3", "qwen3_5"])
def test_hidden_text_equals_transformers_at_the_start_and_is_refused_later(engine_for, family):
    engine = engine_for(family)
    inputs, _ = prepared(engine)
    engine.generate(**inputs, max_new_tokens=1)
    for where in (slice(-9, -6), slice(-1, None)):
        mask = inputs["attention_mask"].clone()
        mask[:, where] = 0
        with pytest.raises(cf.InputError, match=r"attention_mask hides the token \d+ .*not padding"):
            engine.generate(**{**inputs, "attention_mask": mask}, max_new_tokens=1)
    inputs["attention_mask"][:, 0] = 0
    ours, theirs = (model.generate(**inputs, **LOGITS).logits for model in (engine, engine.model))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)


def test_padding_on_the_right_is_dropped(engine_for):
    engine = engine_for("llava")
    alone, _ = prepared(engine)
    padded = tokenized(engine.processor, MESSAGES, padding="max_length", max_length=99, padding_side="right")
    assert not padded["attention_mask"][0, -1]
    for each in (engine, cf.Engine(engine.model)):
        ours, theirs = (each.generate(**x.to(engine.model.device), **LOGITS).logits for x in (padded, alone))
        torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)


def test_malformed_masks_and_token_types_are_named(engine_for):
    engine = engine_for("qwen3_vl")
    inputs, _ = prepared(engine)
    additive = torch.zeros_like(inputs["attention_mask"], dtype=torch.float32)
    additive[:, 0] = -torch.inf
    for name, value in (("attention_mask", additive), ("mm_token_type_ids", additive[:, 1:].long())):
        with pytest.raises(cf.InputError, match=f"{name} must"):
            engine.generate(**{**inputs, name: value}, max_new_tokens=1)
