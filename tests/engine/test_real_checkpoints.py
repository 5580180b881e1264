"""Real configs and chat templates on tiny or empty weights, where a folder of them is at hand.

`CHECKPOINT_FILES` names the folder. It holds `templates/NAME.jinja`, and a folder for each checkpoint.
"""

import json
import os
from pathlib import Path

import pytest
import torch
import zoo
from agreement import assert_agrees, expected
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import contrafuse as cf
from contrafuse.workers.families import fused_decoder

FILES = Path(os.environ.get("CHECKPOINT_FILES", Path(__file__).parents[3] / "shared/data/checkpoints"))
pytestmark = pytest.mark.skipif(not FILES.is_dir(), reason="there is no folder of checkpoints' files")

TURNS = [*zoo.conversation("Is there a dog?", zoo.picture(0)), {"role": "assistant", "content": "No."}]
TURNS += zoo.conversation("What is it?")
TEMPLATES = {
    "glm-4.1v": "glm4v",
    "glm-4.5v": "glm4v_moe",
    "gemma3": "gemma3",
    "idefics3": "idefics3",
    "internvl3-hf": "internvl",
    "llava_next": "llava_next",
    "llava-onevision-hub": "llava_onevision",
    "qwen2_5_vl": "qwen2_5_vl",
    "qwen3_vl": "qwen3_vl",
    "qwen3-vl-thinking": "qwen3_vl",
    "qwen3_5_think": "qwen3_5",
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_conversation_renders_as_text_and_both_interfaces_equal_the_baseline(name):
    model, processor = zoo.build(TEMPLATES[name])
    processor.chat_template = (FILES / f"templates/{name}.jinja").read_text()
    engine = cf.Engine(model, processor)
    main = engine.branches(TURNS, "plain")["main"]
    assert "No." in main.text and "'type'" not in main.text
    for method in (cf.TPCD(), cf.ICD()):
        trace = expected(engine, TURNS, method, 6)
        assert_agrees(engine.chat(TURNS, method, max_new_tokens=6), trace)
        output = engine.generate(**main.inputs, method=method, max_new_tokens=6, return_dict_in_generate=True)
        assert_agrees(output.replies[0], trace)
    assert bool(engine.chat(TURNS, max_new_tokens=4).thought) == ("think" in name)


@pytest.mark.parametrize(
    "name",
    [
        "GLM-4.5V",
        "Qwen2.5-VL-7B-Instruct",
        "Qwen3-VL-2B-Instruct",
        "llava-1.5-7b-hf",
        "llava-v1.6-mistral-7b-hf",
    ],
)
def test_a_checkpoints_config_is_fused(name):
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(FILES / name)).bfloat16()
    assert not isinstance(reason := fused_decoder(model.eval()), str), reason


def test_internvl3s_language_model_is_fused():
    fields = json.loads((FILES / "InternVL3-1B/llm_config.excerpt.json").read_text())
    fields |= {"hidden_size": 56, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 64}
    assert (
        cf.Engine(AutoModelForCausalLM.from_config(AutoConfig.for_model(**fields)).eval()).runner == "fused"
    )


def test_qwen3_5s_config_does_not_name_the_end_of_its_turn_and_chat_finds_it():
    assert (
        AutoConfig.from_pretrained(FILES / "Qwen3.5-27B").text_config.eos_token_id == 248044
    )  # <|endoftext|>
    model, processor = zoo.build("qwen3_5")
    processor.chat_template = (FILES / "templates/qwen3_5_think.jinja").read_text()
    model.generation_config.eos_token_id = processor.tokenizer.pad_token_id
    reply = cf.Engine(model, processor).chat(TURNS, logit_bias={processor.tokenizer.eos_token_id: 100})
    assert (reply.finish_reason, len(reply.token_ids)) == ("stop", 1)
