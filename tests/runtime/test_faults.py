"""After any fault the next call is right, and nothing stays held."""

import gc
import random
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest.mock import Mock

import pytest
import torch
import zoo
from agreement import assert_nothing_held, tokenized

import contrafuse as cf
from contrafuse.workers.program import Program

PICTURE = zoo.picture(0)
MESSAGES = zoo.conversation("What is in the picture?", PICTURE)
METHOD = zoo.htdc_for("llava")


@pytest.fixture(params=["auto", "transformers"])
def engine(request, engine_for):
    wanted = engine_for("llava").chat(MESSAGES, METHOD, max_new_tokens=8).token_ids
    engine = engine_for("llava", runner=request.param)
    yield engine
    assert engine.chat(MESSAGES, METHOD, max_new_tokens=8).token_ids == wanted
    assert_nothing_held(engine)


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


BAD = {
    "No such file": {"messages": zoo.conversation("What?", "missing.jpg")},
    "not in an image format": {"messages": zoo.conversation("What?", b"junk")},
    "unknown method 'opera'; choose from plain": {"method": "opera"},
    "max_tokens is not an option": {"max_tokens": 3},
    "no option 'do_split'": {"processor_kwargs": {"do_split": False}},
    "temperature": {"do_sample": True, "temperature": -1.0},
    "tokens, but the model's context holds": {"messages": zoo.conversation("q z " * 9000, PICTURE)},
    "characters, far more than": {"messages": zoo.conversation("a" * 10_000_000, PICTURE)},
    "257 images; the limit is 256": {"messages": zoo.conversation("What?", *[PICTURE] * 257)},
    "output_scores is an argument of generate only": {"output_scores": True},
    "output_logits is an argument of generate only": {"output_logits": True},
    "on_step must be a function": {"on_step": 3},
    "logits_processor must be a list": {"logits_processor": print},
    "logprobs must be an integer from 0 to 20, not 21": {"logprobs": 21},
    "logprobs must be an integer from 0 to 20, not True": {"logprobs": True},
    "'video' is not supported": {"messages": user({"type": "video", "video": "a.mp4"})},
    "an image part needs": {"messages": user({"type": "image"})},
    "not valid Unicode": {"messages": zoo.conversation("caf\udce9", PICTURE)},
    "messages must be": {"messages": "What?"},
    "message 1 needs a 'role'": {"messages": [{"content": "What?"}]},
    "rising order": {"method": cf.HTDC(layers=(3, 1, 2))},
    "2 methods for 1 requests": {"method": ["vcd", "icd"]},
    "num_return_sequences is an argument of generate only": {"do_sample": True, "num_return_sequences": 2},
}


def test_bad_input_gets_one_line_that_names_the_cause(engine):
    for cause, arguments in BAD.items():
        with pytest.raises(cf.InputError, match=cause) as refusal:
            engine.chat(**{"messages": MESSAGES, "method": METHOD, "max_new_tokens": 2, **arguments})
        assert "\n" not in str(refusal.value)


def test_bad_tokens(engine, device):
    inputs = tokenized(engine.processor, MESSAGES).to(device)
    with pytest.raises(cf.InputError, match="token 99999 is outside"):
        engine.generate(torch.tensor([[5, 99999]]), max_new_tokens=1)
    with pytest.raises(cf.InputError, match="NaN"):
        engine.generate(**{**inputs, "pixel_values": inputs["pixel_values"] * torch.nan}, max_new_tokens=2)
    with pytest.raises(ValueError, match=r"image tokens"):
        engine.generate(
            **{**inputs, "pixel_values": inputs["pixel_values"].repeat(2, 1, 1, 1)}, max_new_tokens=1
        )


def test_an_answer_ends_where_the_context_does(engine_for, device):
    engine = engine_for("llava")
    context = engine.model.config.text_config.max_position_embeddings
    ids = torch.full((1, context - 2), 300, device=device)
    assert engine.generate(ids, max_new_tokens=10**9).shape[1] == context + 1


