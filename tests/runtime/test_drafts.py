"""Drafts save forward passes, and change nothing else."""

import random

import pytest
import torch
import zoo
from agreement import assert_nothing_held, tokenized

import contrafuse as cf
from contrafuse.runtime import drafts
from contrafuse.runtime.drafts import Drafter, History, NGrams

MESSAGES = zoo.conversation("Describe this image.", zoo.picture())
TOKENS = 30
LENGTH = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS}
METHODS = {
    "plain": cf.Plain(),
    "tpcd": cf.TPCD(beta=0),
    "vcd": cf.VCD(),
    "htdc": zoo.htdc_for("idefics3", trigger_center=1.05),
    "random-trigger": cf.HTDC(trigger="random", random_rate=0.3),
    "m3id": cf.M3ID(),
    "pai": cf.PAI(),
    "deco": cf.DeCo(),
    "brief": cf.Brief(after=9),
}


def guess_from(monkeypatch, answer, wrong):
    """Drafts this answer's own tokens, of which a seeded share is replaced by others."""
    draw = random.Random(0)

    def propose(self, tokens, history, most, least):
        ahead = answer[len(tokens) - self._prompt_length :][: min(most, draw.randint(1, 7))]
        return [draw.choice(answer) if draw.random() < wrong else token for token in ahead]

    monkeypatch.setattr(Drafter, "propose", propose)


def assert_same_steps(ours, theirs):
    assert (ours.token_ids, ours.text, ours.finish_reason) == (
        theirs.token_ids,
        theirs.text,
        theirs.finish_reason,
    )
    for a, b in zip(ours.steps, theirs.steps, strict=True):
        assert (a.plain_token_id, a.triggered, a.text) == (b.plain_token_id, b.triggered, b.text)
        for name in ("weight", "hesitation", "logprob", "branch_logprobs"):
            assert getattr(a, name) == pytest.approx(getattr(b, name), abs=1e-3), name


@pytest.mark.parametrize(
    "options", [{}, {**LENGTH, "do_sample": True, "logprobs": 2}], ids=["greedy", "sampled"]
)
@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_right_and_wrong_drafts_give_the_steps_of_none(engine_for, monkeypatch, method, options):
    options = {"max_new_tokens": TOKENS, "seed": 3, **options}
    undrafted = engine_for(draft_tokens=0).chat(MESSAGES, method, **options)
    guess_from(monkeypatch, undrafted.token_ids, wrong=0.25)
    engine = engine_for()
    reply = engine.chat(MESSAGES, method, **options)
    assert_same_steps(reply, undrafted)
    assert reply.stats.forward_passes < undrafted.stats.forward_passes
    assert_nothing_held(engine)


@pytest.mark.parametrize(
    ("family", "backend"), [("qwen3_vl", "auto"), ("llava", "torch"), ("llava", "triton")]
)
def test_other_positions_and_backends(engine_for, monkeypatch, family, backend):
    undrafted = engine_for(family, draft_tokens=0).chat(MESSAGES, "icd", max_new_tokens=7)
    guess_from(monkeypatch, undrafted.token_ids, wrong=0.1)
    reply = engine_for(family, backend=backend).chat(MESSAGES, "icd", max_new_tokens=7)
    assert_same_steps(reply, undrafted)
    assert reply.stats.forward_passes < undrafted.stats.forward_passes


def test_an_answer_ends_in_the_middle_of_a_draft(engine_for, monkeypatch):
    engine = engine_for()
    whole = engine.chat(MESSAGES, **LENGTH).token_ids
    guess_from(monkeypatch, whole, wrong=0)
    inputs = tokenized(engine.processor, MESSAGES).to(engine.model.device)
    for end in range(2, 12):
        assert engine.chat(MESSAGES, max_new_tokens=end, min_new_tokens=end).token_ids == whole[:end]
        stop = [
            lambda ids, scores, end=end: torch.tensor([ids.shape[1] == inputs["input_ids"].shape[1] + end])
        ]
        output = engine.generate(
            **inputs, **LENGTH, stopping_criteria=stop, return_dict_in_generate=True, output_scores=True
        )
        assert output.replies[0].token_ids == whole[:end] == torch.cat(output.scores).argmax(1).tolist()
    assert_nothing_held(engine)


def test_a_small_batch_with_drafts_equals_its_singles(engine_for):
    methods = [METHODS[name] for name in ("plain", "htdc", "vcd")]
    singles = [engine_for(draft_tokens=0).chat(MESSAGES, method, **LENGTH) for method in methods]
    engine = engine_for()
    for _ in range(8):
        replies = engine.chat([MESSAGES] * 3, methods, **LENGTH)
        for reply, single in zip(replies, singles, strict=True):
            assert_same_steps(reply, single)
    assert replies[0].stats.forward_passes < TOKENS


