"""`ModelWatcher` fires once on whatever can change an answer, and never on running the model."""

import copy
import gc
import weakref
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import zoo
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.testing._internal.two_tensor import TwoTensor
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaRotaryEmbedding

import contrafuse as cf
from contrafuse.ops import torch_checksum
from contrafuse.workers import fingerprint
from contrafuse.workers.fingerprint import ModelWatcher


@pytest.fixture
def model(device):
    return copy.deepcopy(zoo.load("llava")[0]).to(device)


def layer(model):
    return model.get_decoder().layers[1]


def weight(model):
    return layer(model).mlp.up_proj.weight


def assert_fires_once(watcher):
    assert [watcher.changed(), watcher.changed()] == [True, False]


def swap(x, i, j):
    x[[i, j]] = x[[j, i]]


def fused_adamw_step(model):
    weight(model).grad = torch.ones_like(weight(model))
    torch.optim.AdamW([weight(model)], fused=True).step()


def load_under_inference_mode(model):
    with torch.inference_mode():
        layer(model).mlp.up_proj.load_state_dict({"weight": weight(model) * 1.01})


def merge_an_adapter(model):
    """As PEFT does it: the module is wrapped, its weight is added to through `.data`, and it is put back."""
    mlp = layer(model).mlp
    mlp.up_proj = nn.Sequential(mlp.up_proj)
    mlp.up_proj[0].weight.data += 1e-3
    mlp.up_proj = mlp.up_proj[0]


