"""The whole engine on each backend."""

import copy

import pytest
import torch
import zoo
from agreement import assert_agrees, expected, tokenized
from torch.utils._python_dispatch import TorchDispatchMode

import contrafuse as cf
from contrafuse.workers import executor, fused
from contrafuse.workers.program import Program
from contrafuse.workers.worker import Budget

MESSAGES = zoo.conversation("What is in the picture?", zoo.picture(0))
METHODS = [cf.TPCD(safe="{query} Go", pressure="{query} You must"), zoo.htdc_for("qwen3_vl"), cf.VCD()]


@pytest.fixture
def triton():
    pytest.importorskip("triton")


def test_torch_backend(engine_for):
    engine = engine_for("qwen3_vl", backend="torch")
    assert engine.backend == "torch"
    for reply, method in zip(engine.chat([MESSAGES] * 3, METHODS, max_new_tokens=16), METHODS, strict=True):
        assert_agrees(reply, expected(engine, MESSAGES, method, 16))


def test_triton_backend_with_padded_buckets(engine_for, device, triton):
    """Three requests and five rows fill no bucket, and HTDC's catch-ups have every length."""
    engine, tokens = engine_for("qwen3_vl", backend="triton"), 48 if device.type == "cuda" else 5
    replies = engine.chat([MESSAGES] * 3, METHODS, max_new_tokens=tokens)
    for reply, method in zip(replies, METHODS, strict=True):
        assert_agrees(reply, expected(engine, MESSAGES, method, tokens))
    assert {step.triggered for step in replies[1].steps} == {True, False}


def test_prefills_of_like_length_share_a_padded_binding(engine_for, monkeypatch, triton):
    bound = []
    monkeypatch.setattr(executor, "Program", lambda *parts: bound.append(parts) or Program(*parts))
    engine = engine_for("llava", backend="triton")
    for seed, words in enumerate((130, 140)):
        messages = zoo.conversation("picture " * words, zoo.picture(seed))
        reply = engine.chat(messages, max_new_tokens=2)
        assert_agrees(reply, expected(engine, messages, cf.Plain(), 2))
        assert 128 < reply.stats.prefill_tokens < 192
    assert [len(buffers.stream) for *_, buffers in bound] == [192, 1]


def test_triton_step_under_the_transformers_runner_with_sampling(engine_for, device, triton):
    engine, method = engine_for("mllama", backend="triton"), zoo.htdc_for("mllama")
    reply = engine.chat(MESSAGES, method, max_new_tokens=4, do_sample=True, top_k=0, seed=3)
    assert_agrees(
        reply, expected(engine, MESSAGES, method, 4, generator=torch.Generator(device).manual_seed(3))
    )


@pytest.mark.parametrize("family", ["llava", "qwen3_vl"])
def test_prefill_cut_anywhere_gives_the_same_answer(engine_for, monkeypatch, family):
    """Chunks of 7 end inside images, inside shared prefixes and between branches."""
    for budgets in ("CPU_BUDGETS", "GPU_BUDGETS"):
        monkeypatch.setattr(fused, budgets, (Budget(tokens=7, tiles=1),) * 2)
    engine = engine_for(family)
    for reply, method in zip(engine.chat([MESSAGES] * 3, METHODS, max_new_tokens=8), METHODS, strict=True):
        assert_agrees(reply, expected(engine, MESSAGES, method, 8))


class Uncapturable(TorchDispatchMode):
    """Fails on what a CUDA graph cannot hold: a read on the host, an upload, or a shape that data decides."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        dynamic = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
        assert not dynamic and op is not torch.ops.aten.lift_fresh.default, op
        return op(*args, **kwargs or {})


class Replays:
    """Stands in for CUDA graphs: a key's first work is what runs ever after, so a key too coarse shows."""

    def __init__(self):
        self.captured, self.runs = {}, 0

    def run(self, key, work):
        self.runs += 1
        with Uncapturable():
            self.captured.setdefault(key, work)()


def test_decoding_replays_a_few_graphs_and_reads_once_a_pass(engine_for, monkeypatch, triton):
    graphs, reads = Replays(), []
    monkeypatch.setattr(executor, "graphs_for", lambda backend, device: graphs)
    engine, method = (
        engine_for("llava", backend="triton"),
        cf.HTDC(trigger="random", random_rate=0.4, random_seed=1),
    )
    trace = expected(engine, MESSAGES, method, 9, seed=0)

    def counting(read):
        return lambda tensor, *args: reads.append(tensor.shape) or read(tensor, *args)

    def watch(step):
        if not hasattr(watch, "on"):
            watch.on = [
                monkeypatch.setattr(torch.Tensor, n, counting(getattr(torch.Tensor, n)))
                for n in ("tolist", "item")
            ]

    reply = engine.chat(MESSAGES, method, max_new_tokens=9, seed=0, on_step=watch)
    monkeypatch.undo()
    assert_agrees(reply, trace)
    assert reply.steps[0].triggered  # so every branch had started before the count began
    assert len(reads) == reply.stats.forward_passes - 2 == graphs.runs
    assert len(graphs.captured) <= 5 < graphs.runs


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_bfloat16_is_no_less_exact_than_in_transformers(engine_for, device, backend):
    exact = engine_for("qwen3_vl")
    rounded = copy.deepcopy(exact.model).bfloat16()
    reference = copy.deepcopy(rounded).float()
    errors = {"ours": [], "theirs": []}
    for seed in range(12):
        inputs = tokenized(exact.processor, zoo.conversation("Describe this image.", zoo.picture(seed))).to(
            device
        )
        options = {**inputs, "max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
        truth = reference.generate(**options).logits[0]
        for name, model in (("ours", cf.Engine(rounded, backend=backend)), ("theirs", rounded)):
            errors[name].append(model.generate(**options).logits[0] - truth)
    ours, theirs = (torch.cat(values).square().mean().sqrt() for values in errors.values())
    assert 0 < ours <= 1.5 * theirs