def test_earlier_answers_are_drafted_from_until_the_cache_is_cleared(engine_for):
    engine = engine_for()
    first, _, third = (engine.chat(MESSAGES, **LENGTH).stats.forward_passes for _ in range(3))
    engine.clear_cache()
    assert third < first * 0.6 and engine.chat(MESSAGES, **LENGTH).stats.forward_passes == first


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_half_precision_gives_the_same_bits_whatever_was_learnt(backend, quantize):
    model, processor = zoo.build("idefics3")
    engine = cf.Engine(model.bfloat16(), processor, backend=backend, quantize=quantize)
    first, *later = (engine.chat(MESSAGES, METHODS["tpcd"], logprobs=3, **LENGTH) for _ in range(3))
    assert all(reply.steps == first.steps for reply in later)
    # Only the native ops round alike in passes of any size, so only they draft from other answers.
    assert (later[-1].stats.forward_passes < first.stats.forward_passes - 3) == (backend == "native")


def test_a_full_batch_and_a_callers_processor_get_no_drafts(engine_for):
    engine = engine_for()
    for _ in range(3):
        engine.chat(MESSAGES, **LENGTH)
    steered = engine.chat(MESSAGES, logits_processor=[lambda ids, scores: scores], **LENGTH)
    crowded = engine.chat([MESSAGES] * 16, **LENGTH)
    assert min(reply.stats.forward_passes for reply in (steered, *crowded)) >= TOKENS


def test_a_callers_bias_sees_each_step_once(engine_for, monkeypatch):
    seen = []

    class Watching(cf.Method):
        def plan(self, context):
            return cf.Plan(
                edit=cf.AttentionEdit((1,), bias=lambda e, layer, step: seen.append(step) or 0 * e)
            )

    guess_from(monkeypatch, [1] * TOKENS, wrong=0)
    engine_for().chat(MESSAGES, Watching(), **LENGTH)
    assert seen == list(range(1, TOKENS + 1))


def test_a_pass_that_fails_while_it_verifies_loses_no_step(engine_for, monkeypatch):
    undrafted = engine_for(draft_tokens=0).chat(MESSAGES, **LENGTH)
    guess_from(monkeypatch, undrafted.token_ids, wrong=0)
    engine = engine_for()
    worker, passes = engine._core.scheduler.worker, iter(range(1000))
    run = worker.run

    def failing(batch, stage):
        if next(passes) == 3:
            raise torch.OutOfMemoryError
        return run(batch, stage)

    monkeypatch.setattr(worker, "run", failing)
    for reply in engine.chat([MESSAGES] * 2, **LENGTH):
        assert_same_steps(reply, undrafted)


def test_drafts_stop_where_guesses_keep_missing():
    """Every context has one successor in the history, and the answer never takes it."""
    history, draw = History(), random.Random(0)
    for _ in range(9):
        history.remember([*range(1000), 0])
    drafter, tokens, lengths = Drafter([0], None), [0], []
    for _ in range(60):
        tokens.append(draw.randrange(1000))
        lengths.append(len(drafter.propose(tokens, history, 7, 0.2)))
    assert lengths[0] == 7 and not any(lengths[-30:])


def test_a_draft_continues_the_prompts_text_and_holds_no_image_token():
    prompt = [1, 2, 3, 4, 9, 9] * 5
    assert Drafter(prompt, image_token=9).propose([*prompt, 1], None, 5, 0.1) == [2, 3, 4, 1, 2]
    history = History()
    history.remember([5, 6, 9] * 9)
    assert Drafter([0], image_token=9).propose([0, 5], history, 5, 0.1) == [6]


def test_the_history_holds_only_the_latest_tokens(monkeypatch):
    monkeypatch.setattr(drafts, "_HISTORY_TOKENS", 100)
    draw, history, latest = random.Random(0), History(), NGrams()
    answers = [draw.choices(range(30), k=size) for size in (500, 1, 0, 70, 40, 45)]
    for answer in answers:
        history.remember(answer)
    for answer in answers[-2:]:
        latest.add(answer)
    assert history.successors == latest.successors


@pytest.mark.parametrize("value", [-1, 1.5, True, None])
def test_a_bad_number_of_draft_tokens_is_refused(engine_for, value):
    with pytest.raises(cf.InputError, match="draft_tokens must be an integer"):
        engine_for(draft_tokens=value)
