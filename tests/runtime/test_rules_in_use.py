"""The edges of a method's definition: random triggers, the last step, and requests without an image."""

import pytest
import torch
import zoo
from agreement import assert_agrees, expected, generated

import contrafuse as cf
from contrafuse.bench import baseline

pytestmark = pytest.mark.filterwarnings("ignore:the model gives the candidates")
MESSAGES = zoo.conversation("What is in the picture?", zoo.picture(0))
TEXT = zoo.conversation("What time is it?")
COIN = cf.HTDC(trigger="random", random_rate=0.5)


def test_a_random_trigger_draws_from_the_requests_seed(engine_for):
    engine = engine_for("llava")
    replies = dict(engine.stream([cf.Task(MESSAGES, COIN, seed) for seed in range(4)], max_new_tokens=12))
    for seed, reply in replies.items():
        assert_agrees(reply, expected(engine, MESSAGES, COIN, 12, seed=seed))
    assert len({tuple(step.triggered for step in reply.steps) for reply in replies.values()}) == 4


def test_without_a_seed_a_random_trigger_follows_torchs_generator(engine_for):
    engine, runs = engine_for("llava"), []
    for choose in (engine.choose, lambda *asked: baseline.choose(engine.model, engine.processor, *asked)):
        torch.manual_seed(0)
        runs.append([choose(MESSAGES, ["a", "b"], COIN).triggered for _ in range(20)])
    assert runs[0] == runs[1] and 5 <= sum(runs[0]) <= 15


def test_no_step_past_the_last_is_evaluated(engine_for):
    asked = []

    class Fading(cf.Method):
        def plan(self, context):
            blind = cf.Variant("blind", without_image=True)
            return cf.Plan((cf.Contrast(blind, lambda step: asked.append(step) or 1 - step / 4),))

    engine = engine_for("llava")
    tokens = engine.chat(MESSAGES, Fading(), max_new_tokens=4).token_ids
    assert len(tokens) == 4 and asked == [1, 2, 3, 4]
    assert engine.chat(MESSAGES, Fading(), max_new_tokens=9, eos_token_id=tokens[0]).token_ids == tokens[:1]
    assert asked[4:] == [1]


@pytest.mark.parametrize("family", ["llava", "mllama"])
def test_a_request_without_an_image_is_answered_under_every_method(engine_for, family):
    engine = engine_for(family)
    pai = cf.PAI(boost=0) if family == "mllama" else cf.PAI()  # Mllama has no image keys to edit
    for method in (zoo.htdc_for(family, lambda_x=3.0), cf.VCD(), pai, cf.M3ID(), cf.Blank(), cf.Blur()):
        trace = expected(engine, TEXT, method, 8)
        assert_agrees(engine.chat(TEXT, method, max_new_tokens=8), trace)
        assert_agrees(generated(engine, [TEXT], method, 8)[0], trace)
        ours = engine.choose(TEXT, ["a", "b"], method)
        theirs = baseline.choose(engine.model, engine.processor, TEXT, ["a", "b"], method)
        assert (ours.triggered, ours.scores) == (theirs.triggered, pytest.approx(theirs.scores, abs=5e-3))
    assert list(engine.branches(TEXT, "htdc")) == ["main", "null_query"]


@pytest.mark.parametrize("family", ["llava", "idefics3", "qwen3_vl"])
def test_a_generated_image_token_does_not_break_a_lazy_branch(engine_for, family):
    """The probes first run at the fourth step, when the answer already holds the placeholder."""
    method = cf.HTDC(trigger="random", random_rate=0.3)
    fused, fallback = engine_for(family), engine_for(family, runner="transformers")
    image = fused.model.config.image_token_id
    options = {"max_new_tokens": 5, "seed": 0, "logprobs": 0, "sequence_bias": [[[image], 1000.0]]}
    ours, theirs = (engine.chat(MESSAGES, method, **options) for engine in (fallback, fused))
    assert ours.token_ids[:3] == [image] * 3 and [step.triggered for step in ours.steps[:4]] == [0, 0, 0, 1]
    assert ours.steps[3].branch_logprobs == pytest.approx(theirs.steps[3].branch_logprobs, abs=1e-3)
