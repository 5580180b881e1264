"""An answer is that of the model, the processor and the task as they were when it was asked for."""

import copy

import numpy as np
import pytest
import torch
import zoo
from agreement import assert_nothing_held, tokenized
from PIL import Image, ImageSequence

import contrafuse as cf
from contrafuse.workers import fingerprint

MESSAGES = zoo.conversation("What is in the picture?", zoo.picture(0))


def values(model):
    return model.get_decoder().layers[0].self_attn.v_proj.weight


def fused_adamw(engine, cleanup):
    for parameter in engine.model.parameters():
        parameter.grad = torch.ones_like(parameter).cumsum(-1).sin()
    torch.optim.AdamW(engine.model.parameters(), lr=0.1, fused=True).step()


def load_in_inference_mode(engine, cleanup):
    with torch.inference_mode():
        engine.model.load_state_dict({name: x.flip(0) for name, x in engine.model.state_dict().items()})


def global_hook(engine, cleanup):
    target = engine.model.get_decoder().layers[1].mlp
    hook = torch.nn.modules.module.register_module_forward_hook(lambda m, x, y: -y if m is target else None)
    cleanup(hook.remove)


def another_processor(engine, cleanup):
    engine.processor = copy.deepcopy(engine.processor)
    engine.processor.image_processor.image_mean = [0.0, 1.0, 0.0]


def another_model(engine, cleanup):
    engine.model = copy.deepcopy(engine.model)
    values(engine.model).data.neg_()


CHANGES = {
    "a write through data": lambda engine, cleanup: values(engine.model).data.neg_(),
    "a fused optimiser": fused_adamw,
    "load_state_dict": load_in_inference_mode,
    "the config": lambda engine, cleanup: setattr(engine.model.config, "vision_feature_layer", -1),
    "a global hook": global_hook,
    "another processor": another_processor,
    "another model": another_model,
}


def by_transformers(engine, messages=MESSAGES, tokens=10):
    ids = engine.model.generate(**tokenized(engine.processor, messages), max_new_tokens=tokens)
    return ids[0, -tokens:].tolist()


