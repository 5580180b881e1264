"""What each step reports: its text, and its log-probabilities against the baseline's logits."""

import json
import math

import pytest
import torch
import zoo
from agreement import expected, generated, tokenized

import contrafuse as cf
from contrafuse.runtime.detokenizer import Detokenizer

MESSAGES = zoo.conversation("What is in the picture?", zoo.picture(0))


@pytest.mark.parametrize("family", ["llava", "mllama"])
@pytest.mark.parametrize("name", ["plain", "tpcd", "htdc"])
def test_logprobs_are_those_of_the_raw_logits(engine_for, family, name):
    engine = engine_for(family)
    method = {"plain": cf.Plain(), "tpcd": cf.TPCD(beta=0), "htdc": zoo.htdc_for(family, lambda_x=3.0)}[name]
    options = {"max_new_tokens": 10, "logprobs": 3}
    replies = [
        engine.chat(MESSAGES, method, **options),
        engine.submit(cf.Task(MESSAGES, method, options=options)).result(),
        generated(engine, [MESSAGES] * 2, method, 10, logprobs=3)[1],
    ]
    trace = expected(engine, MESSAGES, method, 10)
    for reply in replies:
        for ours, theirs in zip(reply.steps, trace.steps, strict=True):
            log_p = {branch: logits.log_softmax(0) for branch, logits in theirs.logits.items()}
            wanted = {branch: float(row[ours.token_id]) for branch, row in log_p.items()}
            assert ours.branch_logprobs == pytest.approx(wanted, abs=1e-3)
            assert ours.logprob == next(iter(ours.branch_logprobs.values()))
            top = next(iter(log_p.values())).topk(3)
            assert list(ours.top_logprobs) == top.indices.tolist()
            assert list(ours.top_logprobs.values()) == pytest.approx(top.values.tolist(), abs=1e-3)
    assert name != "htdc" or {len(step.branch_logprobs) for step in replies[0].steps} == {1, 3}


def test_processors_and_temperature_leave_logprobs_alone(engine_for):
    engine = engine_for("llava")
    greedy = engine.chat(MESSAGES, max_new_tokens=1, logprobs=20).steps[0]
    options = {"do_sample": True, "temperature": 0.01, "suppress_tokens": [greedy.token_id]}
    (step,) = engine.chat(MESSAGES, max_new_tokens=1, logprobs=0, **options).steps
    assert step.token_id != greedy.token_id and step.top_logprobs == {}
    assert step.logprob == pytest.approx(greedy.top_logprobs[step.token_id], abs=1e-4)


def test_a_request_that_does_not_ask_pays_nothing(engine_for, monkeypatch):
    engine, rows = engine_for("llava"), []
    log_softmax = torch.Tensor.log_softmax
    monkeypatch.setattr(
        torch.Tensor, "log_softmax", lambda x, dim: rows.append(len(x)) or log_softmax(x, dim)
    )
    tasks = [cf.Task(MESSAGES, "vcd"), cf.Task(MESSAGES, options={"logprobs": 1})]
    step = dict(engine.stream(tasks, max_new_tokens=4))[0].steps[0]
    assert (step.logprob, step.top_logprobs, step.branch_logprobs, rows) == (None, None, None, [1] * 4)


def test_generate_refuses_logprobs_that_nobody_could_see(engine_for, device):
    engine = engine_for("llava")
    with pytest.raises(cf.InputError, match="return_dict_in_generate=True"):
        engine.generate(**tokenized(engine.processor, MESSAGES).to(device), logprobs=2)


def test_an_impossible_token_is_valid_json():
    step = cf.Step(1, 1, False, 0.0, None, "a", -1.0, {1: -1.0, 2: -math.inf}, {"main": -1.0, "b": -math.inf})
    found = json.loads(json.dumps(step.as_json(), allow_nan=False))
    assert (found["top_logprobs"], found["branch_logprobs"]["b"]) == ({"1": -1.0, "2": -9999}, -9999)


def test_the_steps_texts_make_up_the_answer(engine_for):
    engine = engine_for("idefics3")
    for reply in engine.chat([MESSAGES] * 8, max_new_tokens=20, do_sample=True, temperature=0.5):
        assert "".join(step.text for step in reply.steps).strip() == reply.text


@pytest.mark.parametrize("family", ["llava", "idefics3", "gemma3"])
def test_a_token_that_ends_inside_a_character_has_no_text(family):
    words, tokenizer = "The café is 猫 here", zoo.load(family)[1].tokenizer
    texts, ids = Detokenizer(tokenizer), tokenizer.encode(words, add_special_tokens=False)
    pieces = [texts.add(token, last=False).text for token in ids]
    assert "".join(pieces).strip() == words and "" in pieces
