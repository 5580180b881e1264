"""Every family, on a tiny random model in float32, against `model.generate` and the baseline."""

from dataclasses import replace

import pytest
import torch
import zoo
from agreement import assert_agrees, assert_nothing_held, changed, expected, generated, tokenized

import contrafuse as cf
from contrafuse.workers.worker import Budget

TOKENS = 20
ONE = zoo.conversation("What is in the picture?", zoo.picture(0))
TWO = zoo.conversation("Describe this image.", zoo.picture(1, (32, 64)), zoo.picture(2, 20))
TEXT = zoo.conversation("What time is it?")

families = pytest.mark.parametrize("family", zoo.FAMILIES)


def method_for(name, family):
    strong = zoo.htdc_for(family, lambda_v=2.0, lambda_x=2.0)
    return {"tpcd": cf.TPCD(), "htdc": strong, "vcd": cf.VCD(), "icd": cf.ICD()}[name]


RUNNERS = {
    "fused": "idefics3 smolvlm llava llava_next llava_onevision qwen2_vl qwen2_5_vl qwen3_vl internvl "
    "glm4v glm4v_moe gemma3 qwen3_vl_moe mistral3",
    "transformers": "mllama qwen3_5",
}


def test_each_family_has_the_documented_runner(engine_for):
    documented = {family: runner for runner, names in RUNNERS.items() for family in names.split()}
    assert {family: engine_for(family).runner for family in zoo.FAMILIES} == documented


@families
def test_plain_is_model_generate(engine_for, device, family):
    """In a padded batch too, each row is what it is alone."""
    engine = engine_for(family)
    options = {"max_new_tokens": 8, "return_dict_in_generate": True, "output_logits": True}
    for batch in ([TEXT], [ONE, TWO, ONE]):
        ours = engine.generate(**tokenized(engine.processor, batch).to(device), **options)
        for row, messages in enumerate(batch):
            theirs = engine.model.generate(**tokenized(engine.processor, messages).to(device), **options)
            assert torch.equal(ours.sequences[row, -8:], theirs.sequences[0, -8:])
            torch.testing.assert_close([z[row, None] for z in ours.logits], theirs.logits, atol=1e-3, rtol=0)


@families
@pytest.mark.parametrize("name", ["tpcd", "htdc", "vcd", "icd"])
def test_methods_equal_the_baseline(engine_for, family, name):
    engine, method = engine_for(family), method_for(name, family)
    conversations = [ONE, TWO]
    traces = [expected(engine, messages, method, TOKENS) for messages in conversations]
    chatted = [engine.chat(messages, method, max_new_tokens=TOKENS) for messages in conversations]
    engine.clear_cache()
    for reply, trace in zip(
        chatted + generated(engine, conversations, method, TOKENS), traces * 2, strict=True
    ):
        assert_agrees(reply, trace)
    assert sum(map(changed, chatted))
    if name == "htdc":
        assert {step.triggered for reply in chatted for step in reply.steps} == {True, False}
    assert_nothing_held(engine)


MORE = [
    cf.Safe(),
    cf.Pressure(),
    cf.PAI(alpha=1.0, boost=0),
    cf.DoLa(),
    cf.DeCo(),
    cf.Negative("Guess. {query}"),
    cf.M3ID(rate=0.1, confidence=0.7),
    cf.Blank(),
    cf.Blur(radius=0.2),
    cf.TPCD(plausible_k=3),
    cf.HTDC(trigger="always"),
    cf.HTDC(trigger="margin", margin=1.5),
    cf.HTDC(trigger="random", random_rate=0.5),
    cf.HTDC(trigger_center=0.9, ride_along=True),
    cf.HTDC(trigger_center=0.8, lambda_v=0, lambda_x=2, layers=(0, 2, 3, -1), null_query="Reply."),
]
EDITS = [cf.Devils(), cf.PAI(), cf.Combined(cf.Devils(), cf.VCD())]


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma3", "glm4v_moe", "mllama", "qwen3_5"])
def test_a_batch_of_mixed_methods_equals_its_singles(engine_for, family):
    engine = engine_for(family)
    methods = [cf.Plain(), *(method_for(name, family) for name in ("tpcd", "htdc", "vcd", "icd")), *MORE]
    methods += EDITS if family != "mllama" else []  # Mllama has no image keys to edit
    conversations = [[ONE, TWO][at % 2] for at in range(len(methods))]
    replies = engine.chat(conversations, methods, max_new_tokens=12, seed=4)
    for reply, messages, method in zip(replies, conversations, methods, strict=True):
        assert_agrees(reply, expected(engine, messages, method, 12, seed=4))
    assert_nothing_held(engine)


