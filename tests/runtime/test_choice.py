"""`choose`, `calibrate` and `lens` against the baseline."""

import math

import pytest
import torch
import zoo
from agreement import EXCUSE, assert_nothing_held, expected, tokenized

import contrafuse as cf
from contrafuse.bench import baseline

pytestmark = pytest.mark.filterwarnings("ignore:the model gives the candidates")
CONVERSATIONS = [zoo.conversation("Is there a dog? Which?", zoo.picture(seed)) for seed in range(3)]
CANDIDATES = {"tokens": ["a", "b", "the"], "phrases": ["a red dog", "a cat", "no"], "numbers": ["1", "12"]}


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "mllama", "qwen3_5"])
@pytest.mark.parametrize("kind", CANDIDATES)
def test_choose_equals_the_baseline(engine_for, family, kind):
    engine, candidates = engine_for(family), CANDIDATES[kind]
    methods = [
        cf.Plain(),
        cf.TPCD(),
        cf.VCD(),
        cf.ICD(),
        cf.M3ID(confidence=0.9),
        *(cf.HTDC(trigger_center=c) for c in (0.3, 3)),
    ]
    aggregate = "max" if kind == "phrases" else "logsumexp"
    conversations = [CONVERSATIONS[at % 3] for at in range(len(methods))]
    choices = engine.choose(conversations, candidates, methods, aggregate=aggregate)
    for ours, messages, method in zip(choices, conversations, methods, strict=True):
        theirs = baseline.choose(engine.model, engine.processor, messages, candidates, method, aggregate)
        assert (ours.answer, ours.plain_answer, ours.triggered) == (
            theirs.answer,
            theirs.plain_answer,
            theirs.triggered,
        )
        assert ours.scores == pytest.approx(theirs.scores, abs=5e-3)
        assert ours.coverage == pytest.approx(theirs.coverage, rel=EXCUSE)
        assert method.name != "htdc" or ours.hesitation == pytest.approx(theirs.hesitation, abs=EXCUSE)
    assert [choice.triggered for choice in choices[-2:]] == [True, False]
    assert_nothing_held(engine)


def test_choose_takes_one_pass_and_one_more_for_probes(engine_for):
    engine = engine_for()
    for method, passes, images in (
        (cf.TPCD(), 1, 1),
        (cf.HTDC(trigger_center=3), 1, 1),
        (cf.HTDC(trigger_center=0), 2, 2),
    ):
        engine.clear_cache()
        stats = engine.choose(CONVERSATIONS[0], CANDIDATES["phrases"], method).stats
        assert (stats.forward_passes, stats.vision_passes) == (passes, images)


def test_hysteresis_keeps_the_plain_answer(engine_for):
    engine, candidates = engine_for(), list("abcdefghijklmnopqrstuvwxyz")
    eager, reluctant = (
        engine.choose(CONVERSATIONS[0], candidates, cf.HTDC(trigger="always", lambda_x=9, hysteresis=margin))
        for margin in (0, 1e6)
    )
    assert eager.scores == pytest.approx(reluctant.scores, abs=1e-2)
    assert eager.answer != eager.plain_answer == reluctant.answer


def test_own_forms_and_low_coverage(engine_for):
    engine, forms = engine_for(), {"first": ["a", "b"], "second": ["c"]}
    with pytest.warns(UserWarning, match="under 10% of its probability"):
        choice = engine.choose(CONVERSATIONS[0], forms)
    p = expected(engine, CONVERSATIONS[0], cf.Plain(), 1).steps[0].scores.softmax(0)
    a, b, c = p[engine.processor.tokenizer.convert_tokens_to_ids(list("abc"))].tolist()
    assert math.exp(choice.scores["first"]) == pytest.approx((a + b) / (a + b + c), abs=EXCUSE)


@pytest.mark.parametrize(
    ("candidates", "options", "cause"),
    [
        ("yes", {}, "must be a list"),
        (["yes"], {}, "at least two"),
        (["yes", "yes"], {}, "at least two different"),
        (["yes", ""], {}, "non-empty"),
        (["yes", "no"], {"aggregate": "mean"}, "aggregate must be"),
        (["yes", "no"], {"method": "tpcd-gated"}, "cannot score candidates"),
        (["yes", "no"], {"temperature": 2.0}, "temperature"),
    ],
)
def test_choose_refuses(engine_for, candidates, options, cause):
    with pytest.raises(cf.InputError, match=cause):
        engine_for().choose(CONVERSATIONS[0], candidates, **options)


def test_calibrate_finds_the_centre_for_a_rate(engine_for):
    engine = engine_for()
    found = engine.calibrate(CONVERSATIONS, 0.25, cf.HTDC(min_weight=0.8), max_new_tokens=20)
    assert (found.steps, found.rate, found.method.min_weight) == (60, 0.25, 0.8)
    watching = cf.HTDC(min_weight=0.8, trigger_center=found.trigger_center, lambda_v=0, lambda_x=0)
    assert (
        sum(
            step.triggered
            for reply in engine.chat(CONVERSATIONS, watching, max_new_tokens=20)
            for step in reply.steps
        )
        == 15
    )


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_the_last_layers_lens_is_the_logits(engine_for, device, family):
    engine = engine_for(family)
    inputs = tokenized(engine.processor, CONVERSATIONS[0]).to(device)
    output = engine.model.generate(
        **inputs, max_new_tokens=4, return_dict_in_generate=True, output_logits=True
    )
    lens = engine.lens(CONVERSATIONS[0], output.sequences[0, -4:-1].tolist())
    top = output.logits[-1][0].topk(20)
    assert lens.keywords == top.indices.tolist()
    torch.testing.assert_close(
        torch.tensor(lens.probabilities[-1]), top.values.softmax(0).cpu(), atol=1e-4, rtol=0
    )
