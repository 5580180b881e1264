"""The counters, checked against what the model and the pool really did."""

import random

import pytest
import torch
import zoo
from agreement import assert_agrees, assert_nothing_held, expected, tokenized

import contrafuse as cf
from contrafuse.workers import fallback, fused
from contrafuse.workers.worker import Budget

PICTURE = zoo.picture(0)
MESSAGES = zoo.conversation("What is in the picture?", PICTURE)
both_runners = pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "mllama", "qwen3_5"])


@pytest.fixture
def tower_runs(monkeypatch):
    """Counts whole images at the patch convolution, which every tower has and no copy of it escapes."""
    seen = []

    def counting(conv):
        return lambda pixels, *args, **kwargs: seen.append(pixels.numel()) or conv(pixels, *args, **kwargs)

    for name in ("conv2d", "conv3d"):
        monkeypatch.setattr(torch.nn.functional, name, counting(getattr(torch.nn.functional, name)))
    return lambda engine: sum(seen) / tokenized(engine.processor, MESSAGES)["pixel_values"].numel()


def lengths(engine, method):
    """Of each branch's prompt, and of the prefix that the first two have in common."""
    ids = [branch.inputs["input_ids"][0].tolist() for branch in engine.branches(MESSAGES, method).values()]
    return [len(own) for own in ids], next(
        (at for at, (a, b) in enumerate(zip(*ids[:2], strict=False)) if a != b), None
    )


@both_runners
def test_tpcd_encodes_the_image_and_computes_the_prefix_once(engine_for, tower_runs, family):
    engine = engine_for(family, draft_tokens=0)
    (safe, pressure), common = lengths(engine, "tpcd")
    stats = engine.chat(MESSAGES, cf.TPCD(beta=0), max_new_tokens=10).stats
    assert stats.vision_passes == tower_runs(engine) == 1
    assert (stats.prefill_tokens, stats.reused_tokens) == (safe + pressure - common, common)
    if engine.runner == "fused":
        assert stats.forward_passes == 10
        assert engine._core.scheduler.cache.pool.idle == safe + pressure - common


@both_runners
def test_htdc_without_a_trigger_is_plain_decoding(engine_for, tower_runs, family):
    engine = engine_for(family, draft_tokens=0)
    reply = engine.chat(MESSAGES, cf.HTDC(trigger_center=9), max_new_tokens=10)
    assert (reply.stats.vision_passes, tower_runs(engine), reply.stats.trigger_rate) == (1, 1, 0)
    assert reply.stats.prefill_tokens == lengths(engine, "htdc")[0][0]
    assert reply.token_ids == engine.chat(MESSAGES, max_new_tokens=10).token_ids


def test_both_probes_catch_up_in_one_pass(engine_for, tower_runs):
    engine = engine_for(draft_tokens=0)
    reply = engine.chat(MESSAGES, zoo.htdc_for("idefics3"), max_new_tokens=20)
    assert 0 < reply.stats.trigger_rate < 1
    assert reply.stats.forward_passes == 20 + sum(step.triggered for step in reply.steps)
    assert reply.stats.vision_passes == tower_runs(engine) == 2


@both_runners
def test_a_branch_waits_until_a_step_is_contested(engine_for, family):
    engine = engine_for(family, cache_bytes=0, draft_tokens=0)
    stats = engine.chat(MESSAGES, cf.VCD(beta=1.0), max_new_tokens=10).stats
    assert (stats.vision_passes, stats.forward_passes) == (1, 10)
    assert engine.chat(MESSAGES, "icd", max_new_tokens=10).stats.vision_passes <= 1
    if engine.runner == "fused":  # then it rides along
        assert engine.chat(MESSAGES, "vcd", max_new_tokens=10).stats.forward_passes == 11


def test_later_questions_reuse_the_image_until_the_cache_is_cleared(engine_for, tower_runs):
    engine = engine_for()
    first = engine.chat(MESSAGES, cf.VCD(beta=0), max_new_tokens=2).stats
    again = engine.chat(
        zoo.conversation("Is it red?", PICTURE.copy()), cf.VCD(beta=0), max_new_tokens=2
    ).stats
    assert (first.vision_passes, again.vision_passes, tower_runs(engine)) == (2, 0, 2)
    assert again.reused_tokens > first.prefill_tokens / 2
    engine.clear_cache()
    assert (
        engine.chat(MESSAGES, cf.VCD(beta=0), max_new_tokens=2).stats.prefill_tokens == first.prefill_tokens
    )


