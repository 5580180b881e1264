import pytest
import torch
import zoo
from agreement import tokenized
from transformers.activations import ACT2FN

import contrafuse as cf
from contrafuse.ops import native
from contrafuse.workers import tower as towers


def accelerated(module):
    return towers.accelerated(module, native.backend().tower)


def counted(monkeypatch, name):
    calls, op = [], getattr(native, name)
    monkeypatch.setattr(native, name, lambda *args, **kwargs: calls.append(1) or op(*args, **kwargs))
    return calls


@pytest.mark.parametrize("padded", [False, True])
@torch.inference_mode()
def test_native_attention_serves_the_copy_alone_and_only_without_a_mask(monkeypatch, padded):
    model, processor = zoo.load("idefics3")
    pixels = tokenized(processor, zoo.conversation("", zoo.picture(0)))["pixel_values"][0]
    mask = torch.ones(len(pixels), 4, 4, dtype=torch.bool)
    mask[:, -1] = not padded
    tower, calls = model.model.vision_model, counted(monkeypatch, "full_attention")
    ours, theirs = (module(pixels, mask).last_hidden_state for module in (accelerated(tower), tower))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    assert len(calls) == (0 if padded else len(tower.encoder.layers))


@pytest.mark.parametrize(
    "family", ["idefics3", "llava", "llava_onevision", "internvl", "qwen2_5_vl", "qwen3_vl"]
)
def test_each_kind_of_tower_gets_the_backends_attention_on_token_major_states(monkeypatch, family):
    calls, norms, norm = counted(monkeypatch, "full_attention"), [], torch.nn.functional.layer_norm
    monkeypatch.setattr(
        torch.nn.functional, "layer_norm", lambda x, *rest: norms.append(x.is_contiguous()) or norm(x, *rest)
    )
    cf.Engine(*zoo.load(family)).chat(zoo.conversation("What?", zoo.picture(0)), max_new_tokens=1)
    assert calls and all(norms)


@pytest.mark.skipif("avx2" not in native.instruction_sets(), reason="needs AVX2")
@torch.inference_mode()
def test_bfloat16_on_avx2_takes_the_native_matmul(monkeypatch):
    monkeypatch.setattr(native, "instruction_sets", lambda: ["avx2"])
    calls, layer = counted(monkeypatch, "project"), torch.nn.Linear(40, 24).bfloat16()
    x = torch.randn(2, 9, 40, generator=torch.Generator().manual_seed(0)).bfloat16()
    torch.testing.assert_close(accelerated(layer)(x), layer(x))
    assert len(calls) == 1


@pytest.mark.parametrize("bias", [False, True])
@torch.inference_mode()
def test_a_float32_linear_takes_any_strides(bias):
    layer = torch.nn.Linear(40, 24, bias=bias)
    x = torch.randn(2, 40, 9, generator=torch.Generator().manual_seed(0)).mT
    for values in (x, x[0], x[0, 0], x[None], x[:, :0]):
        torch.testing.assert_close(accelerated(layer)(values), layer(values))
    layer.bias = torch.nn.Parameter(torch.arange(48.0)[::2])
    torch.testing.assert_close(accelerated(layer)(x), layer(x))


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_vl", "llava", "idefics3"])
def test_a_float32_tower_runs_under_autocast(family):
    model, processor = zoo.load(family)
    inputs = tokenized(processor, zoo.conversation("What is this?", zoo.picture(0)))
    options = {**inputs, "max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    truth = model.generate(**options).logits[0]
    with torch.autocast("cpu"):
        ours, theirs = (one.generate(**options).logits[0] - truth for one in (cf.Engine(model), model))
    assert ours.norm() <= 1.5 * theirs.norm()


@pytest.mark.parametrize("isa", native.instruction_sets())
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["gelu_pytorch_tanh", "quick_gelu"])
def test_a_native_activation_is_the_activation(monkeypatch, name, dtype, isa):
    monkeypatch.setattr(native, "instruction_sets", lambda: [isa])
    activation, calls = ACT2FN[name], counted(monkeypatch, "activate")
    x = (4 * torch.randn(3, 701, 65, generator=torch.Generator().manual_seed(0))).to(dtype).transpose(0, 1)
    x[0, 0, :3] = torch.tensor([torch.nan, 1e30, -1e30])
    for values in (x, x[0, 0, 7], x[:0]):
        expected = activation(values.double()).to(dtype)
        torch.testing.assert_close(accelerated(activation)(values), expected, equal_nan=True)
    assert len(calls) == 3
    assert not accelerated(activation)(torch.tensor([torch.inf, -torch.inf], dtype=dtype)).isfinite().any()


@pytest.mark.parametrize("family", ["idefics3", "qwen3_5", "mllama"])
def test_the_transformers_runner_takes_its_steps_on_the_native_kernel_and_patches_nothing(
    monkeypatch, family
):
    calls, (model, processor) = counted(monkeypatch, "project"), zoo.build(family)
    messages = zoo.conversation("Why?", zoo.picture(0))
    ours, theirs = (
        cf.Engine(model, processor, runner="transformers", backend=b) for b in ("native", "torch")
    )
    expected = theirs.chat(messages, "tpcd", max_new_tokens=6).token_ids
    assert not calls
    assert ours.chat(messages, "tpcd", max_new_tokens=6).token_ids == expected and calls
    assert not any("forward" in vars(module) for module in model.modules())
