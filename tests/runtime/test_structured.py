"""`response_format`, and the penalties of OpenAI's protocol."""

import json
from collections import Counter

import pytest
import torch
import zoo

import contrafuse as cf
from contrafuse.methods.registry import METHODS

pytest.importorskip("llguidance")

MESSAGES = zoo.conversation("Describe this image.", zoo.picture(0))
SCHEMA = {
    "type": "object",
    "properties": {"an animal": {"enum": ["dog", "cat"]}, "note": {"type": "string", "maxLength": 6}},
    "required": ["an animal", "note"],
    "additionalProperties": False,
}


def bound(schema=SCHEMA):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
        "max_new_tokens": 99,
    }


def assert_valid(reply):
    answer = json.loads(reply.text)
    assert (
        reply.finish_reason == "stop" and answer["an animal"] in ("dog", "cat") and len(answer["note"]) <= 6
    )


@pytest.mark.parametrize("name", METHODS)
def test_every_method_keeps_to_the_schema_with_drafts_or_without(engine_for, name):
    method = {"negative": cf.Negative("Guess."), "htdc": zoo.htdc_for(""), "brief": cf.Brief(after=2)}.get(
        name, name
    )
    drafted, plain = (engine_for(draft_tokens=most).chat(MESSAGES, method, **bound()) for most in (7, 0))
    assert_valid(drafted)
    assert drafted.token_ids == plain.token_ids
    assert drafted.stats.forward_passes < plain.stats.forward_passes or name == "tpcd-gated"


@pytest.mark.parametrize("family", ["llava", "mllama"])
@pytest.mark.parametrize(
    "options", [{"do_sample": True, "seed": 0}, {"num_beams": 2}, {"repetition_penalty": 2.0}]
)
def test_other_ways_of_decoding_keep_to_it_too(engine_for, family, options):
    assert_valid(engine_for(family).chat(MESSAGES, "vcd", **bound(), **options))


def test_the_plausibility_mask_is_taken_among_the_tokens_that_the_schema_allows(engine_for):
    """The model would never start with a digit, so a mask over all tokens would leave the contrast none."""
    engine, digit = engine_for(), bound({"type": "integer", "minimum": 1, "maximum": 9})
    digits = engine.tokenizer.convert_tokens_to_ids(list("123456789"))
    changed = 0
    for seed in range(8):
        messages, method = zoo.conversation("What", zoo.picture(seed)), cf.Blank(alpha=8, beta=0.01)
        branches = engine.branches(messages, method).values()
        with torch.no_grad():
            given = ({name: x.to(engine.model.device) for name, x in b.inputs.items()} for b in branches)
            main, blank = (engine.model(**inputs).logits[0, -1].log_softmax(0)[digits] for inputs in given)
        scores = (9 * main - 8 * blank).masked_fill(main.exp() < 0.01 * main.exp().max(), -torch.inf)
        step = engine.chat(messages, method, logprobs=0, **digit).steps[0]
        assert (step.token_id, step.plain_token_id) == (digits[scores.argmax()], digits[main.argmax()])
        assert step.logprob == pytest.approx(float(main[scores.argmax()]), abs=1e-3)
        changed += step.token_id != step.plain_token_id
    assert changed


def test_a_request_without_a_schema_is_untouched_by_its_neighbours(engine_for):
    engine = engine_for()
    tasks = [cf.Task(MESSAGES, "tpcd", options=bound()), cf.Task(MESSAGES, "tpcd")]
    replies = dict(engine.stream(tasks, max_new_tokens=12))
    assert_valid(replies[0])
    assert replies[1].token_ids == engine.chat(MESSAGES, "tpcd", max_new_tokens=12).token_ids
    assert engine.chat(MESSAGES, max_new_tokens=4, response_format={"type": "json_object"}).text[0] == "{"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"response_format": "json"}, "must be"),
        ({"response_format": {"type": "json_object", "schema": {}}}, "must be"),
        ({"response_format": {"type": "json_schema", "json_schema": SCHEMA}}, "must be"),
        (bound({"type": "array", "uniqueItems": True, "not": {}, "if": {}}), "cannot use this schema"),
        (bound({"const": 1}) | {"min_new_tokens": 9}, "ban every token"),
        ({"presence_penalty": 3}, "presence_penalty"),
        ({"logit_bias": {-1: 1}}, "logit_bias"),
    ],
)
def test_a_faulty_option_is_named(engine_for, options, cause):
    with pytest.raises(cf.InputError, match=cause):
        engine_for().chat(MESSAGES, **options)


def test_penalties_count_the_answer_and_not_the_prompt(engine_for):
    engine = engine_for()
    inputs = engine.branches(MESSAGES, "plain")["main"].inputs
    options = {"presence_penalty": 0.5, "frequency_penalty": 0.25, "logit_bias": {0: -3, 70: 30}}
    kept = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    output = engine.generate(**inputs, **options, **kept, max_new_tokens=8)
    answer = output.replies[0].token_ids
    assert answer.count(70) > 2
    for at, (scores, logits) in enumerate(zip(output.scores, output.logits, strict=True)):
        expected = torch.zeros_like(logits[0])
        expected[0], expected[70] = -3, 30
        for token, count in Counter(answer[:at]).items():
            expected[token] -= 0.5 + 0.25 * count
        torch.testing.assert_close(scores[0], logits[0] + expected)


def test_a_bias_bans_and_forces_tokens_under_a_mask(engine_for):
    engine, method = engine_for(), cf.VCD(beta=1.0)
    (best,) = engine.chat(MESSAGES, method, max_new_tokens=1).token_ids
    assert engine.chat(MESSAGES, method, max_new_tokens=1, logit_bias={best: -100}).token_ids != [best]
    assert engine.chat(MESSAGES, method, max_new_tokens=1, logit_bias={best + 1: 100}).token_ids == [best + 1]