@pytest.mark.parametrize("family", [family for family in zoo.FAMILIES if family != "mllama"])
def test_an_edit_finds_each_familys_image_keys(engine_for, device, family):
    engine, method = engine_for(family), cf.Devils(layers=(0, 1, 4))
    options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    output = engine.generate(**tokenized(engine.processor, TWO).to(device), method=method, **options)
    theirs = [step.logits["main"][None] for step in expected(engine, TWO, method, 3).steps]
    torch.testing.assert_close(list(output.logits), theirs, atol=2e-3, rtol=0)


@pytest.mark.parametrize("family", ["llava", "idefics3", "qwen3_vl", "internvl"])
def test_a_row_without_an_image_in_a_padded_batch(engine_for, family):
    engine, conversations = engine_for(family), [TWO, TEXT, ONE]
    for reply, messages in zip(generated(engine, conversations, "tpcd", 6), conversations, strict=True):
        assert_agrees(reply, expected(engine, messages, cf.TPCD(), 6))


@pytest.mark.parametrize("family", ["llava", "qwen3_vl", "mllama"])
@pytest.mark.parametrize("name", ["tpcd", "vcd", "icd"])
def test_scores_at_every_step_are_the_definitions(engine_for, device, family, name):
    engine, method = engine_for(family), method_for(name, family)
    inputs = tokenized(engine.processor, ONE).to(device)
    output = engine.generate(
        **inputs, method=method, max_new_tokens=12, return_dict_in_generate=True, output_scores=True
    )
    for ours, theirs in zip(output.scores, expected(engine, ONE, method, 12).steps, strict=True):
        torch.testing.assert_close(ours[0], theirs.scores, atol=2e-3, rtol=0)


@pytest.mark.parametrize("family", ["llava", "qwen3_vl", "gemma3"])
def test_the_transformers_runner_serves_fused_families_too(engine_for, family):
    engine = engine_for(family, runner="transformers")
    for name in ("tpcd", "htdc"):
        method = method_for(name, family)
        assert_agrees(engine.chat(TWO, method, max_new_tokens=12), expected(engine, TWO, method, 12))


@pytest.mark.parametrize("family", ["mllama", "qwen3_5", "gemma3"])
def test_the_transformers_runner_steps_a_requests_branches_in_one_pass(engine_for, family):
    engine, method = engine_for(family, runner="transformers"), cf.TPCD(beta=0)
    model, calls = engine._core.scheduler.worker._model, []
    model.register_forward_pre_hook(
        lambda _, args, given: calls.append(len(given["input_ids"])), with_kwargs=True
    )
    reply = engine.chat(ONE, method, max_new_tokens=TOKENS)
    assert calls[1 - TOKENS :] == [2] * (TOKENS - 1) and len(calls) == reply.stats.forward_passes
    assert_agrees(reply, expected(engine, ONE, method, TOKENS))


@pytest.mark.parametrize("family", [*zoo.TEXT_ONLY, "ministral3", "glm46v"])
def test_relatives_are_fused_and_equal_the_baseline(engine_for, family):
    engine, messages = engine_for(family), TEXT if family in zoo.TEXT_ONLY else TWO
    assert engine.runner == "fused"
    for method in (cf.Plain(), cf.TPCD(), cf.ICD(), cf.DoLa(), zoo.htdc_for(family, lambda_x=2.0)):
        trace = expected(engine, messages, method, TOKENS)
        assert_agrees(engine.chat(messages, method, max_new_tokens=TOKENS), trace)
        assert_agrees(generated(engine, messages, method, TOKENS)[0], trace)


def test_a_text_only_model_refuses_an_image(engine_for):
    with pytest.raises(cf.InputError, match="takes text alone"):
        engine_for("llama").chat(ONE)


def test_a_pass_never_ends_inside_an_image_whose_tokens_see_each_other(engine_for):
    engine = engine_for("gemma3")
    worker = engine._core.scheduler.worker
    worker.capabilities = replace(worker.capabilities, idle_budget=Budget(tokens=4, tiles=1))
    assert_agrees(engine.chat(TWO, "vcd", max_new_tokens=6), expected(engine, TWO, cf.VCD(), 6))
