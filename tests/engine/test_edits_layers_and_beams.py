"""Attention edits, layer methods, negative prompts and contrasted beams equal the baseline in float32."""

import pytest
import torch
import zoo
from agreement import assert_agrees, assert_nothing_held, expected, generated, tokenized
from transformers import MinNewTokensLengthLogitsProcessor, RepetitionPenaltyLogitsProcessor

import contrafuse as cf
from contrafuse.bench import baseline

pytestmark = pytest.mark.filterwarnings("ignore:the model gives the candidates")
TOKENS = 10
ONE = zoo.conversation("What is in the picture?", zoo.picture(0))
TWO = zoo.conversation("Which?", zoo.picture(1, (32, 64)), zoo.picture(2, 20))
TEXT = zoo.conversation("What time is it?")
ENDS = list(range(20, 420, 6))  # so many that beams end at different steps

BOOST = cf.PAI(alpha=0, beta=0)
EDITS = {
    "devils": cf.Devils(),
    "pai": cf.PAI(alpha=1.0),
    "devils-tpcd": cf.Combined(cf.Devils(alpha=1.0, layers=(0, 3, -1)), cf.TPCD()),
    "boost-htdc": cf.Combined(BOOST, cf.HTDC(trigger_center=0.92, lambda_v=2.0, lambda_x=2.0)),
    "devils-deco": cf.Combined(cf.Devils(), cf.DeCo()),
}
UNEDITED = {
    "dola": cf.DoLa(),
    "dola-last": cf.DoLa(layers=(-1,), beta=0.02),
    "deco": cf.DeCo(alpha=2.0, layers=(1, 3, -1)),
    "negative": cf.Negative("Guess. {query}", alpha=2.0),
}
METHODS = EDITS | UNEDITED
EDITABLE = [
    ("idefics3", "auto"),
    ("qwen3_vl", "auto"),
    ("llava", "transformers"),
    ("gemma3", "auto"),
    ("qwen3_5", "auto"),
]
editable = pytest.mark.parametrize(("family", "runner"), EDITABLE)
both_runners = pytest.mark.parametrize(
    ("family", "runner"), [("llava", "auto"), ("qwen3_vl", "transformers")]
)


def assert_exact(engine, reply, messages, method, **options):
    """Compares each branch's log-probabilities too, since a slightly wrong edit seldom changes a token."""
    trace = expected(engine, messages, method, TOKENS, **options)
    assert_agrees(reply, trace)
    for ours, theirs in zip(reply.steps, trace.steps, strict=False):
        if ours.token_id != theirs.token_id:
            break
        for name in ours.branch_logprobs.keys() & theirs.logits:
            wanted = float(theirs.logits[name].log_softmax(0)[ours.token_id])
            assert ours.branch_logprobs[name] == pytest.approx(wanted, abs=2e-3), f"{method}, {name}"


def chat(engine, messages, method, **options):
    return engine.chat(messages, method, max_new_tokens=TOKENS, logprobs=0, **options)


@pytest.mark.parametrize(
    ("family", "runner", "name"),
    [
        *((*setup, name) for setup in [("qwen3_vl", "auto"), ("llava", "transformers")] for name in METHODS),
        *((family, "auto", name) for family in ("idefics3", "gemma3") for name in ("pai", "dola", "deco")),
        *(("mllama", "auto", name) for name in UNEDITED),
    ],
)
def test_alone_the_scores_of_generate_are_the_definitions(engine_for, device, family, runner, name):
    engine, method = engine_for(family, runner=runner), METHODS[name]
    options = {"max_new_tokens": TOKENS, "return_dict_in_generate": True, "output_scores": True}
    output = engine.generate(**tokenized(engine.processor, TWO).to(device), method=method, **options)
    trace = expected(engine, TWO, method, TOKENS)
    assert_agrees(output.replies[0], trace)
    for ours, theirs in zip(output.scores, trace.steps, strict=True):
        torch.testing.assert_close(ours[0], theirs.scores, atol=2e-3, rtol=0)
    assert_nothing_held(engine)


