"""Image-text classes that the engine has no row for. Each method is right, or is clearly refused."""

import pytest
import zoo
from agreement import assert_agrees, expected, generated

import contrafuse as cf

ONE = zoo.conversation("What is in the picture?", zoo.picture(0, (48, 24)))
OTHER = zoo.conversation("Describe this image.", zoo.picture(1, (24, 40)))
METHODS = [
    *(cf.Plain(), cf.TPCD(), cf.VCD(), cf.ICD(), cf.M3ID(), cf.Blank(), cf.Blur(), cf.PAI(), cf.Devils()),
    *(cf.DoLa(), cf.DeCo(), cf.Negative("Guess. {query}"), cf.HTDC(trigger_center=0, lambda_x=2.0)),
]
TOKENS = 5


@pytest.mark.parametrize("family", zoo.UNLISTED)
def test_chat_is_right_and_generate_is_right_or_refuses(engine_for, family):
    engine, refused = engine_for(family), set()
    assert engine.runner == "transformers"
    for method in METHODS:
        chatted = engine.chat([ONE, OTHER], method, max_new_tokens=TOKENS, logprobs=0)
        assert_agrees(chatted[0], expected(engine, ONE, method, TOKENS))
        for kind, conversations in {"alone": [ONE], "batch": [ONE, OTHER]}.items():
            try:
                replies = generated(engine, conversations, method, TOKENS, logprobs=0)
            except cf.InputError as error:
                assert "use chat" in str(error)
                refused.add((kind, method.name))
                continue
            for ours, theirs in zip(replies, chatted, strict=False):
                for step, other in zip(ours.steps, theirs.steps, strict=True):
                    assert step.branch_logprobs == pytest.approx(other.branch_logprobs, abs=2e-3), method
    assert not refused & {("alone", name) for name in ("plain", "vcd", "dola")}


def test_idefics2s_branches_have_the_space_that_its_processor_puts_after_an_image(engine_for):
    engine, method = engine_for("idefics2"), cf.HTDC(trigger="always")
    spaced = zoo.conversation("\nWhat is it?", zoo.picture(0))
    for messages in (ONE, spaced):
        assert "<fake_token_around_image> Respond." in engine.branches(messages, method)["null_query"].text
    assert_agrees(generated(engine, ONE, method, TOKENS)[0], expected(engine, ONE, method, TOKENS))
    with pytest.raises(cf.InputError, match="depends on the text around it"):
        generated(engine, spaced, method, TOKENS)
