"""Requests in the background, their handles, and what one caller can do to another."""

import asyncio
import gc
import multiprocessing
import subprocess
import sys
import threading
import weakref
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import zoo
from agreement import assert_agrees, assert_nothing_held, expected

import contrafuse as cf

MESSAGES = zoo.conversation("What is in the picture?", zoo.picture(0))
PATIENCE = 120


@pytest.fixture
def engine(engine_for):
    engine = engine_for("llava")
    yield engine
    if thread := engine._core.driver._thread:
        thread.join(PATIENCE)
    assert_nothing_held(engine)


def task(method="plain", tokens=6, **options):
    return cf.Task(MESSAGES, method, options={"max_new_tokens": tokens, **options})


class Barrier:
    """A stopping criterion that stops the scheduler in each step until the test lets it go on."""

    def __init__(self):
        self.reached, self.open = threading.Event(), threading.Event()

    def __call__(self, ids, scores):
        self.reached.set()
        assert self.open.wait(PATIENCE)
        return torch.zeros(len(ids), dtype=torch.bool, device=ids.device)


def test_a_handle_gives_the_steps_and_the_reply_of_chat(engine):
    for method in ("tpcd", zoo.htdc_for("llava"), "tpcd-gated"):
        handle = engine.submit(task(method))
        steps, reply = list(handle), handle.result()
        assert steps == reply.steps == list(handle) and handle.done() and not handle.cancel()
        assert reply.token_ids == engine.chat(MESSAGES, method, max_new_tokens=6).token_ids


def test_a_handle_can_be_awaited(engine):
    async def ask(method):
        handle = engine.submit(task(method))
        return [step async for step in handle], await handle

    async def both():
        return await asyncio.gather(ask("vcd"), ask("icd"))

    for (steps, reply), method in zip(asyncio.run(both()), (cf.VCD(), cf.ICD()), strict=True):
        assert steps == reply.steps
        assert_agrees(reply, expected(engine, MESSAGES, method, 6))


@pytest.mark.filterwarnings("ignore:the model gives the candidates")
def test_a_choice_has_no_steps(engine):
    handle = engine.submit(cf.Task(MESSAGES, "vcd", candidates=["a", "b"]))
    assert list(handle) == []
    assert handle.result().scores == pytest.approx(
        engine.choose(MESSAGES, ["a", "b"], "vcd").scores, abs=1e-4
    )


def test_each_task_has_its_own_options(engine_for):
    engine, sampled = engine_for("idefics3"), {"do_sample": True, "temperature": 3.0}
    own = [None, {"max_new_tokens": 2}, sampled, {"processor_kwargs": {"do_image_splitting": False}}]
    replies = dict(engine.stream([cf.Task(MESSAGES, seed=1, options=o) for o in own], max_new_tokens=5))
    wanted = [engine.chat(MESSAGES, seed=1, **{"max_new_tokens": 5, **(o or {})}).token_ids for o in own]
    assert [replies[at].token_ids for at in range(4)] == wanted and len(set(map(tuple, wanted))) == 4


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (MESSAGES, "must be a Task"),
        (task(max_tokens=3), "max_tokens is not an option"),
        (task(on_step=print), "iterate over the handle"),
        (task(streamer=object()), "without a streamer"),
        (cf.Task(MESSAGES, options=["logprobs"]), "must be a dict"),
        (
            cf.Task(MESSAGES, candidates=["a", "b"], options={"logprobs": 1}),
            "logprobs: a choice generates nothing",
        ),
        (cf.Task(zoo.conversation("What?", "missing.jpg")), "No such file"),
    ],
)
def test_submit_refuses_at_once(engine, bad, cause):
    with pytest.raises(cf.InputError, match=cause):
        engine.submit(bad)


def test_a_later_fault_reaches_whoever_iterates_or_waits(engine):
    handle = engine.submit(task(stopping_criteria=[lambda ids, scores: 1 / 0]))
    for consume in (list, cf.Handle.result):
        with pytest.raises(ZeroDivisionError):
            consume(handle)


def test_cancelling_frees_a_running_and_a_waiting_request(engine_for):
    engine, barrier = engine_for("llava", max_batch=1), Barrier()
    running = engine.submit(task(tokens=1000, stopping_criteria=[barrier]))
    waiting, last = engine.submit(task(stopping_criteria=[lambda ids, scores: 1 / 0])), engine.submit(task())
    assert barrier.reached.wait(PATIENCE) and running.cancel() and waiting.cancel()
    for handle in (running, waiting):
        with pytest.raises(CancelledError):
            handle.result(timeout=0)
    barrier.reached.clear()
    barrier.open.set()
    assert_agrees(last.result(PATIENCE), expected(engine, MESSAGES, cf.Plain(), 6))
    assert not barrier.reached.is_set() and list(running) == list(waiting) == []
    assert_nothing_held(engine)


def test_cancelling_the_task_that_awaits_cancels_the_request(engine):
    barrier = Barrier()
    handle = engine.submit(task(stopping_criteria=[barrier]))
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(handle, 0.01))
    barrier.open.set()
    with pytest.raises(CancelledError):
        handle.result()


