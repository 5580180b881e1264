"""Features are kept tile by tile, whichever images a tile came with."""

import pytest
import torch
import zoo
from agreement import assert_agrees, expected, tokenized

import contrafuse as cf
from contrafuse.prompts.tiles import tile_keys

FAMILIES = ["idefics3", "llava", "llava_next", "qwen2_5_vl", "qwen3_vl", "internvl"]
FIRST, SECOND = zoo.picture(0), zoo.picture(1, (32, 64))


def watched(engine, together):
    """Returns the list that gets the number of tiles in each call of the tower."""
    runner, calls = engine._core.scheduler.worker._tiles, []
    encode, runner._together = runner._encoder.encode, together
    runner._encoder.encode = lambda inputs, tiles: calls.append(len(tiles)) or encode(inputs, tiles)
    return calls


@pytest.mark.parametrize("together", [1, None])
@pytest.mark.parametrize("family", FAMILIES)
def test_an_image_is_encoded_once_in_any_company(engine_for, family, together):
    def tiles(*images):
        messages, before = zoo.conversation("Which?", *images), sum(calls)
        reply = engine.chat(messages, max_new_tokens=3, logprobs=0)
        trace = expected(engine, messages, cf.Plain(), 3)
        assert_agrees(reply, trace)
        wanted = float(trace.steps[0].logits["main"].log_softmax(0)[reply.token_ids[0]])
        assert reply.steps[0].logprob == pytest.approx(wanted, abs=1e-3)
        assert reply.stats.vision_passes == (sum(calls) > before)
        return sum(calls) - before

    engine = engine_for(family)
    calls = watched(engine, together)
    both = tiles(FIRST, SECOND)
    assert calls == ([1] * both if together else [both])
    assert tiles(SECOND, FIRST) == tiles(SECOND) == 0
    engine.clear_cache()
    assert 0 < (first := tiles(FIRST)) < both
    assert tiles(FIRST, SECOND, SECOND) == both - first


@pytest.mark.parametrize("family", FAMILIES)
def test_requests_and_branches_share_a_call_of_the_tower(engine_for, family):
    conversations = [zoo.conversation("Which?", *images) for images in ([FIRST], [SECOND], [SECOND, FIRST])]
    methods = [cf.VCD(beta=0), cf.Plain(), cf.Plain()]
    engine = engine_for(family, backend="torch")
    calls = watched(engine, None)
    replies = engine.chat(conversations, methods, max_new_tokens=3, logprobs=0)
    assert len(calls) == 1 and [reply.stats.vision_passes for reply in replies] == [2, 1, 0]
    for reply, messages, method in zip(replies, conversations, methods, strict=True):
        trace = expected(engine, messages, method, 3)
        assert_agrees(reply, trace)
        wanted = float(trace.steps[0].logits["main"].log_softmax(0)[reply.token_ids[0]])
        assert reply.steps[0].logprob == pytest.approx(wanted, abs=1e-3)


@pytest.mark.parametrize(
    "spoil", [lambda pixels: pixels * torch.nan, lambda pixels: 1 / 0], ids=["nan", "raise"]
)
def test_a_faulty_image_in_a_shared_call_fails_its_own_request(engine_for, spoil):
    class Spoiled(cf.Method):
        def plan(self, context):
            return cf.Plan((cf.Contrast(cf.Variant("spoiled", pixels=spoil), 1.0),))

    engine, messages = engine_for("llava", backend="torch"), zoo.conversation("Which?", SECOND)
    tasks = [cf.Task(zoo.conversation("Which?", FIRST), Spoiled()), cf.Task(messages)]
    results = dict(engine.stream(tasks, max_new_tokens=3))
    assert isinstance(results[0], Exception)
    assert_agrees(results[1], expected(engine, messages, cf.Plain(), 3))


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_a_noised_tile_is_not_taken_for_one_in_another_place(engine_for, family):
    engine = engine_for(family)
    for images in [(FIRST, SECOND), (SECOND, FIRST), (SECOND, SECOND)]:
        messages = zoo.conversation("Which?", *images)
        reply = engine.chat(messages, cf.VCD(beta=0), max_new_tokens=1, logprobs=0)
        noised = expected(engine, messages, cf.VCD(beta=0), 1).steps[0].logits["noised"].log_softmax(0)
        ours = reply.steps[0].branch_logprobs["noised"]
        assert ours == pytest.approx(float(noised[reply.token_ids[0]]), abs=1e-3)


@pytest.mark.parametrize("family", ["llava", "llava_next"])
def test_a_calls_own_feature_layer_takes_effect_on_kept_tiles(engine_for, family, device):
    engine = engine_for(family, frozen=True)
    inputs = tokenized(engine.processor, zoo.conversation("What?", FIRST)).to(device)
    options = {**inputs, "max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    first = []
    for layer in (-1, -2):
        ours, theirs = (
            one.generate(**options, vision_feature_layer=layer).logits[0] for one in (engine, engine.model)
        )
        first.append(ours)
        torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)
    assert not torch.allclose(*first, atol=1e-2)


def test_a_tiles_key_covers_its_mask_and_its_grid():
    pixels, masks = torch.ones(1, 3, 3, 4, 4), torch.ones(1, 3, 4, 4)
    masks[0, 2, -1] = 0
    first, same, masked = tile_keys({"pixel_values": pixels, "pixel_attention_mask": masks})
    assert first == same != masked
    grids = torch.tensor([[1, 2, 4], [1, 2, 4], [1, 4, 2]])
    wide, same, tall = tile_keys({"pixel_values": torch.ones(24, 5), "image_grid_thw": grids})
    assert wide == same != tall


def test_an_image_of_zeros_is_not_taken_for_padding_in_a_shared_call(engine_for):
    class Zeroed(cf.Method):
        def plan(self, context):
            return cf.Plan((cf.Contrast(cf.Variant("zero", pixels=torch.zeros_like), 1.0),))

    messages, steps = zoo.conversation("Which?", FIRST), []
    for backend in ("native", "torch"):
        engine = cf.Engine(*zoo.load("smolvlm"), backend=backend)
        options = {"processor_kwargs": {"do_image_splitting": False}, "max_new_tokens": 1, "logprobs": 0}
        steps += engine.chat(messages, Zeroed(), **options).steps
    assert steps[0].branch_logprobs == pytest.approx(steps[1].branch_logprobs, abs=1e-3)


def test_the_tower_does_not_run_for_images_whose_kv_is_kept(engine_for):
    engine, messages = engine_for("llava", backend="torch"), zoo.conversation("Which?", FIRST)
    calls = watched(engine, None)
    for _ in range(2):
        engine.chat(messages, cf.VCD(beta=0), max_new_tokens=1)
        engine._core.scheduler.worker.clear()
    assert calls == [2]
