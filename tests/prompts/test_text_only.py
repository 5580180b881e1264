"""A request without an image is answered under methods that alter the image."""

from dataclasses import replace

import pytest
import zoo
from agreement import tokenized

import contrafuse as cf
from contrafuse.methods.registry import resolve
from contrafuse.prompts.sources import Chat, Tokens

MESSAGES = zoo.conversation("What is it?")


def plan_of(method):
    return resolve(method).plan(cf.Context(5))


@pytest.mark.parametrize("method", ["vcd", "htdc", "pai", "m3id", "blank", "blur", "tpcd", "icd"])
def test_branches_that_only_alter_the_image_are_dropped(reader_for, method):
    reader, plan = reader_for("llava"), plan_of(method)
    kept = tuple(c for c in plan.contrasts if c.variant.name in ("null_query", "pressure", "disturbed"))
    for source in (
        Chat(reader, MESSAGES),
        *Tokens.rows(tokenized(reader.processor, MESSAGES), {}, None, lambda: reader),
    ):
        assert source.fit(plan) == replace(plan, contrasts=kept)
        assert all(source.prompt(c.variant) is source.given for c in plan.contrasts if c not in kept)
    assert Chat(reader, zoo.conversation("What is it?", zoo.picture(0))).fit(plan) is plan


def test_a_branch_that_still_differs_from_the_main_one_stays(reader_for):
    chat = Chat(reader_for("llava"), MESSAGES)
    blind, safe = cf.Variant("blind", without_image=True), cf.Variant("safe", query="{query} Sure?")
    both = replace(blind, name="both", query=safe.query)
    contrasts = (cf.Contrast(blind, 1.0), cf.Contrast(both, 1.0))
    assert chat.prompt(both).ids == chat.prompt(safe).ids
    assert chat.fit(cf.Plan(contrasts)).contrasts == contrasts[1:]
    assert chat.fit(cf.Plan(contrasts, main=safe)).contrasts == contrasts[:1]
    assert chat.fit(cf.Plan((cf.Contrast(cf.Variant("given"), 1.0),), main=blind)).contrasts == ()


def test_a_branch_that_the_caller_built_stays(reader_for):
    reader, plan = reader_for("llava"), plan_of("vcd")
    inputs = tokenized(reader.processor, MESSAGES)
    (tokens,) = Tokens.rows(inputs, {"noised": inputs}, None, lambda: reader)
    assert tokens.fit(plan) is plan


def test_a_text_only_row_is_answered_as_by_plain_decoding(engine_for, device):
    engine = engine_for("llava")
    plain = engine.chat(MESSAGES, max_new_tokens=4).token_ids
    assert engine.chat(MESSAGES, "vcd", max_new_tokens=4).token_ids == plain
    batch = tokenized(engine.processor, [zoo.conversation("What?", zoo.picture(0)), MESSAGES]).to(device)
    assert engine.generate(**batch, method="vcd", max_new_tokens=4)[1, -4:].tolist() == plain
