"""Comparing the engine with the baseline and with `model.generate`."""

import pytest
import torch

from contrafuse.bench import baseline

EXCUSE = 1e-3


def tokenized(processor, messages, **processor_kwargs):
    """One conversation or a list of them, as a user would prepare it for `model.generate`."""
    last = messages[-1][-1] if isinstance(messages[0], list) else messages[-1]
    ending = "continue_final_message" if last["role"] == "assistant" else "add_generation_prompt"
    if not hasattr(processor, "tokenizer"):
        messages = [{**turn, "content": turn["content"][0]["text"]} for turn in messages]
    if isinstance(messages[0], list):
        processor_kwargs |= {"padding": True, "padding_side": "left"}
    return processor.apply_chat_template(
        messages,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        **({"processor_kwargs": processor_kwargs} if hasattr(processor, "tokenizer") else processor_kwargs),
        **{ending: True},
    )


@torch.no_grad()
def uncached_logits(model, prompt, tokens):
    """The logits before each of `tokens`, from one pass in which the model finds its own positions."""
    inputs = {**prompt, "input_ids": torch.cat([prompt["input_ids"], torch.tensor([tokens])], dim=1)}
    for name in {"attention_mask", "token_type_ids", "mm_token_type_ids", "cross_attention_mask"} & {*prompt}:
        inputs[name] = torch.cat([prompt[name], *[prompt[name][:, -1:]] * len(tokens)], dim=1)
    return model(**inputs, use_cache=False).logits[0, -len(tokens) - 1 : -1]


def expected(engine, messages, method, tokens, **options):
    return baseline.generate(
        engine.model, engine.processor, messages, method, tokens, explain=True, **options
    )


def generated(engine, messages, method, tokens, **options):
    """The replies of `generate`, from tokens alone."""
    inputs = tokenized(engine.processor, messages, **options.pop("processor_kwargs", {})).to(
        engine.model.device
    )
    output = engine.generate(
        **inputs, method=method, max_new_tokens=tokens, return_dict_in_generate=True, **options
    )
    for row, reply in zip(output.sequences[:, inputs["input_ids"].shape[1] :], output.replies, strict=True):
        assert row[: len(reply.token_ids)].tolist() == reply.token_ids
    return output.replies


def assert_agrees(reply, trace):
    """Only a step within 1e-3 of a tie or a threshold may differ, and nothing after it counts."""
    for at, (ours, theirs) in enumerate(zip(reply.steps, trace.steps, strict=False)):
        same = (ours.token_id, ours.plain_token_id, ours.triggered) == (
            theirs.token_id,
            theirs.plain_token_id,
            theirs.triggered,
        )
        if theirs.hesitation is not None:
            same &= ours.hesitation == pytest.approx(theirs.hesitation, abs=EXCUSE)
        assert same or theirs.slack < EXCUSE, f"step {at}: {ours} against {theirs}"
        if ours.token_id != theirs.token_id:
            return
    assert len(reply.steps) == len(trace.steps)


def changed(reply):
    return sum(step.token_id != step.plain_token_id for step in reply.steps)


def assert_nothing_held(engine):
    scheduler = engine._core.scheduler
    assert not (scheduler.running or scheduler.waiting or scheduler.worker._branches)
    assert scheduler.worker.name != "fused" or scheduler.cache.pool.in_use == 0
