"""Beam search and classifier-free guidance against transformers."""

import pytest
import torch
import zoo
from agreement import assert_nothing_held, tokenized

import contrafuse as cf

ONE = zoo.conversation("What is in the picture?", zoo.picture(0))
BATCH = [ONE, zoo.conversation("Describe this image. Answer with one word.", zoo.picture(1))]
FULL = {"return_dict_in_generate": True, "output_scores": True}
ENDS = list(range(20, 420, 6))  # so many that beams end at different steps


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3},
        {"num_beams": 4, "eos_token_id": ENDS, "num_return_sequences": 3},
        {"num_beams": 3, "eos_token_id": ENDS, "early_stopping": True, "length_penalty": 2.0},
        {"num_beams": 3, "eos_token_id": ENDS, "early_stopping": "never", "length_penalty": 0.5},
        {"num_beams": 2, "eos_token_id": ENDS, "length_penalty": -1.0, "min_new_tokens": 4},
        {"num_beams": 5, "repetition_penalty": 1.4, "no_repeat_ngram_size": 2, "renormalize_logits": True},
    ],
    ids=lambda options: ",".join(options),
)
def test_plain_beams_are_those_of_transformers(engine_for, device, options):
    engine = engine_for("llava")
    inputs = {**tokenized(engine.processor, BATCH).to(device), **options, **FULL, "max_new_tokens": 14}
    ours, theirs = (model.generate(**inputs) for model in (engine, engine.model))
    assert torch.equal(ours.sequences, theirs.sequences) and torch.equal(
        ours.beam_indices, theirs.beam_indices
    )
    torch.testing.assert_close(ours.sequences_scores, theirs.sequences_scores, atol=1e-3, rtol=0)
    torch.testing.assert_close(ours.scores[:2], theirs.scores[:2], atol=1e-3, rtol=0)
    assert len(ours.replies) == len(ours.sequences)
    assert_nothing_held(engine)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "mllama", "gemma3", "qwen3_5"])
def test_beams_on_other_families_and_through_chat(engine_for, device, family):
    engine, options = engine_for(family), {"num_beams": 3, "max_new_tokens": 10}
    theirs = engine.model.generate(**tokenized(engine.processor, ONE).to(device), **options)[0, -10:].tolist()
    handle = engine.submit(cf.Task(ONE, options={**options, "logprobs": 0}))
    steps, reply = list(handle), handle.result()
    assert reply.token_ids == theirs and steps == reply.steps and all(step.logprob < 0 for step in steps)


def test_beams_take_a_callers_constraints(engine_for, device):
    engine = engine_for("llava")
    inputs = {**tokenized(engine.processor, ONE).to(device), "num_beams": 3, "max_new_tokens": 8}
    inputs["prefix_allowed_tokens_fn"] = lambda row, ids: [int(ids[-1]) // 2 + n for n in range(100, 110)]
    inputs["stopping_criteria"] = [lambda ids, scores, **_: ids[:, -1] % 7 == 0]
    assert torch.equal(engine.generate(**inputs), engine.model.generate(**inputs))
    with pytest.raises(cf.InputError, match="beam search takes this for one row at a time"):
        engine.generate(**inputs | dict(tokenized(engine.processor, BATCH).to(device)))


def test_beams_share_their_kv(engine_for, monkeypatch):
    engine, fed = engine_for("llava"), []
    worker = engine._core.scheduler.worker
    run = worker.run
    monkeypatch.setattr(
        worker, "run", lambda b, stage: fed.append([len(s.tokens) for s in b.spans]) or run(b, stage)
    )
    stats = engine.chat(ONE, cf.VCD(beta=0), num_beams=4, max_new_tokens=12).stats
    assert fed[1:] == [[1] * 8] * 11 and stats.vision_passes == 2


def test_a_mask_that_leaves_one_token_leaves_one_beam(engine_for, device):
    engine = engine_for("llava")
    inputs = {**tokenized(engine.processor, ONE).to(device), "max_new_tokens": 6}
    ours = engine.generate(**inputs, method=cf.VCD(beta=1.0), num_beams=3, num_return_sequences=2)
    assert torch.equal(ours, engine.model.generate(**inputs).expand(2, -1))


@pytest.mark.parametrize("negative", ["none", "given"])
@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.5}, {"do_sample": True}], ids=str)
def test_guidance_is_that_of_transformers(engine_for, device, negative, options):
    engine = engine_for("llava")
    inputs = {**tokenized(engine.processor, ONE).to(device), **FULL, **options, "max_new_tokens": 10}
    if negative == "given":
        inputs["negative_prompt_ids"] = tokenized(engine.processor, zoo.conversation("Guess."))[
            "input_ids"
        ].to(device)
    outputs = []
    for model, scale in ((engine, 2.5), (engine.model, 2.5), (engine, 1.0)):
        torch.manual_seed(0)
        outputs.append(model.generate(**inputs, guidance_scale=scale))
    ours, theirs, plain = outputs
    assert torch.equal(ours.sequences, theirs.sequences) and not torch.equal(ours.sequences, plain.sequences)
    torch.testing.assert_close(ours.scores, theirs.scores, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"guidance_scale": 2.0, "num_beams": 2}, "guidance_scale cannot be combined with num_beams"),
        ({"guidance_scale": 2.0, "negative_prompt_attention_mask": [[1]]}, "must be a tensor"),
        ({"num_beams": 2, "length_penalty": "1"}, "length_penalty must be a finite number"),
    ],
)
def test_faulty_options_are_refused_by_name(engine_for, device, options, cause):
    engine = engine_for("llava")
    with pytest.raises(cf.InputError, match=cause):
        engine.generate(**tokenized(engine.processor, ONE).to(device), max_new_tokens=2, **options)