@pytest.mark.parametrize("fault", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("where", ["logits_processor", "stopping_criteria", "on_step"])
def test_a_fault_in_the_callers_code(engine, fault, where):
    def fail(*args, **kwargs):
        raise fault

    with pytest.raises(fault):
        engine.chat(MESSAGES, METHOD, max_new_tokens=4, **{where: fail if where == "on_step" else [fail]})


def test_running_out_of_memory_leaves_no_unwritten_prefix_behind(engine, monkeypatch):
    held = []

    def exhausted(*args, **kwargs):
        activations = torch.empty(1)
        held.append(weakref.ref(activations))
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(Program, "run", exhausted)
        patch.setattr(torch.nn.functional, "silu", exhausted)
        engine.chat(MESSAGES, METHOD, max_new_tokens=4)
    assert [reference() for reference in held] == [None]


def test_ctrl_c_at_any_call(engine):
    def interrupted(after):
        """How many of our own functions were entered."""
        calls = 0

        def trace(frame, event, argument):
            nonlocal calls
            calls += frame.f_globals.get("__name__", "").startswith(
                ("contrafuse.runtime", "contrafuse.workers")
            )
            if calls == after:
                raise KeyboardInterrupt

        engine.clear_cache()
        sys.settrace(trace)
        try:
            engine.chat(MESSAGES, METHOD, max_new_tokens=3)
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        return calls

    wanted, total = engine.chat(MESSAGES, METHOD, max_new_tokens=3).token_ids, interrupted(-1)
    for after in range(total, 0, -max(total // 40, 1)):
        interrupted(after)
        assert engine.chat(MESSAGES, METHOD, max_new_tokens=3).token_ids == wanted
        assert_nothing_held(engine)


def test_one_bad_task_leaves_the_others_alone(engine):
    class Broken(cf.Method):
        def plan(self, context):
            return cf.Plan((cf.Contrast(cf.Variant("broken", pixels=lambda pixels: 1 / 0), 1.0),))

    tasks = [cf.Task(MESSAGES, "tpcd"), cf.Task(MESSAGES, Broken()), cf.Task([]), cf.Task(MESSAGES, "vcd")]
    tasks.append(cf.Task(MESSAGES, seed=-1))
    results = dict(engine.stream(tasks, max_new_tokens=5))
    assert isinstance(results[1], ZeroDivisionError) and {type(results[2]), type(results[4])} == {
        cf.InputError
    }
    for at in (0, 3):
        assert results[at].token_ids == engine.chat(MESSAGES, tasks[at].method, max_new_tokens=5).token_ids


def test_an_abandoned_stream_lets_go(engine):
    tasks = (cf.Task(MESSAGES, "tpcd", seed) for seed in range(10**9))
    stream = engine.stream(
        tasks, max_new_tokens=9, do_sample=True, temperature=3.0, eos_token_id=list(range(99))
    )
    next(stream)
    stream.close()
    assert_nothing_held(engine)


@pytest.mark.parametrize("messages", [MESSAGES, "not a conversation"])
def test_a_streamer_is_ended_once(engine, messages):
    by_chat, by_stream = Mock(), Mock()
    with suppress(cf.InputError):
        engine.chat(messages, max_new_tokens=2, streamer=by_chat)
    list(engine.stream([cf.Task(messages)], max_new_tokens=2, streamer=by_stream))
    assert by_chat.end.call_count == by_stream.end.call_count == 1


def test_calling_back_into_the_engine_is_refused(engine):
    with pytest.raises(cf.InputError, match="cannot be called from its own"):
        engine.chat(MESSAGES, max_new_tokens=2, on_step=lambda step: engine.chat(MESSAGES, max_new_tokens=2))


def test_threads_share_an_engine(engine):
    asked = [
        (zoo.conversation("What?", zoo.picture(at % 3)), ["tpcd", METHOD, "vcd", "icd"][at % 4])
        for at in range(12)
    ]
    wanted = [engine.chat(*pair, max_new_tokens=6).token_ids for pair in asked]
    together = threading.Barrier(4)

    def ask(pair):
        together.wait()
        engine.clear_cache()
        return engine.chat(*pair, max_new_tokens=6).token_ids

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, asked)) == wanted


@pytest.mark.filterwarnings("ignore:the model gives the candidates")
def test_two_thousand_mixed_requests_leave_memory_flat(engine_for):
    engine, rng = engine_for("llava", cache_bytes=2_000_000), random.Random(0)
    methods = ["plain", "vcd", "icd", METHOD, cf.TPCD(safe="{query} Go", pressure="{query} You")]

    def serve(count):
        tasks = (
            cf.Task(
                zoo.conversation(
                    f"Is it {rng.randrange(99)}?",
                    zoo.picture(rng.randrange(60), 16) if at % 50 else "gone.png",
                ),
                rng.choice(methods),
                candidates=None if at % 7 else ["yes", "no"],
            )
            for at in range(count)
        )
        assert (
            sum(isinstance(result, Exception) for _, result in engine.stream(tasks, max_new_tokens=2))
            == count // 50
        )
        # Bindings are kept for a fixed number of sizes, and rare sizes are still turning up.
        executor = engine._core.scheduler.worker._executor
        executor._programs.clear()
        executor._readouts.clear()
        engine._core.scheduler._speculation.clear()  # Its history is bounded too, but not yet full.
        gc.collect()
        tensors = {
            x.untyped_storage().data_ptr(): x.untyped_storage().nbytes()
            for x in gc.get_objects()
            if type(x) is torch.Tensor and not x.is_meta
        }
        return sys.getallocatedblocks(), sum(tensors.values())

    (blocks, tensor_bytes), (later_blocks, later_bytes) = serve(1000), serve(1000)
    assert later_blocks - blocks < 5_000  # one leaked request holds more than ten
    assert later_bytes - tensor_bytes < 500_000
    assert_nothing_held(engine)


def test_an_overflow_does_not_poison_later_requests():
    engine = cf.Engine(*zoo.build("llava"))
    wanted = engine.chat(MESSAGES, max_new_tokens=4).token_ids
    engine.model.get_input_embeddings().weight.data[engine.processor.tokenizer.encode("~")[-1]] = torch.inf
    engine.clear_cache()
    with pytest.raises(cf.InputError, match="logits are NaN or infinite"):
        engine.chat(zoo.conversation("What is ~", PICTURE), max_new_tokens=4)
    assert engine.chat(MESSAGES, max_new_tokens=4).token_ids == wanted