@editable
def test_a_mixed_batch_equals_its_singles(engine_for, family, runner):
    engine = engine_for(family, runner=runner)
    asked = [(ONE, method) for method in (cf.Plain(), *METHODS.values(), cf.Devils(alpha=1.0), cf.VCD())]
    asked += [(TWO, cf.Devils()), (TEXT, cf.PAI()), (TEXT, cf.DoLa())]
    replies = chat(engine, *map(list, zip(*asked, strict=True)))
    for reply, (messages, method) in zip(replies, asked, strict=True):
        assert_exact(engine, reply, messages, method)
    assert replies[0].token_ids not in [reply.token_ids for reply in replies[2:-3]]
    assert_nothing_held(engine)


@both_runners
@pytest.mark.parametrize("name", ["pai", "devils-tpcd", "dola", "negative"])
def test_a_padded_batch_through_generate(engine_for, family, runner, name):
    engine, conversations = engine_for(family, runner=runner), [TWO, TEXT, ONE]
    for reply, messages in zip(
        generated(engine, conversations, METHODS[name], 6), conversations, strict=True
    ):
        assert_agrees(reply, expected(engine, messages, METHODS[name], 6))


@both_runners
@pytest.mark.parametrize("order", [1, -1], ids=["plain first", "edited first"])
def test_no_request_reads_the_cached_kv_of_another_edit(engine_for, family, runner, order):
    """The later turn's prompt holds the first one's last token and its answer, which it must not edit."""
    engine, methods = (
        engine_for(family, runner=runner),
        [cf.Plain(), cf.Devils(), cf.Devils(alpha=1.0), BOOST],
    )
    for method in methods[::order]:
        reply = chat(engine, ONE, method)
        assert_exact(engine, reply, ONE, method)
    assert engine.runner != "fused" or reply.stats.reused_tokens > reply.stats.prefill_tokens
    later = [*ONE, {"role": "assistant", "content": [{"type": "text", "text": reply.text}]}, *TEXT]
    for messages, method in [(later, cf.Plain()), (later, BOOST), (ONE, BOOST), (ONE, cf.DeCo())]:
        assert_exact(engine, chat(engine, messages, method), messages, method)


@editable
@pytest.mark.parametrize("edit", [cf.Devils(layers=(0, 1, 3)), BOOST], ids=lambda edit: edit.name)
def test_lazy_probes_catch_up_under_the_edit(engine_for, family, runner, edit):
    engine = engine_for(family, runner=runner)
    method = cf.Combined(edit, cf.HTDC(trigger="random", random_rate=0.35))
    reply = chat(engine, TWO, method, seed=0)
    assert [at for at, step in enumerate(reply.steps) if step.triggered] == [3, 7]
    assert list(reply.steps[7].branch_logprobs) == ["main", "noised", "null_query"]
    assert_exact(engine, reply, TWO, method, seed=0)


@pytest.mark.parametrize(
    ("family", "candidates"),
    [
        ("idefics3", ["a", "b", "the"]),
        ("qwen3_vl", ["a red dog", "12"]),
        ("gemma3", ["a red dog", "12"]),
    ],
)
def test_choose_under_an_edit(engine_for, family, candidates):
    engine = engine_for(family)
    lazy = cf.Combined(cf.Devils(), cf.HTDC(trigger_center=0.0))
    methods = [cf.Plain(), cf.Devils(), cf.PAI(), EDITS["devils-tpcd"], lazy, UNEDITED["negative"]]
    for ours, method in zip(engine.choose([ONE] * len(methods), candidates, methods), methods, strict=True):
        theirs = baseline.choose(engine.model, engine.processor, ONE, candidates, method)
        assert (ours.answer, ours.triggered) == (theirs.answer, theirs.triggered)
        assert ours.scores == pytest.approx(theirs.scores, abs=5e-3), method
    assert_nothing_held(engine)


@pytest.mark.parametrize("name", ["dola", "deco", "devils-deco"])
def test_layer_methods_under_processors(engine_for, name):
    """The first step's candidates are all banned, so it falls back on the main branch."""
    engine, method = engine_for("llava"), METHODS[name]
    ends = expected(engine, ONE, method, 1).steps[0].scores.isfinite().nonzero()[:, 0].tolist()
    length, device = tokenized(engine.processor, ONE)["input_ids"].shape[1], engine.model.device
    processors = [
        RepetitionPenaltyLogitsProcessor(1.2),
        MinNewTokensLengthLogitsProcessor(length, 9, ends, device),
    ]
    reply = chat(engine, ONE, method, repetition_penalty=1.2, min_new_tokens=9, eos_token_id=ends)
    assert_exact(engine, reply, ONE, method, processors=processors, eos_token_ids=ends)


