"""`quantize="int8"`: what is rounded, what is left alone, and that the engine computes the rounded model."""

import gc
import weakref

import pytest
import torch
import zoo
from agreement import assert_agrees, expected, tokenized, uncached_logits

import contrafuse as cf
from contrafuse import loading
from contrafuse.bench import baseline
from contrafuse.datasets.weights import identify
from contrafuse.methods.checkpoint import checkpoint_id
from contrafuse.workers.families import FAMILIES
from contrafuse.workers.int8 import Int8Linear, int8_twin

MESSAGES = zoo.conversation("Describe this image.", zoo.picture())
FUSED = [name for name in zoo.FAMILIES if zoo.BUILDERS[name]()[0].model_type in FAMILIES]


def dense(module):
    return module.weight.double() * module.scale.double()[:, None]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_each_weight_is_within_half_a_step(dtype):
    linear = torch.nn.Linear(300, 6, dtype=dtype)
    noise = torch.randn(6, 300, generator=torch.Generator().manual_seed(0))
    linear.weight.data.copy_(noise * torch.tensor([0, 1e-7, 1e-4, 0.02, 1, 5000])[:, None])
    rounded = Int8Linear(linear)
    assert rounded.weight.dtype == torch.int8 and rounded.scale.dtype == dtype and rounded.bias is linear.bias
    error = (dense(rounded) - linear.weight.double()).abs().amax(1)
    assert (error <= 0.5001 * rounded.scale.double()).all()
    assert (rounded.weight[3:].abs().amax(1) >= 126).all()


def test_a_few_large_columns_of_the_down_projection_cost_the_others_little():
    model, _ = zoo.build("llava")
    mlp = model.get_decoder().layers[0].mlp
    mlp.down_proj.weight.data[:, 0] *= 100
    mlp.up_proj.weight.data[0] /= 100
    x = torch.randn(50, mlp.up_proj.in_features, generator=torch.Generator().manual_seed(0))
    exact, ours = mlp(x), int8_twin(model, tower=False).get_decoder().layers[0].mlp(x)
    mlp.up_proj, mlp.down_proj = Int8Linear(mlp.up_proj), Int8Linear(mlp.down_proj)
    assert (ours - exact).norm() < (mlp(x) - exact).norm() / 2


@pytest.mark.parametrize("family", [name for name in FUSED if "moe" in name])
def test_a_mixture_of_experts_is_refused(family, engine_for):
    with pytest.raises(cf.InputError, match="does not cover mixtures of experts"):
        engine_for(family, quantize="int8")


@pytest.mark.parametrize("family", [name for name in FUSED if "moe" not in name])
def test_every_family_computes_its_rounded_model_which_is_near_the_original(family, engine_for):
    engine = engine_for(family, quantize="int8")
    assert engine.runner == "fused"
    model, prompt = engine.model, tokenized(engine.processor, MESSAGES).to(engine.model.device)
    output = engine.generate(**prompt, max_new_tokens=6, return_dict_in_generate=True, output_logits=True)
    ours, tokens = torch.cat(output.logits), output.replies[0].token_ids
    rounded = uncached_logits(int8_twin(model, tower=model.device.type == "cpu"), prompt, tokens)
    original = uncached_logits(model, prompt, tokens)
    assert (ours - rounded).norm() < 1e-3 * rounded.norm() < (ours - original).norm() < 0.1 * rounded.norm()


@pytest.mark.parametrize(
    "method", [zoo.htdc_for("llava"), cf.VCD(), cf.DeCo(), cf.PAI()], ids=lambda m: m.name
)
def test_methods_equal_the_baseline_on_the_rounded_model(method):
    model, processor = zoo.build("llava")
    engine = cf.Engine(model, processor, backend="torch", quantize="int8")
    rounded, _ = zoo.build("llava")
    for name, module in int8_twin(model, tower=True).named_modules():
        if type(module) is Int8Linear:
            rounded.get_submodule(name).weight.data = dense(module).float()
            rounded.get_submodule(name).bias = module.bias
    trace = baseline.generate(rounded, processor, MESSAGES, method, 10, explain=True)
    assert_agrees(engine.chat(MESSAGES, method, max_new_tokens=10), trace)


def test_a_wrapped_model_is_left_as_it_was_and_its_changes_are_noticed():
    model, processor = zoo.build("idefics3")
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    engine = cf.Engine(model, processor, quantize="int8")
    first = engine.chat(MESSAGES, max_new_tokens=8).token_ids
    assert model.state_dict().keys() == before.keys()
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())
    assert_agrees(
        cf.Engine(model, processor).chat(MESSAGES, max_new_tokens=8),
        expected(engine, MESSAGES, cf.Plain(), 8),
    )

    model.lm_head.weight.data.neg_()
    fresh = cf.Engine(model, processor, quantize="int8").chat(MESSAGES, max_new_tokens=8).token_ids
    assert engine.chat(MESSAGES, max_new_tokens=8).token_ids == fresh != first


def test_from_pretrained_frees_the_originals_and_still_knows_the_checkpoint(tiny_checkpoint, monkeypatch):
    originals, quantized = [], loading.quantized

    def watching(model, device):
        originals.extend(
            weakref.ref(m.weight) for m in model.get_decoder().modules() if type(m) is torch.nn.Linear
        )
        return quantized(model, device)

    monkeypatch.setattr(loading, "quantized", watching)
    engine = cf.Engine.from_pretrained(str(tiny_checkpoint), quantize="int8", dtype="float32", device="cpu")
    gc.collect()
    assert originals and all(original() is None for original in originals)

    whole = cf.Engine.from_pretrained(str(tiny_checkpoint), dtype="float32", device="cpu")
    assert checkpoint_id(engine.model) == checkpoint_id(whole.model)
    assert identify(engine.model, None) != identify(whole.model, None)
    wrapped = cf.Engine(whole.model, whole.processor, quantize="int8")
    ours, theirs = (one.chat(MESSAGES, "htdc", max_new_tokens=8).steps for one in (engine, wrapped))
    assert engine.runner == "fused" and ours == theirs
    with pytest.raises(cf.InputError, match="cannot be saved"):
        engine.model.save_pretrained(tiny_checkpoint / "int8")
    # The model is still one that transformers can run.
    ids = engine.model.generate(**tokenized(engine.processor, MESSAGES), max_new_tokens=4)
    assert ids[0, -4:].tolist() == engine.chat(MESSAGES, max_new_tokens=4).token_ids


def test_what_cannot_be_quantised_is_refused_by_name():
    with pytest.raises(cf.InputError, match="quantize must be one of 'int8' or None, not 'int4'"):
        cf.Engine(*zoo.load("llava"), quantize="int4")
    with pytest.raises(cf.InputError, match="quantize must be one of"):
        cf.Engine.from_pretrained("no/such-model", quantize="int4")
    with pytest.raises(cf.InputError, match="needs the fused decoder, but mllama is not a family"):
        cf.Engine(*zoo.load("mllama"), quantize="int8")
