"""The gate as a job. Its rules are replaced here, since a random model speaks no English."""

import pytest
import zoo
from agreement import assert_nothing_held, expected, generated

import contrafuse as cf

MESSAGES = zoo.conversation("What is in the picture?", zoo.picture(0))


@pytest.mark.parametrize("family", ["idefics3", "mllama"])
@pytest.mark.parametrize("fires", [True, False])
def test_the_reply_is_the_chosen_streams(engine_for, family, fires):
    engine = engine_for(family)
    judged = engine_for(family).chat(MESSAGES, max_new_tokens=10).text
    tpcd = cf.TPCD(beta=0)
    gate = cf.GatedTPCD(
        tpcd=tpcd, commitment=lambda answer, task: "x" if fires and answer == judged else None
    )
    shown = []
    reply = engine.chat(MESSAGES, gate, max_new_tokens=10, on_step=shown.append)
    assert reply.gate.fired == fires and reply.gate.answers["judged"] == judged
    assert reply.token_ids == expected(engine, MESSAGES, tpcd if fires else cf.Plain(), 10).token_ids
    assert shown == reply.steps
    prompts = [branch.inputs["input_ids"][0].tolist() for branch in engine.branches(MESSAGES, gate).values()]
    common = next(at for at, tokens in enumerate(zip(*prompts, strict=False)) if len(set(tokens)) > 1)
    assert reply.stats.vision_passes == 1 and reply.stats.reused_tokens >= 3 * common
    assert engine.runner != "fused" or reply.stats.forward_passes == 10
    assert [r.token_ids for r in generated(engine, [MESSAGES] * 2, gate, 10)] == [reply.token_ids] * 2
    assert_nothing_held(engine)


def test_streams_are_dropped_once_they_cannot_matter(engine_for):
    engine = engine_for()
    stop = engine.chat(MESSAGES, max_new_tokens=2).token_ids[-1]
    reply = engine.chat(
        MESSAGES,
        cf.GatedTPCD(tpcd=cf.TPCD(beta=0), commitment=lambda answer, task: None),
        max_new_tokens=50,
        eos_token_id=stop,
    )
    assert (list(reply.gate.answers), reply.stats.forward_passes) == (["judged"], 2)
    assert reply.gate.reason == "the judged answer does not commit"
