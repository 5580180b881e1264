"""A caller's own logits processor may keep state, so it is called exactly once a step."""

import math
import threading

import pytest
import torch
import transformers as hf
import zoo
from agreement import expected, generated

import contrafuse as cf

MESSAGES = zoo.conversation("What is in the picture?", zoo.picture(0))
OTHER = zoo.conversation("Describe this image.", zoo.picture(1))
METHODS = [cf.TPCD(), cf.TPCD(beta=0), cf.VCD(), cf.M3ID(confidence=0.8), zoo.htdc_for("llava", lambda_x=3.0)]
methods = pytest.mark.parametrize("method", METHODS, ids=lambda method: method.name)


class Grammar(hf.LogitsProcessor):
    """Advances on every call, as xgrammar's does. Step t allows the tokens that are t modulo `period`."""

    def __init__(self, period=5):
        self.period, self.seen = period, []

    def __call__(self, ids, scores):
        self.length = getattr(self, "length", ids.shape[1] - 1) + 1
        assert ids.shape[1] == self.length
        self.seen.append(scores.clone())
        scores[
            :, torch.arange(scores.shape[1]) % self.period != (len(self.seen) - 1) % self.period
        ] = -math.inf
        return scores


def obeys(reply, period=5):
    tokens = [(step.token_id % period, step.plain_token_id % period) for step in reply.steps]
    return tokens == [(at % period,) * 2 for at in range(len(tokens))]


@pytest.fixture(scope="module")
def engine(engine_for):
    return engine_for("llava")


@methods
@pytest.mark.parametrize("sample", [False, True])
def test_a_grammar_is_called_once_a_step_and_obeyed(engine, method, sample):
    options = {"do_sample": sample, "repetition_penalty": 1.2, "seed": 0}
    grammar = Grammar()
    replies = generated(engine, [MESSAGES, OTHER], method, 12, logits_processor=[grammar], **options)
    assert len(grammar.seen) == 12 and all(map(obeys, replies))
    alone = engine.chat(OTHER, method, max_new_tokens=12, logits_processor=[Grammar()], **options)
    assert obeys(alone) and any(step.triggered for step in alone.steps)


@methods
def test_its_bans_give_the_tokens_of_the_definition(engine, method):
    length = engine.branches(MESSAGES, "plain")["main"].inputs["input_ids"].shape[1]

    def stateless(ids, scores):
        return scores.masked_fill(
            torch.arange(scores.shape[1], device=ids.device) % 2 != (ids.shape[1] - length) % 2, -math.inf
        )

    trace = expected(engine, MESSAGES, method, 12, processors=[stateless])
    reply = engine.chat(MESSAGES, method, max_new_tokens=12, logits_processor=[Grammar(2)])
    assert reply.token_ids == trace.token_ids


def test_it_sees_the_contrast_before_the_mask(engine):
    grammar, method = Grammar(1), cf.VCD(beta=0.01)
    engine.chat(MESSAGES, method, max_new_tokens=10, logits_processor=[grammar])
    contested = 0
    for seen, step in zip(grammar.seen, expected(engine, MESSAGES, method, 10).steps, strict=True):
        main, noised = step.logits["main"], step.logits["noised"]
        several = int(step.scores.isfinite().sum()) > 1
        torch.testing.assert_close(seen[0], 2 * main - noised if several else main, atol=2e-3, rtol=0)
        contested += several
    assert contested


def test_answers_that_share_a_call_do_not_share_its_state(engine):
    replies = engine.chat(
        [MESSAGES, OTHER], ["vcd", "tpcd-gated"], max_new_tokens=8, logits_processor=[Grammar()]
    )
    assert all(map(obeys, replies))
    locked = Grammar()
    locked.lock = threading.Lock()
    with pytest.raises(cf.InputError, match=r"Grammar may keep state.*Task\(options"):
        engine.chat([MESSAGES, OTHER], max_new_tokens=8, logits_processor=[locked])
    task = cf.Task(MESSAGES, "vcd", options={"max_new_tokens": 8, "logits_processor": [locked]})
    assert engine.submit(task).result().token_ids == replies[0].token_ids and len(locked.seen) == 8