@both_runners
@pytest.mark.parametrize("edit", [cf.Plain(), cf.Devils()], ids=["alone", "edited"])
def test_brief_ends_an_answer_sooner_but_not_a_short_one(engine_for, family, runner, edit):
    engine = engine_for(family, runner=runner)
    whole = chat(engine, ONE, edit).token_ids
    ends = [token for token in ENDS if token not in whole]
    for bias, lengths in [(0.0, [TOKENS]), (2.0, range(4, TOKENS + 1)), (100.0, [4])]:
        method = cf.Combined(edit, cf.Brief(bias, after=3))
        reply = chat(engine, ONE, method, eos_token_id=ends)
        assert_exact(engine, reply, ONE, method, eos_token_ids=ends)
        assert len(reply.token_ids) in lengths and reply.token_ids[:-1] == whole[: len(reply.token_ids) - 1]
    assert engine.choose(ONE, ["yes", "no"], method).scores == engine.choose(ONE, ["yes", "no"], edit).scores


def assert_same_beams(engine, method, engine_options, baseline_options, **shared):
    inputs = tokenized(engine.processor, ONE).to(engine.model.device)
    shared |= {"method": method, "max_new_tokens": TOKENS, "num_beams": 3}
    ours = engine.generate(
        **inputs,
        **shared,
        **engine_options,
        num_return_sequences=3,
        return_dict_in_generate=True,
        output_scores=True,
    )
    branches = baseline.branch_inputs(engine.processor, ONE, method)
    theirs = baseline.beam_search(
        engine.model, branches, **shared, **baseline_options, caller_ids=inputs["input_ids"]
    )
    assert [tuple(reply.token_ids) for reply in ours.replies] == [beam.token_ids for beam in theirs.beams]
    assert ours.sequences_scores.tolist() == pytest.approx([beam.score for beam in theirs.beams], abs=1e-3)
    assert_nothing_held(engine)
    return theirs


CONTRASTS = {"vcd": cf.VCD(), "tpcd": cf.TPCD(), "htdc": cf.HTDC(trigger_center=1.0, lambda_v=2.0)}


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "mllama", "qwen3_5"])
@pytest.mark.parametrize("name", CONTRASTS)
def test_beams_under_a_contrast(engine_for, family, name):
    search = assert_same_beams(engine_for(family), CONTRASTS[name], {}, {})
    assert name != "htdc" or any(len(set(step)) == 2 for step in search.triggered)


@both_runners
@pytest.mark.parametrize(
    "method",
    [cf.PAI(), EDITS["boost-htdc"], cf.DoLa(), cf.DeCo(), cf.M3ID(rate=0.1, confidence=0.7)],
    ids=lambda method: method.name,
)
def test_beams_under_edits_and_other_rules(engine_for, family, runner, method):
    assert_same_beams(engine_for(family, runner=runner), method, {}, {})


@pytest.mark.parametrize(("name", "stopping"), [("vcd", False), ("tpcd", True), ("htdc", "never")])
def test_contrasted_beams_that_end_early_under_processors(engine_for, device, name, stopping):
    engine = engine_for("llava")
    length = tokenized(engine.processor, ONE)["input_ids"].shape[1]
    processors = [
        RepetitionPenaltyLogitsProcessor(1.3),
        MinNewTokensLengthLogitsProcessor(length, 4, ENDS, device),
    ]
    assert_same_beams(
        engine,
        CONTRASTS[name],
        {"eos_token_id": ENDS, "repetition_penalty": 1.3, "min_new_tokens": 4},
        {"eos_token_ids": ENDS, "processors": processors},
        early_stopping=stopping,
        length_penalty=0.5,
    )


def test_a_beam_whose_plausible_tokens_are_all_banned_falls_back_on_the_main_branch(engine_for, device):
    engine = engine_for("llava")
    length, end = (
        tokenized(engine.processor, ONE)["input_ids"].shape[1],
        chat(engine, ONE, "plain").token_ids[2],
    )
    processors = [MinNewTokensLengthLogitsProcessor(length, TOKENS, end, device)]
    assert_same_beams(
        engine,
        cf.VCD(beta=1.0),
        {"eos_token_id": end, "min_new_tokens": TOKENS},
        {"eos_token_ids": [end], "processors": processors},
    )