@pytest.mark.parametrize("runner", ["auto", "transformers"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_calls_is_noticed(change, runner, request):
    engine = cf.Engine(*zoo.build("llava"), runner=runner)
    before = engine.chat(MESSAGES, max_new_tokens=10).token_ids
    CHANGES[change](engine, request.addfinalizer)
    assert engine.chat(MESSAGES, max_new_tokens=10).token_ids == by_transformers(engine) != before


def test_a_call_reads_the_weights_once_and_a_frozen_engine_never(monkeypatch):
    watched, frozen = (cf.Engine(*zoo.load("llava"), frozen=promise) for promise in (False, True))
    readings, checksum_for = [], fingerprint.checksum_for
    monkeypatch.setattr(
        fingerprint, "checksum_for", lambda device: readings.append(1) or checksum_for(device)
    )
    for engine in (watched, frozen):
        engine.chat([MESSAGES] * 3, "vcd", max_new_tokens=2)
        engine.generate(**tokenized(engine.processor, MESSAGES), method="tpcd", max_new_tokens=2)
        assert len(readings) == 2


@pytest.mark.parametrize("noticed_by", ["clear_cache", "another call"])
def test_a_half_read_stream_keeps_nothing_stale(noticed_by):
    engine = cf.Engine(*zoo.build("llava"), max_batch=2, frozen=noticed_by == "clear_cache")
    tasks = [cf.Task(MESSAGES, options={"max_new_tokens": n}) for n in (1, 40, 10)]
    stream = engine.stream(tasks)
    assert next(stream)[0] == 0
    for parameter in engine.model.parameters():
        parameter.data = parameter.data.copy_(parameter.data.flip(-1))
    if noticed_by == "clear_cache":
        engine.clear_cache()
    assert engine.chat(MESSAGES, max_new_tokens=10).token_ids == by_transformers(engine)
    assert dict(stream)[2].token_ids == by_transformers(engine)
    assert_nothing_held(engine)


def pages(folder, pictures):
    pictures[0].save(folder / "pages.tiff", save_all=True, append_images=pictures[1:])
    with Image.open(folder / "pages.tiff") as file:
        yield from (zoo.conversation("What?", page) for page in ImageSequence.Iterator(file))


def one_array(folder, pictures):
    frame = np.array(pictures[0])
    for picture in pictures:
        frame[:] = picture
        yield zoo.conversation("What?", frame)


def one_list(folder, pictures):
    messages = zoo.conversation("What?", None)
    for messages[0]["content"][0]["image"] in pictures:
        yield messages


def one_file(folder, pictures):
    for picture in pictures:
        picture.save(folder / "frame.png")
        yield zoo.conversation("What?", folder / "frame.png")


@pytest.mark.parametrize("frames", [pages, one_array, one_list, one_file])
def test_a_task_is_what_it_was_when_it_was_handed_over(engine_for, tmp_path, frames):
    engine, pictures = engine_for("llava"), [zoo.picture(seed) for seed in range(4)]
    options = {"max_new_tokens": 6}
    streamed = dict(engine.stream((cf.Task(m, "blur") for m in frames(tmp_path, pictures)), **options))
    handles = [engine.submit(cf.Task(m, "blur", options=options)) for m in frames(tmp_path, pictures)]
    wanted = [
        engine_for("llava").chat(zoo.conversation("What?", p), "blur", **options).token_ids for p in pictures
    ]
    assert [streamed[at].token_ids for at in range(4)] == [h.result().token_ids for h in handles] == wanted
    assert len(set(map(tuple, wanted))) == 4


def exact_steps(engine, messages, method):
    """The log-probabilities show a difference in the last bit, long before a token does."""
    return engine.chat(messages, method, max_new_tokens=6, logprobs=5, seed=0).steps


@pytest.fixture(scope="module")
def bfloat16(device):
    model, processor = zoo.build("idefics3")
    return model.to(device, torch.bfloat16), processor


@pytest.mark.parametrize("settings", [{}, {"backend": "torch"}, {"runner": "transformers"}], ids=str)
def test_a_warm_cache_gives_the_cold_ones_bits(bfloat16, settings):
    engine = cf.Engine(*bfloat16, **settings)
    for method in ("plain", "tpcd", "vcd", "tpcd-gated", cf.HTDC(trigger="random", random_rate=0.4)):
        engine.clear_cache()
        assert exact_steps(engine, MESSAGES, method) == exact_steps(engine, MESSAGES, method)


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the native prefill ignores how a prompt is cut")
def test_earlier_questions_about_an_image_change_no_bit(bfloat16):
    warm = cf.Engine(*bfloat16)
    for words in ("What is it?", "What is in the picture?", "What is in the picture? Go on. " * 4):
        messages = zoo.conversation(words, zoo.picture(0))
        for method in ("plain", "tpcd", "icd"):
            assert exact_steps(warm, messages, method) == exact_steps(cf.Engine(*bfloat16), messages, method)


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the native prefill ignores how a prompt is cut")
def test_a_prefix_that_was_computed_beside_a_running_answer_has_the_same_bits(bfloat16):
    warm, text = cf.Engine(*bfloat16), zoo.conversation("What time is it?")
    running = warm.stream([cf.Task(text, options={"max_new_tokens": n}) for n in (1, 60)])
    next(running)
    asked = [zoo.conversation("What is it? " * (1 + seed), zoo.picture(seed)) for seed in range(6)]
    for messages in asked:
        warm.chat(messages, max_new_tokens=1)
    running.close()
    for messages in asked:
        assert exact_steps(warm, messages, "plain") == exact_steps(cf.Engine(*bfloat16), messages, "plain")


@pytest.mark.parametrize("runner", ["auto", "transformers"])
def test_a_call_under_autocast_leaves_nothing_of_it_in_the_caches(engine_for, device, runner):
    engine = engine_for("llava", runner=runner)
    with torch.autocast(device.type, torch.bfloat16):
        engine.chat(MESSAGES, max_new_tokens=1)
    ours, clean = (
        exact_steps(one, MESSAGES, "plain")[0] for one in (engine, engine_for("llava", runner=runner))
    )
    assert ours.top_logprobs == pytest.approx(clean.top_logprobs, abs=1e-4)