def test_a_consumer_that_stops_reading_holds_up_nobody(engine):
    stalled = engine.submit(task("vcd", 30))
    next(iter(stalled))
    assert len(engine.submit(task()).result(PATIENCE).steps) == 6
    assert len(stalled.result(PATIENCE).steps) == 30


@pytest.mark.parametrize("through", ["on_step", "streamer"])
def test_a_blocked_callback_holds_up_nobody(engine, through):
    blocked, release = threading.Event(), threading.Event()

    class Blocking:
        def put(self, value):
            if getattr(value, "ndim", 1) == 1:  # a streamer's first call is the prompt
                blocked.set()
                assert release.wait(PATIENCE)

        def end(self):
            pass

    callback = {through: Blocking().put if through == "on_step" else Blocking()}
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(engine.chat, MESSAGES, max_new_tokens=6, **callback)
        assert blocked.wait(PATIENCE)
        other = engine.chat(MESSAGES, max_new_tokens=6)
        assert not slow.done()
        release.set()
    assert slow.result().token_ids == other.token_ids


def test_a_criterion_sees_what_its_streamer_has_just_seen(engine):
    seen = []
    streamer = type(
        "Streamer", (), {"put": lambda self, value: seen.append(value), "end": lambda self: None}
    )()
    enough = [lambda ids, scores: torch.tensor([len(seen) == 3], device=ids.device)]
    assert (
        len(engine.chat(MESSAGES, max_new_tokens=9, streamer=streamer, stopping_criteria=enough).steps) == 2
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="no fork can use CUDA")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_works_or_is_told_why_not(engine):
    threads, barrier, context = torch.get_num_threads(), Barrier(), multiprocessing.get_context("fork")
    torch.set_num_threads(2)
    try:
        handle = engine.submit(task(stopping_criteria=[barrier]))
    finally:
        torch.set_num_threads(threads)
    assert barrier.reached.wait(PATIENCE)  # so the fork comes in the middle of a step
    ours, theirs = context.Pipe()

    def child():
        for count, call in [
            (2, handle.result),
            *((n, lambda: engine.submit(task()).result()) for n in (2, 1)),
        ]:
            torch.set_num_threads(count)
            try:
                theirs.send(call().token_ids)
            except cf.InputError as error:
                theirs.send(str(error))

    process = context.Process(target=child, daemon=True)
    process.start()
    barrier.open.set()
    inherited, threaded, single = (ours.poll(PATIENCE) and ours.recv() for _ in range(3))
    process.join()
    assert "forked from" in inherited and "'spawn'" in threaded and single == handle.result().token_ids


def test_a_program_can_end_with_a_request_under_way(tiny_checkpoint):
    script = """
import contextlib, sys, threading, contrafuse as cf
task = cf.Task([{"role": "user", "content": "Go on."}], options={"max_new_tokens": 1500})
engine = cf.Engine.from_pretrained(sys.argv[1])

def client():
    with contextlib.suppress(RuntimeError):
        while True:
            list(engine.submit(task))

threading.Thread(target=client, daemon=True).start()
next(iter(engine.submit(task)))
"""
    subprocess.run([sys.executable, "-P", "-c", script, tiny_checkpoint], check=True, timeout=PATIENCE)


def test_ctrl_c_in_a_call_leaves_submitted_requests_alone(engine):
    def interrupt(step):
        raise KeyboardInterrupt

    steppers = set()
    noting = [
        lambda ids, scores: steppers.add(threading.current_thread()) or ids.new_zeros(1, dtype=torch.bool)
    ]
    handle = engine.submit(task(tokens=300, stopping_criteria=noting))
    with pytest.raises(KeyboardInterrupt):
        engine.chat(MESSAGES, max_new_tokens=4, on_step=interrupt)
    assert len(handle.result(PATIENCE).steps) == 300 and threading.current_thread() not in steppers


def test_a_finished_handle_keeps_no_pixels(engine_for):
    seen = []

    class Watching(cf.Method):
        def plan(self, context):
            return cf.Plan(
                (cf.Contrast(cf.Variant("same", pixels=lambda x: seen.append(weakref.ref(x)) or x), 1.0),)
            )

    engine = engine_for("llava", cache_bytes=0)
    gc.disable()
    try:
        handle = engine.submit(task(Watching()))
        handle.result(PATIENCE)
        engine.clear_cache()
        engine.chat(MESSAGES, max_new_tokens=1)
        assert [pixels() for pixels in seen] == [None]
    finally:
        gc.enable()


def test_a_callback_may_ask_which_backend_runs(engine):
    seen = []
    engine.chat(MESSAGES, max_new_tokens=1, on_step=lambda step: seen.append((engine.backend, engine.runner)))
    assert seen == [(engine.backend, "fused")]


@pytest.mark.skipif(
    sys.platform != "linux" or torch.cuda.is_available(), reason="it counts libgomp's threads"
)
def test_the_submitting_thread_gives_up_its_openmp_team(engine):
    def submit():
        torch.set_num_threads(3)
        torch.ones(1000, 1000).sum()
        with_team = set(Path("/proc/self/task").iterdir())
        engine.submit(task(tokens=1)).result(PATIENCE)
        return len(with_team - set(Path("/proc/self/task").iterdir()))

    threads = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(submit).result() >= 2
    finally:
        torch.set_num_threads(threads)
