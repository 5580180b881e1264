"""A plan's own score function, negative weights, and a task's fields."""

import math
from dataclasses import dataclass
from typing import Any

import pytest
import torch
import zoo
from agreement import assert_agrees, assert_nothing_held, changed, expected, tokenized

import contrafuse as cf
from contrafuse.workers import program

MESSAGES = zoo.conversation("What is in the picture?", zoo.picture(0))
BLIND = cf.Variant("no_image", without_image=True)


@dataclass(frozen=True)
class Given(cf.Method):
    given: Any

    def plan(self, context):
        return self.given


def method(**fields):
    return Given(cf.Plan(**fields))


@pytest.mark.parametrize("family", ["llava", "mllama"])
@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.3, "do_sample": True, "seed": 1}], ids=str)
def test_the_built_in_rule_as_a_function_gives_its_tokens(engine_for, family, options):
    def pai(step):
        return step.main.mul_(3).sub_(step.branches["no_image"], alpha=2)  # in place, which must do no harm

    def m3id(step):
        return step.main + math.expm1(0.1 * step.index) * (step.main - step.branches["no_image"])

    engine = engine_for(family)
    ours = [
        method(branches=[BLIND], score=pai, beta=0.1),
        method(branches=[BLIND], score=m3id, trigger=cf.Confidence(0.7)),
    ]
    theirs = [cf.PAI(alpha=2.0, boost=0), cf.M3ID(rate=0.1, confidence=0.7)]
    replies = engine.chat([MESSAGES] * 4, ours + theirs, max_new_tokens=16, **options)
    for one, other in zip(replies[:2], replies[2:], strict=True):
        assert [(s.token_id, s.plain_token_id, s.triggered) for s in one.steps] == [
            (s.token_id, s.plain_token_id, s.triggered) for s in other.steps
        ]
        assert changed(one)
    assert_nothing_held(engine)


@pytest.mark.parametrize("runner", ["auto", "transformers"])
def test_a_layers_logits_are_the_head_on_its_output(engine_for, device, runner):
    engine, seen = engine_for("llava", runner=runner), []
    model, last = engine.model, engine.model.config.text_config.num_hidden_layers - 1

    def score(step):
        seen.extend([step.layer(1), step.layer([2, 1], norm=False), step.layer(last), step.main])
        return step.main

    # The branch is lazy, so the layers' outputs have to outlive a second pass.
    engine.chat(
        MESSAGES, method(layers=[last, 1, 2], branches=[BLIND], score=score, beta=1e-9), max_new_tokens=1
    )
    with torch.no_grad():
        hidden = model(
            **tokenized(engine.processor, MESSAGES).to(device), output_hidden_states=True
        ).hidden_states
        one, two = hidden[2][0, -1], hidden[3][0, -1]
        wanted = [
            model.lm_head(model.get_decoder().norm(one)),
            model.lm_head(torch.stack([two, one])),
            seen[3],
        ]
    torch.testing.assert_close(seen[:3], wanted, atol=1e-3, rtol=0)


def test_the_head_is_read_once_a_pass_and_only_where_it_can_matter(engine_for, monkeypatch):
    rows, head = [], program._head
    monkeypatch.setattr(program, "_head", lambda *given: rows.append(len(given[2])) or head(*given))
    engine = engine_for("llava")
    for sure in (cf.DoLa(beta=1.0), cf.DeCo(top_p=0.0)):
        assert not changed(engine.chat(MESSAGES, sure, max_new_tokens=5)) and not rows
    engine.chat([MESSAGES] * 3, cf.DoLa(layers=(1, 2), beta=0), max_new_tokens=5)
    assert rows == [6] * 5


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"score": lambda step: step.main[None]}, r"shape \[\d+\], not torch.float32 \[1, "),
        ({"score": lambda step: None}, "not NoneType"),
        ({"score": lambda step: step.main * math.nan}, "function returns are NaN"),
        ({"score": lambda step: step.layer(2), "layers": [1]}, "add it to layers"),
        ({"score": lambda step: step.main, "layers": [99]}, "names the layer 99"),
        ({"edit": cf.Devils()}, "edit must be"),
        ({"edit": cf.AttentionEdit(iter((1, 2)), 3.0)}, "an edit's layers must be"),
        ({"edit": cf.AttentionEdit((1,), abs)}, "mean_gain must be a finite number"),
        ({"trigger": "margin"}, "trigger must be"),
        ({"branches": [BLIND]}, "either contrasts, or a score"),
        (
            {"score": lambda step: step.main, "contrasts": (cf.Contrast(BLIND, 1.0),)},
            "either contrasts, or a score",
        ),
    ],
)
def test_a_faulty_plan_is_refused_by_name(engine_for, fields, cause):
    with pytest.raises(cf.InputError, match=cause):
        engine_for("llava").chat(MESSAGES, method(**fields), max_new_tokens=2)


@pytest.mark.parametrize("options", [{}, {"do_sample": True}, {"num_beams": 2}], ids=str)
def test_a_grammar_holds_where_a_function_has_masked_all_its_tokens(engine_for, options):
    def only(ids, scores):
        return scores.masked_fill(torch.arange(scores.shape[1], device=scores.device) // 2 != 50, -math.inf)

    reply = engine_for("llava").chat(MESSAGES, "deco", max_new_tokens=6, logits_processor=[only], **options)
    assert len(reply.token_ids) == 6 and set(reply.token_ids) <= {100, 101}


def test_a_rule_waits_for_its_start(engine_for):
    engine, contrasts = engine_for("llava"), (cf.Contrast(BLIND, 2.0),)
    stepwise = method(contrasts=(cf.Contrast(BLIND, lambda step: 2.0 * (step >= 4)),))
    late, wanted = (
        engine.chat(MESSAGES, one, max_new_tokens=8)
        for one in (method(contrasts=contrasts, start=4), stepwise)
    )
    assert late.token_ids == wanted.token_ids and changed(late)
    assert [step.triggered for step in late.steps] == [False] * 3 + [True] * 5


def test_a_function_that_bans_every_token_leaves_the_step_plain(engine_for):
    engine = engine_for("llava")
    reply = engine.chat(MESSAGES, method(score=lambda step: step.main - math.inf), max_new_tokens=5)
    assert reply.token_ids == engine.chat(MESSAGES, max_new_tokens=5).token_ids


@pytest.mark.parametrize("backend", ["auto", "torch", "triton"])
def test_a_weight_of_minus_one_decodes_the_other_branch(engine_for, backend):
    engine = engine_for("llava", backend=backend)
    reply = engine.chat(MESSAGES, method(contrasts=(cf.Contrast(BLIND, -1.0),)), max_new_tokens=2)
    blind = expected(engine, zoo.conversation("What is in the picture?"), cf.Plain(), 2)
    assert reply.token_ids == blind.token_ids and changed(reply)


def test_a_task_names_its_own_negative_image(engine_for):
    class Against(cf.Method):
        def plan(self, context):
            return cf.Plan(
                (cf.Contrast(cf.Variant("other", image=lambda _: context.fields["other"]), 1.0),), beta=0.1
            )

    engine, picture = engine_for("llava"), MESSAGES[0]["content"][0]["image"]
    others = [picture, picture.point(lambda value: 128)]
    tasks = [cf.Task(MESSAGES, Against(), fields={"other": other}) for other in others]
    replies = dict(engine.stream(tasks, max_new_tokens=16))
    assert not changed(replies[0]) and changed(replies[1])
    assert_agrees(replies[1], expected(engine, MESSAGES, cf.Blank(), 16))
