"""SmolVLM on pictures. Set CONTRAFUSE_TEST_PHOTOS to a folder to use its first photographs instead."""

import functools
import os
from pathlib import Path

import pytest
import torch
from agreement import assert_agrees, changed, expected, generated, tokenized
from matplotlib import cbook
from zoo import conversation

import contrafuse as cf
from contrafuse.methods import tuned
from contrafuse.prompts.images import load_image

pytestmark = pytest.mark.weights
ONE_TILE = {"do_image_splitting": False}
# Wider than the default trigger, so that a short answer holds steps of every kind.
METHODS = [cf.TPCD(), cf.HTDC(trigger_center=0.7, lambda_v=1.0), cf.VCD(), cf.ICD()]


@functools.cache
def conversations():
    if folder := os.environ.get("CONTRAFUSE_TEST_PHOTOS"):
        photos = [load_image(path) for path in sorted(Path(folder).iterdir())[:5]]
    else:  # a public-domain portrait that matplotlib ships, whole and in part
        portrait = load_image(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
        photos = [portrait, portrait.crop((0, 300, 512, 600))]
    return [conversation("Describe this image.", photo) for photo in photos]


@pytest.fixture(scope="module")
def engine():
    torch.backends.cudnn.allow_tf32 = False
    return cf.Engine.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct", dtype="float32")


def check(engine, asked, method, tokens):
    one_tile = {"processor_kwargs": ONE_TILE}
    chatted = engine.chat(asked, method, max_new_tokens=tokens, **one_tile)
    for messages, *replies in zip(
        asked, chatted, generated(engine, asked, method, tokens, **one_tile), strict=True
    ):
        trace = expected(engine, messages, method, tokens, **one_tile)
        for reply in replies:
            assert_agrees(reply, trace)
    return chatted


@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.name)
def test_methods_give_the_baselines_tokens(engine, method):
    replies = check(engine, conversations(), method, 20)
    assert sum(map(changed, replies))
    if method.name == "htdc":
        assert {step.triggered for reply in replies for step in reply.steps} == {True, False}


@pytest.mark.parametrize("method", [cf.Devils(), cf.DoLa()], ids=lambda method: method.name)
def test_an_edit_and_a_layer_method_give_the_baselines_tokens(engine, method):
    messages, options = conversations()[0], {"processor_kwargs": ONE_TILE}
    plain, reply = (engine.chat(messages, own, max_new_tokens=20, **options) for own in (cf.Plain(), method))
    assert_agrees(reply, expected(engine, messages, method, 20, **options))
    assert reply.token_ids != plain.token_ids


def test_plain_is_model_generate_on_a_tiled_image(engine):
    inputs = tokenized(engine.processor, conversations()[1], size={"longest_edge": 1024}).to(
        engine.model.device
    )
    assert inputs["pixel_values"].shape[1] > 1
    assert torch.equal(
        engine.generate(**inputs, max_new_tokens=20), engine.model.generate(**inputs, max_new_tokens=20)
    )


def test_bfloat16_is_no_less_exact_than_in_transformers(engine):
    rounded = cf.Engine.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct", dtype="bfloat16")
    inputs = tokenized(engine.processor, conversations()[0], **ONE_TILE).to(engine.model.device)
    options = {**inputs, "max_new_tokens": 20, "return_dict_in_generate": True, "output_logits": True}
    truth = engine.model.generate(**options)
    options["prefix_allowed_tokens_fn"] = lambda row, ids: [int(truth.sequences[0, len(ids)])]
    ours, theirs = (
        torch.cat(model.generate(**options).logits) - torch.cat(truth.logits)
        for model in (rounded, rounded.model)
    )
    assert ours.square().mean().sqrt() <= 1.5 * theirs.square().mean().sqrt()
    assert ours.abs().max() <= 1.5 * theirs.abs().max()


def assert_tuned(engine, file):
    """The package's file for this checkpoint is found, and changes the model's odds."""
    options = {"max_new_tokens": 6, "logprobs": 0, "processor_kwargs": ONE_TILE}
    found, named, plain = (
        [step.logprob for step in engine.chat(conversations()[0], method, **options).steps]
        for method in ("tuned", tuned.FOLDER / file, "plain")
    )
    assert found == pytest.approx(named, abs=1e-2) and found != pytest.approx(plain, abs=1e-2)


def test_tuned_knows_the_checkpoint_in_int8_too_which_stays_near_float32(engine):
    rounded = cf.Engine.from_pretrained(
        "HuggingFaceTB/SmolVLM-256M-Instruct", dtype="float32", quantize="int8"
    )
    for one in (engine, rounded):
        assert_tuned(one, "SmolVLM-256M-Instruct.json")
    inputs = tokenized(engine.processor, conversations()[0], **ONE_TILE).to(engine.model.device)
    options = {**inputs, "max_new_tokens": 64, "return_dict_in_generate": True, "output_logits": True}
    truth = engine.generate(**options)
    options["prefix_allowed_tokens_fn"] = lambda row, ids: [int(truth.sequences[0, len(ids)])]
    p, q = (torch.cat(output.logits).log_softmax(1) for output in (truth, rounded.generate(**options)))
    assert 0 < (p.exp() * (p - q)).sum(1).mean() < 0.01  # Over many captions it is 0.003.


def test_the_larger_model():
    engine = cf.Engine.from_pretrained("HuggingFaceTB/SmolVLM-500M-Instruct", dtype="float32")
    for method in (cf.Plain(), *METHODS):
        check(engine, conversations()[:1], method, 10)
    assert_tuned(engine, "SmolVLM-500M-Instruct.json")


def test_a_text_only_model_loads_fused_and_equals_the_baseline():
    engine = cf.Engine.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32", frozen=True)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    assert engine.runner == "fused" and "Paris" in engine.chat(messages, max_new_tokens=12).text
    for method in (cf.ICD(), cf.DoLa()):
        assert_agrees(engine.chat(messages, method, max_new_tokens=6), expected(engine, messages, method, 6))