CHANGES = {
    "fused AdamW": fused_adamw_step,
    "inference mode": load_under_inference_mode,
    "merged adapter": merge_an_adapter,
    "negated": lambda m: weight(m).data.neg_(),
    "swapped rows": lambda m: swap(weight(m).data, 0, 5),
    "swapped neighbours": lambda m: swap(weight(m).data[3], 0, 1),
    "buffer": lambda m: m.get_decoder().rotary_emb.inv_freq.data.mul_(0.5),
    "new parameter": lambda m: setattr(m.lm_head, "weight", nn.Parameter(m.lm_head.weight.clone())),
    "new bias": lambda m: setattr(m.lm_head, "bias", nn.Parameter(m.lm_head.weight[:, 0].clone())),
    "moved": lambda m: setattr(weight(m), "data", weight(m).data.clone()),
    "transposed": lambda m: layer(m).self_attn.q_proj.weight.detach_().t_(),
    "cast": lambda m: layer(m).half(),
    "to meta": lambda m: layer(m).to("meta"),
    "freed": lambda m: weight(m).untyped_storage().resize_(0),
    "new module": lambda m: setattr(layer(m).mlp, "act_fn", nn.ReLU()),
    "dropped layer": lambda m: m.get_decoder().layers.pop(0),
    "new class": lambda m: setattr(layer(m).mlp.act_fn, "__class__", nn.Tanh),
    "hook": lambda m: layer(m).register_forward_hook(lambda *_: None),
    "pre-hook": lambda m: layer(m).register_forward_pre_hook(lambda *_: None),
    "forward": lambda m: setattr(layer(m).mlp, "forward", lambda x: x),
    "train": lambda m: layer(m).mlp.train(),
    "config": lambda m: setattr(m.config, "vision_feature_layer", [-1]),
    "nested config": lambda m: m.config.text_config.rope_parameters.update(rope_theta=5.0),
    "attention": lambda m: m.set_attn_implementation("eager"),
    "generation config": lambda m: setattr(m.generation_config, "eos_token_id", 3),
    "eps": lambda m: setattr(layer(m).input_layernorm, "variance_epsilon", 0.1),
    "scaling": lambda m: setattr(layer(m).self_attn, "scaling", 0.1),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_fires_once(model, change, dtype):
    watcher = ModelWatcher(model.to(dtype))
    assert not watcher.changed()
    change(model)
    assert_fires_once(watcher)


def test_one_flipped_bit_in_any_tensor_fires(model):
    watcher = ModelWatcher(model)
    for at, tensor in enumerate([*model.parameters(), *model.buffers()]):
        tensor.data.flatten().view(torch.uint8)[-1 - at % 4] ^= 1 << at % 8
        assert watcher.changed()


@pytest.mark.parametrize("register", [register_module_forward_hook, register_module_forward_pre_hook])
def test_a_global_hook_fires_when_it_comes_and_when_it_goes(model, register):
    watcher = ModelWatcher(model)
    with register(lambda *_: None):
        assert_fires_once(watcher)
    assert_fires_once(watcher)


def test_a_patched_class_fires(model, monkeypatch):
    watcher = ModelWatcher(model)
    for kind, name in [(type(layer(model).mlp), "forward"), (type(model.model), "get_image_features")]:
        monkeypatch.setattr(kind, name, lambda *_: None)
        assert_fires_once(watcher)


def test_each_new_forward_fires_although_python_reuses_ids(model):
    watcher = ModelWatcher(model)
    for scale in range(4):
        vars(model).pop("forward", None)
        model.forward = lambda x, scale=scale: scale * x
        assert watcher.changed()


def test_attributes_are_read_inside_containers_and_cycles(model):
    model.extras = extras = {"steer": [torch.zeros(3)], "table": np.zeros(2), "nan": float("nan")}
    extras["cycle"] = (extras, model)
    watcher = ModelWatcher(model)
    assert not watcher.changed()
    for values in (extras["steer"][0], extras["table"]):
        values[1] = 1
        assert_fires_once(watcher)


@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_running_the_model_does_not_fire(family, device):
    model, processor = zoo.build(family)
    watcher, messages = ModelWatcher(model.to(device)), zoo.conversation("Describe it.", zoo.picture(0))
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    ).to(device)
    model.generate(**inputs, max_new_tokens=2, output_hidden_states=True, return_dict_in_generate=True)
    assert not watcher.changed()
    cf.Engine(model, processor).chat(messages, zoo.htdc_for(family), max_new_tokens=2)
    assert not watcher.changed()


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic"},
        {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_frequencies_that_follow_the_length_do_not_fire(rope):
    rope = {"rope_theta": 100.0, "factor": 2.0, **rope}
    rotary = LlamaRotaryEmbedding(LlamaConfig(head_dim=8, max_position_embeddings=16, rope_parameters=rope))
    watcher, first = ModelWatcher(rotary), rotary.inv_freq.clone()
    for length in (40, 4):
        rotary(first, torch.arange(length)[None])
        assert torch.equal(rotary.inv_freq, first) == (length == 4) and not watcher.changed()
    rotary.original_inv_freq.data.mul_(2)
    assert_fires_once(watcher)


@pytest.mark.filterwarnings("ignore:.*quantize_per_tensor")
@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_unusual_tensors_are_read_where_they_have_memory(mode):
    with mode():
        holder, wide, inner = nn.LazyLinear(3), torch.zeros(5, 7), torch.zeros(4)
        quantised = torch.quantize_per_tensor(torch.zeros(9), 0.1, 0, torch.qint8)
        flags, fp8 = torch.zeros(7, dtype=torch.bool), torch.zeros(5, dtype=torch.float8_e4m3fn)
        holder.readable = [wide[1:, ::2].T, TwoTensor(torch.zeros(4), inner), quantised, flags[1:], fp8]
        holder.unreadable = [torch.ones(3, device="meta"), torch.eye(3).to_sparse(), torch.ones(0)]
        holder.unreadable += [torch.eye(3).to_mkldnn()]
        holder.ragged = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
        watcher = ModelWatcher(holder)
        holder.unreadable[0] = torch.ones(3, device="meta")  # as offloading does in every pass
        assert not watcher.changed()
        for tensor in (wide[4, 6], inner[3], quantised[8:], flags[6], fp8[4]):
            tensor.fill_(1)
            assert_fires_once(watcher)


def test_tied_weights_are_read_once_and_all_in_one_launch(device, monkeypatch):
    launches = []

    def checksum(regions):
        launches.append([region.size for region in regions])
        return torch_checksum.checksum(regions)

    monkeypatch.setattr(fingerprint, "checksum_for", lambda device: checksum)
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9), nn.Linear(4, 9, bias=False)).to(device)
    model[1].weight, model[2].weight = model[0].weight, nn.Parameter(model[0].weight.data)
    ModelWatcher(model)
    assert launches == [[9 * 4 * 4, 9 * 4]]


def test_weights_can_be_resized_swapped_and_freed(model):
    watcher = ModelWatcher(model)
    weight(model).untyped_storage().resize_(2 * weight(model).nbytes)
    # An equal copy could land at the address that the resizing has freed, and would then be no change.
    torch.utils.swap_tensors(weight(model), nn.Parameter(weight(model).detach() + 1))
    assert_fires_once(watcher)
    storage = weakref.ref(weight(model).untyped_storage())
    del layer(model).mlp
    gc.collect()
    assert storage() is None
    assert_fires_once(watcher)
