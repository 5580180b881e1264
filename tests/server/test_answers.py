"""The official client against a real process. The answers are those of `chat`."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal

import openai
import pydantic
import pytest
import zoo
from servers import asking, encoded, image_part

import contrafuse as cf
from contrafuse.runtime.stops import StrippedText

HTDC = cf.HTDC(trigger_center=0.92)
TURNS = [
    {"role": "system", "content": "Respond."},
    *asking("What is in these two images?", 1, 2),
    {"role": "assistant", "content": "red"},
    *asking("Is there a dog?", 3),
]
# Each row has a request's fields, and what `chat` takes for the same.
CASES = [
    ({}, HTDC, {}),
    ({"method": "plain"}, "plain", {}),
    ({"method": "tpcd", "method_params": {"alpha": 1, "beta": 0}}, cf.TPCD(alpha=1, beta=0), {}),
    ({"method_params": {"lambda_v": 3}}, cf.HTDC(trigger_center=0.92, lambda_v=3), {}),
    (
        {"method": "combined", "method_params": {"edit": {"alpha": 2}, "contrast": "vcd"}},
        cf.Combined(cf.Devils(alpha=2), cf.VCD()),
        {},
    ),
    ({"method": "tpcd-gated"}, "tpcd-gated", {}),
    (
        {"temperature": 1.5, "top_p": 0.9, "seed": 7},
        HTDC,
        {"do_sample": True, "temperature": 1.5, "top_p": 0.9, "top_k": 0, "seed": 7},
    ),
    (
        {"presence_penalty": 1, "frequency_penalty": 2, "logit_bias": {"70": 9}},
        HTDC,
        {"presence_penalty": 1, "frequency_penalty": 2, "logit_bias": {70: 9}},
    ),
]


def create(client, messages, **fields):
    ours = {name: fields.pop(name) for name in ("method", "method_params") if name in fields}
    return client.chat.completions.create(model="tiny", messages=messages, extra_body=ours, **fields)


def joined(chunks, index=0):
    return "".join(c.delta.content for chunk in chunks for c in chunk.choices if c.index == index)


def test_32_clients_at_once_get_the_answers_of_chat_streamed_or_not(server, engine):
    conversations = [asking("Describe this image.", 0), TURNS, asking("Is there a dog?"), asking("What", 4)]
    work = [(messages, *case) for messages in conversations for case in CASES]
    client = server.client()

    def ask(item):
        messages, fields, *_ = item
        chunks = list(create(client, messages, stream=True, stream_options={"include_usage": True}, **fields))
        return create(client, messages, **fields), chunks

    with ThreadPoolExecutor(32) as clients:
        results = list(clients.map(ask, work))
    changes = 0
    for (messages, _, method, options), (whole, chunks) in zip(work, results, strict=True):
        reply, (choice,) = engine.chat(messages, method, max_new_tokens=12, **options), whole.choices
        assert choice.message.content == joined(chunks) == reply.text
        assert choice.finish_reason == chunks[-2].choices[0].finish_reason == reply.finish_reason
        assert whole.usage == chunks[-1].usage and chunks[-1].choices == []
        assert whole.usage.completion_tokens == len(reply.token_ids)
        assert whole.contrafuse == chunks[0].contrafuse and chunks[0].choices[0].delta.role == "assistant"
        assert whole.contrafuse["method"]["name"] == getattr(method, "name", method)
        changed = [at for at, s in enumerate(reply.steps) if s.triggered and s.token_id != s.plain_token_id]
        assert [change["index"] for change in choice.contrafuse["changed"]] == changed
        assert choice.contrafuse == chunks[-2].choices[0].contrafuse
        changes += len(changed)
    assert changes > 20


def test_n_choices_have_successive_seeds_and_one_prompt(server, engine):
    messages, sampling = asking("Describe this image.", 0), {"temperature": 2.0, "seed": 3}
    whole = create(server.client(), messages, n=3, max_completion_tokens=6, **sampling)
    chunks = list(create(server.client(), messages, n=3, max_tokens=6, stream=True, **sampling))
    options = {"do_sample": True, "temperature": 2.0, "top_k": 0, "max_new_tokens": 6}
    expected = [engine.chat(messages, HTDC, seed=seed, **options).text for seed in (3, 4, 5)]
    assert [c.message.content for c in whole.choices] == [joined(chunks, at) for at in range(3)] == expected
    assert len(set(expected)) == 3
    prompt = engine.branches(messages, "plain")["main"].inputs["input_ids"].shape[1]
    assert (whole.usage.prompt_tokens, whole.usage.total_tokens) == (prompt, prompt + 18)


def test_a_stop_string_is_left_out_although_it_spans_tokens(server, engine):
    messages = asking("Describe this image.", 0)
    reply = engine.chat(messages, HTDC, max_new_tokens=30)
    before, after = ("".join(step.text for step in steps) for steps in (reply.steps[:9], reply.steps[9:]))
    stop = before[-2:] + after[:2]
    whole = create(server.client(), messages, stop=stop, max_tokens=30).choices[0]
    chunks = list(create(server.client(), messages, stop=["never", stop], max_tokens=30, stream=True))
    assert whole.message.content == joined(chunks) == reply.text[: reply.text.index(stop)].rstrip() != ""
    assert whole.finish_reason == chunks[-1].choices[0].finish_reason == "stop"


def test_text_is_the_same_however_it_is_cut():
    draws = random.Random(0)
    for _ in range(500):
        text = "".join(draws.choices("ab \n", k=12))
        stop, cut = "".join(draws.choices("ab \n", k=draws.randint(1, 3))), draws.randint(0, 12)
        stripped, given = StrippedText([stop]), ""
        for piece, last in ((text[:cut], False), (text[cut:], False), ("", True)):
            given += "" if stripped.stopped else stripped.add(piece, last)
        assert given == text.lstrip().partition(stop)[0].rstrip()


def test_logprobs_are_those_of_chat(server, engine):
    messages = asking("Describe this image.", 0)
    reply = engine.chat(messages, HTDC, max_new_tokens=12, logprobs=3)
    entries = create(server.client(), messages, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    chunks = create(server.client(), messages, logprobs=True, top_logprobs=3, stream=True)
    streamed = [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content]
    for own in (entries, streamed):
        assert [entry.logprob for entry in own] == pytest.approx([s.logprob for s in reply.steps], abs=1e-3)
        tops = [top.logprob for entry in own for top in entry.top_logprobs]
        assert tops == pytest.approx([p for s in reply.steps for p in s.top_logprobs.values()], abs=1e-3)
        assert b"".join(bytes(entry.bytes) for entry in own).decode(errors="replace").strip() == reply.text


class Sighting(pydantic.BaseModel):
    animal: Literal["dog", "cat"]
    count: Annotated[int, pydantic.Field(ge=0, le=9)]
    note: Annotated[str, pydantic.Field(max_length=3)]


def test_200_answers_under_a_schema_all_parse(server):
    methods = ["plain", "tpcd", "htdc", "vcd", "icd", "pai", "m3id", "dola", "deco", "tpcd-gated"]
    client = server.client()

    def parsed(number):
        return client.chat.completions.parse(
            model="tiny",
            messages=asking("Describe this image.", number % 7),
            response_format=Sighting,
            max_tokens=100,
            temperature=number % 3,
            seed=number,
            extra_body={"method": methods[number % len(methods)]},
        ).choices[0]

    with ThreadPoolExecutor(32) as clients:
        choices = list(clients.map(parsed, range(200)))
    assert all(isinstance(choice.message.parsed, Sighting) for choice in choices)
    assert len({choice.message.content for choice in choices}) > 50


def test_fields_that_cannot_change_the_answer_are_accepted(server):
    messages, client = asking("Describe this image.", 0), server.client()
    first = create(client, messages, max_tokens=4)
    history = [
        *messages,
        first.choices[0].message.model_dump(),
        {"role": "user", "content": "What", "name": "a"},
    ]
    idle = {
        "user": "a",
        "store": False,
        "tools": [],
        "tool_choice": "auto",
        "stop": None,
        "modalities": ["text"],
    }
    plain = [*messages, {"role": "assistant", "content": first.choices[0].message.content}, *asking("What")]
    assert create(client, history, **idle).choices == create(client, plain).choices


def test_low_detail_scales_an_image_down(server):
    large = zoo.picture(0, (1024, 600))
    small = large.copy()
    small.thumbnail((512, 512))
    low = image_part(encoded(large))
    low["image_url"]["detail"] = "low"
    given, scaled = (
        create(server.client(), [{"role": "user", "content": [part]}], logprobs=True)
        .choices[0]
        .logprobs.content
        for part in (low, image_part(encoded(small)))
    )
    assert [entry.logprob for entry in given] == pytest.approx([entry.logprob for entry in scaled], abs=1e-4)


def test_the_model_is_listed_and_no_other_answers(server):
    client = server.client()
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]
    with pytest.raises(openai.NotFoundError, match="only the model 'tiny'"):
        client.chat.completions.create(model="other", messages=asking("What"))
    assert json.loads(server.get("/health")[1]) == {"status": "ok"}


def test_metrics_count_what_was_answered(server):
    before = server.metrics()
    choice = create(server.client(), asking("Describe this image.", 11), method="vcd", max_tokens=5).choices[
        0
    ]
    after = server.metrics()
    grown = {name: value - before.get(name, 0) for name, value in after.items()}
    assert grown["generated_tokens_total"] == 5 and grown["requests_total:200"] == 1
    assert grown["triggered_tokens_total"] == choice.contrafuse["triggered_steps"] == 5
    assert grown["time_to_first_token_seconds_count"] == grown["tokens_per_second_count"] == 1
    assert grown["prompt_tokens_total:computed"] > 0 < after["kv_cache_tokens:kept"]
