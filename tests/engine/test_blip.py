"""BLIP-2 and InstructBLIP, against their own processor and an uncached forward pass."""

import pytest
import torch
import zoo
from PIL import Image

import contrafuse as cf

PICTURE, QUERY = zoo.picture(0), "What is in the picture?"
ASKING = {"instructblip": "{}", "blip2": "Question: {} Answer:"}
blips = pytest.mark.parametrize("family", ASKING)


def processed(engine, text, image=PICTURE):
    return engine.processor(images=image, text=text, return_tensors="pt", padding=True).to(
        engine.model.device
    )


@torch.no_grad()
def log_probabilities(engine, inputs, tokens):
    ids = torch.cat([inputs["input_ids"], inputs["input_ids"].new_tensor([tokens])], dim=1)
    if "pixel_values" in inputs:
        logits = engine.model(**{**inputs, "input_ids": ids, "attention_mask": torch.ones_like(ids)}).logits
    else:
        logits = engine.model.language_model(ids).logits
    return logits[0, -len(tokens) - 1 : -1].log_softmax(1)[range(len(tokens)), tokens].tolist()


@blips
def test_plain_is_model_generate_in_a_batch_too(engine_for, family):
    engine = engine_for(family)
    assert engine.runner == {"instructblip": "fused", "blip2": "transformers"}[family]
    texts, images = [QUERY, "Describe"], [PICTURE, zoo.picture(1)]
    together = engine.generate(**processed(engine, texts, images), max_new_tokens=8)
    for row, text, image in zip(together, texts, images, strict=True):
        alone = engine.model.generate(**processed(engine, text, image), max_new_tokens=8)
        assert row[-8:].tolist() == alone[0, -8:].tolist()


def test_blip2_captions_without_a_prompt(engine_for):
    engine = engine_for("blip2")
    pixels = processed(engine, None)["pixel_values"]
    assert torch.equal(
        engine.generate(pixels, max_new_tokens=6), engine.model.generate(pixels, max_new_tokens=6)
    )


@blips
@pytest.mark.parametrize("runner", ["auto", "transformers"])
def test_each_branch_is_what_the_processor_makes_of_its_text_and_image(engine_for, family, runner):
    engine, asking = engine_for(family, runner=runner), ASKING[family].format
    given, tpcd, icd = processed(engine, asking(QUERY)), cf.TPCD(beta=0), cf.ICD(beta=0)
    noise = cf.VCD().plan(cf.Context(6)).contrasts[0].variant.pixels
    branches = [
        (tpcd, "safe", processed(engine, asking(tpcd.safe.format(query=QUERY)))),
        (tpcd, "pressure", processed(engine, asking(tpcd.pressure.format(query=QUERY)))),
        (icd, "disturbed", processed(engine, f"{icd.instruction} {asking(QUERY)}")),
        (cf.VCD(beta=0), "noised", {**given, "pixel_values": noise(given["pixel_values"])}),
        (cf.HTDC(trigger="always"), "null_query", processed(engine, asking("Respond."))),
        (cf.Blank(beta=0), "blank", processed(engine, asking(QUERY), Image.new("RGB", (9, 9), (128,) * 3))),
        (cf.PAI(beta=0), "no_image", processed(engine, asking(QUERY), None)),
    ]
    options = {"max_new_tokens": 5, "logprobs": 0}
    for method, name, inputs in branches:
        chatted = engine.chat(zoo.conversation(QUERY, PICTURE), method, **options)
        (from_tokens,) = engine.generate(
            **given, method=method, return_dict_in_generate=True, **options
        ).replies
        wanted = log_probabilities(engine, inputs, chatted.token_ids)
        for reply in (chatted, from_tokens):
            assert [step.branch_logprobs[name] for step in reply.steps] == pytest.approx(wanted, abs=2e-3), (
                name
            )


def test_edits_and_layer_methods_are_the_same_on_both_runners(engine_for):
    messages = zoo.conversation(QUERY, PICTURE)
    methods = [cf.Devils(alpha=3), cf.DoLa(), cf.DeCo(), zoo.htdc_for("instructblip"), cf.Blur()]
    fused, plain, opt = (
        [reply.token_ids for reply in engine.chat([messages] * len(methods), methods, max_new_tokens=8)]
        for engine in (
            engine_for("instructblip"),
            engine_for("instructblip", runner="transformers"),
            engine_for("blip2"),
        )
    )
    assert fused == plain and len(set(map(tuple, opt))) > 2


def test_branches_with_other_queries_share_the_vision_model(engine_for, monkeypatch):
    engine, calls = engine_for("instructblip", frozen=True), []
    tower = type(engine.model.vision_model.embeddings)
    forward = tower.forward
    monkeypatch.setattr(tower, "forward", lambda *given, **more: calls.append(1) or forward(*given, **more))
    engine.chat(zoo.conversation(QUERY, PICTURE), cf.TPCD(beta=0), max_new_tokens=2)
    assert len(calls) == 1


@blips
def test_turns_are_written_out_and_a_users_text_stays_text(engine_for, family):
    engine = engine_for(family)
    turns = [
        *zoo.conversation("a <image>", PICTURE),
        {"role": "assistant", "content": "b"},
        *zoo.conversation("c"),
    ]
    branch = engine.branches(turns, "plain")["main"]
    assert branch.text.endswith("Question: a <image> Answer: b Question: c Answer:")
    assert (branch.inputs["input_ids"] == engine.model.config.image_token_id).sum() == 4
    with pytest.raises(cf.InputError, match="takes one image"):
        engine.chat(zoo.conversation("a", PICTURE, PICTURE))