@pytest.mark.parametrize("family", ["llava", "qwen3_vl", "mllama"])
def test_tokens_do_not_depend_on_company_order_cache_or_pool(engine_for, family, monkeypatch):
    rng = random.Random(0)
    methods = ["plain", "tpcd", "vcd", "icd", zoo.htdc_for(family)]
    tasks = [
        cf.Task(zoo.conversation(rng.choice(["What?", "Is it red?"]), zoo.picture(at % 3)), methods[at % 5])
        for at in range(12)
    ]

    def answers(engine, order):
        done = dict(
            engine.stream([tasks[at] for at in order], max_new_tokens=8, eos_token_id=list(range(80)))
        )
        assert_nothing_held(engine)
        return {at: done[place].token_ids for place, at in enumerate(order)}

    alone = {at: answers(engine_for(family), [at])[at] for at in range(12)}
    assert (
        len({len(tokens) for tokens in alone.values()}) > 2
    )  # so requests join and leave at different steps
    monkeypatch.setattr(fused, "CPU_BUDGETS", (Budget(60, 2), Budget(20, 1)))
    for settings in ({}, {"max_batch": 3}, {"cache_bytes": 0}, {"cache_bytes": 400_000}):
        engine = engine_for(family, **settings)
        for _ in ("cold", "warm"):
            assert answers(engine, rng.sample(range(12), 12)) == alone


def test_the_pool_and_its_table_grow_under_a_running_request(engine_for):
    engine = engine_for("llava", max_batch=80)
    short, long = cf.Task(MESSAGES, "tpcd"), cf.Task(zoo.conversation("the " * 1100, PICTURE), "vcd")
    wanted = engine_for("llava").chat(MESSAGES, "tpcd", max_new_tokens=30).token_ids
    running = engine.stream([cf.Task(MESSAGES, candidates=["yes", "no"]), short], max_new_tokens=30)
    with pytest.warns(UserWarning, match="candidates"):
        assert next(running)[0] == 0
    assert all(
        isinstance(reply, cf.Reply) for _, reply in engine.stream([long, *[short] * 70], max_new_tokens=2)
    )
    assert next(running)[1].token_ids == wanted


def test_the_cache_stays_within_its_budget(engine_for):
    engine = engine_for(cache_bytes=1_000_000)
    engine.chat([zoo.conversation("What?", zoo.picture(seed)) for seed in range(40)], "vcd", max_new_tokens=3)
    storage = engine._core.scheduler.worker._storage
    assert 500_000 < sum(tensor.nbytes for tensor in storage.keys + storage.values) <= 1_000_000


def test_a_request_beyond_the_budget_runs_and_gives_the_memory_back(engine_for):
    engine = engine_for(cache_bytes=1_000_000)
    long = zoo.conversation("the " * 1100, PICTURE)
    assert_agrees(engine.chat(long, "vcd", max_new_tokens=3), expected(engine, long, cf.VCD(), 3))
    assert engine._core.scheduler.worker._storage.slots == 0


def test_a_cached_noised_prefix_draws_no_noise(engine_for, monkeypatch):
    engine, method = engine_for("qwen3_vl"), cf.VCD(beta=0)
    first = engine.chat(MESSAGES, method, max_new_tokens=4).token_ids
    assert engine.chat(MESSAGES, cf.VCD(beta=0, noise_seed=1), max_new_tokens=4).stats.vision_passes == 1
    monkeypatch.delattr(torch, "randn")
    assert engine.chat(MESSAGES, method, max_new_tokens=4).token_ids == first


def test_a_prefix_at_other_positions_is_not_reused(engine_for, device):
    engine = engine_for("qwen3_vl")
    inputs = {**tokenized(engine.processor, MESSAGES).to(device), "max_new_tokens": 12}
    engine.generate(**{**inputs, "mm_token_type_ids": None})
    assert torch.equal(engine.generate(**inputs), engine.model.generate(**inputs))


def test_a_model_that_may_not_be_causal_is_fed_as_generate_feeds_it(engine_for, monkeypatch):
    monkeypatch.setattr(fallback, "KNOWN_FAMILIES", ())
    engine, method = engine_for("gemma3", runner="transformers"), cf.HTDC(trigger="random", random_rate=0.3)
    reply = engine.chat(MESSAGES, method, max_new_tokens=12, seed=0)
    assert_agrees(reply, expected(engine, MESSAGES, method, 12, seed=0))
    last = max(at for at, step in enumerate(reply.steps, 1) if step.triggered)
    assert (reply.stats.reused_tokens, reply.stats.forward_passes) == (0, 12 + 2 * last)
