"""The engine through `model.generate` and `pipeline`, and what it needs of transformers."""

import re
from pathlib import Path

import pytest
import torch
import transformers
import zoo

import contrafuse as cf
from contrafuse import internals

MESSAGES = zoo.conversation("Describe this image.", zoo.picture(0))


def inputs_for(engine, conversations=(MESSAGES,)):
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = engine.processor.apply_chat_template(
        [*conversations], processor_kwargs={"padding": True}, **options
    )
    return inputs.to(engine.model.device)


@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_every_family_gives_what_the_engine_gives(engine_for, family):
    engine = engine_for(family)
    inputs = inputs_for(engine, [MESSAGES, zoo.conversation("What", zoo.picture(1))])
    options = {"method": "vcd", "max_new_tokens": 6}
    through = engine.model.generate(**inputs, custom_generate=engine.custom_generate, **options)
    assert through.tolist() == engine.generate(**inputs, **options).tolist()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_length": 60},
        {"max_new_tokens": 6, "min_new_tokens": 3, "repetition_penalty": 1.5, "no_repeat_ngram_size": 1},
        {"max_new_tokens": 6, "do_sample": True, "temperature": 3.0, "seed": 1, "num_return_sequences": 2},
        {"max_new_tokens": 4, "num_beams": 2},
        {"max_new_tokens": 30, "stop_strings": ["e"]},
        {"generation_config": transformers.GenerationConfig(max_new_tokens=5, repetition_penalty=3.0)},
        {"max_new_tokens": 4, "logits_processor": [lambda ids, scores: -scores]},
        {"max_new_tokens": 4, "prefix_allowed_tokens_fn": lambda row, ids: [70, 71]},
        {"stopping_criteria": [lambda ids, scores, **_: ids[:, -1] > 0]},
        {
            "max_new_tokens": 4,
            "method": "plain",
            "guidance_scale": 3.0,
            "negative_prompt_ids": torch.tensor([[70]]),
        },
    ],
    ids=lambda options: "-".join(options),
)
def test_options_take_effect_once(engine_for, options):
    engine, options = engine_for(), {"method": "tpcd", **options}
    inputs = inputs_for(engine)
    through = engine.model.generate(**inputs, custom_generate=engine.custom_generate, **options)
    assert through.tolist() == engine.generate(**inputs, **options).tolist()


def test_a_pipeline_uses_the_method(engine_for):
    engine = engine_for()
    pipe = transformers.pipeline(
        "image-text-to-text", model=engine.model, processor=engine.processor, device=engine.model.device
    )
    options = {
        "custom_generate": engine.custom_generate,
        "method": "tpcd",
        "max_new_tokens": 8,
        "do_sample": False,
    }
    (output,) = pipe(text=MESSAGES, generate_kwargs=options, return_full_text=False)
    contrasted, plain = (engine.chat(MESSAGES, method, max_new_tokens=8).text for method in ("tpcd", "plain"))
    assert output["generated_text"].strip() == contrasted != plain


def test_a_streamer_gets_every_token_once_and_is_ended_even_by_an_error(engine_for):
    engine = engine_for()
    options = {**inputs_for(engine), "custom_generate": engine.custom_generate, "max_new_tokens": 8}

    def streamer():
        return transformers.TextIteratorStreamer(engine.tokenizer, skip_prompt=True, timeout=10)

    engine.model.generate(**options, method="vcd", streamer=(heard := streamer()))
    assert "".join(heard).strip() == engine.chat(MESSAGES, "vcd", max_new_tokens=8).text
    with pytest.raises(cf.InputError, match="unknown method"):
        engine.model.generate(**options, method="nothing", streamer=(heard := streamer()))
    assert "".join(heard) == ""


def test_what_the_engine_cannot_honour_is_refused(engine_for):
    engine, other = engine_for(), engine_for("smolvlm")
    inputs = inputs_for(engine)
    with pytest.raises(cf.InputError, match="position_ids"):
        engine.model.generate(
            **inputs, custom_generate=engine.custom_generate, position_ids=inputs["input_ids"]
        )
    with pytest.raises(cf.InputError, match="another model"):
        engine.model.generate(**inputs, custom_generate=other.custom_generate)
    with pytest.raises(cf.InputError, match=r"for model\.generate to call"):
        engine.custom_generate(engine.model, inputs["input_ids"], None)


def test_a_missing_private_method_names_the_supported_versions(engine_for, monkeypatch):
    engine = engine_for()
    monkeypatch.delattr(transformers.GenerationMixin, "_get_stopping_criteria")
    with pytest.raises(cf.InputError, match=r"has no _get_stopping_criteria.*5\.17 to"):
        engine.chat(MESSAGES)


def test_private_generation_methods_are_called_from_one_file():
    private = "|".join(name for name in vars(transformers.GenerationMixin) if re.match("_[a-z]+_", name))
    files = Path(internals.__file__).parent.rglob("*.py")
    assert [path.name for path in files if re.search(rf"\b({private})\b", path.read_text())] == [
        "internals.py"
    ]


def test_an_option_that_repeats_the_checkpoints_own_is_kept():
    engine = cf.Engine(*zoo.build("idefics3"))
    engine.model.generation_config.repetition_penalty = 9.0
    options = {**inputs_for(engine), "max_new_tokens": 12, "use_model_defaults": False}
    through = engine.model.generate(custom_generate=engine.custom_generate, repetition_penalty=9.0, **options)
    assert through.tolist() == engine.generate(repetition_penalty=9.0, **options).tolist()
    assert through.tolist() != engine.generate(**options).tolist()
