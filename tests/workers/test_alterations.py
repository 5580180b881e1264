"""What transformers does to a model by default keeps the fused runner. A user's code loses it."""

import copy
import types

import huggingface_hub
import pytest
import torch
import zoo
from agreement import assert_agrees, expected, tokenized
from stand_in_kernels import write_cached_kernel, write_kernel
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface, AutoModelForImageTextToText
from transformers.integrations import hub_kernels
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.utils import is_kernels_available

import contrafuse as cf
from contrafuse.workers.alterations import alteration

MESSAGES = zoo.conversation("What is in the picture?", zoo.picture(0))
REPLACED = ("RMSNorm", "SiLU", "GeLU", "GeluTanh", "QuickGELU", "rotary_pos_emb")


def assert_generates_as_transformers(engine):
    inputs = tokenized(engine.processor, MESSAGES)
    assert torch.equal(
        engine.generate(**inputs, max_new_tokens=6), engine.model.generate(**inputs, max_new_tokens=6)
    )


def assert_reuses_the_image(engine):
    engine.clear_cache()
    passes = [engine.chat(MESSAGES, max_new_tokens=2).stats.vision_passes for _ in range(2)]
    assert passes == [1, 0]


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "contrafuse"]


@pytest.fixture(scope="module")
def hub_cache(tmp_path_factory):
    if not is_kernels_available():
        pytest.skip("needs the kernels package")
    cache, mapping = tmp_path_factory.mktemp("kernels"), hub_kernels.get_kernel_mapping_transformers()
    for source in {(r._repo_id, r._version) for name in REPLACED for r in tree_leaves(mapping[name]["cuda"])}:
        write_cached_kernel(cache, *source)
    write_cached_kernel(cache, "someone/layers", 1)
    write_cached_kernel(cache, "kernels-community/liger-kernels", 1)
    return cache


@pytest.fixture
def kernels(hub_cache, monkeypatch):
    """The real package, offline, on a machine that claims to have an H100."""
    import kernels

    monkeypatch.setenv("KERNELS_CACHE", str(hub_cache))
    monkeypatch.setenv("XDG_CACHE_HOME", str(hub_cache))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
    monkeypatch.setattr("kernels._internals.layer.layer._CACHED_LAYER", {})
    with kernels.use_kernel_mapping({}):
        yield kernels


def kernelized(family):
    """As `from_pretrained(device_map="cuda")` leaves it, but with the weights on the CPU."""
    model, processor = zoo.build(family)
    model.set_use_kernels(True, device_map={"": "cuda"})
    return model, processor


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        ("llava", "auto"),
        ("idefics3", "auto"),
        ("internvl", "auto"),
        ("qwen2_5_vl", "auto"),
        ("qwen3_vl", "torch"),
    ],
)
def test_stock_hub_kernels_keep_the_fused_runner_and_the_caches(family, backend, kernels, caplog):
    engine = cf.Engine(*kernelized(family), backend=backend)
    replaced = kernels.get_kernelized_layers(engine.model)
    assert replaced.funcs and {"input_layernorm", "act_fn"} <= {n.rpartition(".")[2] for n in replaced.layers}
    assert engine.runner == "fused" and not warnings_in(caplog)
    assert_generates_as_transformers(engine)
    htdc = zoo.htdc_for(family)
    assert_agrees(engine.chat(MESSAGES, htdc, max_new_tokens=4), expected(engine, MESSAGES, htdc, 4))
    assert_reuses_the_image(engine)
    assert kernels.get_kernelized_layers(engine.model) == replaced
    assert alteration(copy.deepcopy(engine.model)) is None


def test_the_transformers_runner_runs_stock_hub_kernels_and_keeps_its_cache(kernels):
    engine = cf.Engine(*kernelized("llava"), runner="transformers")
    calls = engine.model.get_decoder().norm.forward.__func__.__globals__["calls"]
    calls.clear()
    assert_reuses_the_image(engine)
    assert "norm" in calls
    assert_generates_as_transformers(engine)


@pytest.mark.parametrize(
    ("layer", "repo_id", "name", "version", "reason"),
    [
        ("RMSNorm", "someone/layers", "LigerRMSNorm", 1, "layernorm has a replaced forward"),
        ("RMSNorm", "kernels-community/liger-kernels", "LigerRMSNorm", 1, "layernorm has a replaced forward"),
        ("SiLU", "kernels-community/activation", "Gelu", None, "act_fn has a replaced forward"),
        ("rotary_pos_emb", "someone/layers", "apply_rotary_transformers", 1, "self_attn has a replaced"),
    ],
    ids=["another repository", "another version", "another stock layer", "a function"],
)
def test_a_users_kernel_mapping_is_an_alteration(layer, repo_id, name, version, reason, kernels):
    model, processor = kernelized("llava")
    version = version or tree_leaves(hub_kernels.get_kernel_mapping_transformers()[layer])[0]._version
    own = kernels.LayerRepository(repo_id, layer_name=name, version=version)
    with kernels.use_kernel_mapping({layer: {"cuda": own}}):
        kernels.kernelize(model, mode=kernels.Mode.INFERENCE, device="cuda")
    engine = cf.Engine(model, processor)
    assert engine.runner == "transformers" and reason in engine.runner_reason
    assert_generates_as_transformers(engine)


def test_a_local_folder_in_a_stock_repositorys_place_is_an_alteration(kernels, tmp_path, monkeypatch):
    monkeypatch.setenv("LOCAL_KERNELS", f"kernels-community/liger-kernels={write_kernel(tmp_path, 'local')}")
    assert "layernorm has a replaced forward" in alteration(kernelized("llava")[0])


def test_a_forward_that_replaces_a_stock_kernel_is_an_alteration(kernels):
    model, _ = kernelized("llava")
    text = model.get_decoder()
    for forward in (types.MethodType(lambda self, x: x, text.norm), text.layers[0].input_layernorm.forward):
        text.norm.forward = forward
        assert "norm has a replaced forward" in alteration(model)


def test_a_forward_that_was_put_back_is_no_alteration():
    model, _ = zoo.build("llava")
    model.lm_head.forward = model.lm_head.forward
    assert alteration(model) is None


@pytest.mark.parametrize("register", [register_module_forward_hook, register_module_forward_pre_hook])
def test_a_global_hook_is_an_alteration(register):
    model, processor = zoo.load("llava")
    mlp = model.get_decoder().layers[2].mlp
    with register(lambda module, args, *output: -(output or args)[0] if module is mlp else None):
        engine = cf.Engine(model, processor)
        assert "global forward hook" in engine.runner_reason
        assert_generates_as_transformers(engine)
    assert alteration(model) is None


def test_a_custom_attention_function_is_an_alteration(monkeypatch):
    def doubled(module, q, k, v, *args, **options):
        return sdpa_attention_forward(module, q, k, 2 * v, *args, **options)

    monkeypatch.setitem(AttentionInterface._global_mapping, "doubled", doubled)
    model, processor = zoo.build("llava")
    model.set_attn_implementation("eager")
    assert alteration(model) is None
    model.set_attn_implementation({"text_config": "doubled"})
    engine = cf.Engine(model, processor)
    assert "custom attention 'doubled'" in engine.runner_reason
    assert_generates_as_transformers(engine)


def test_a_fallback_is_announced_once_for_each_reason(caplog):
    model, processor = zoo.build("llava")
    with model.lm_head.register_forward_hook(lambda *_: None):
        for _ in range(2):
            cf.Engine(model, processor).chat(MESSAGES, max_new_tokens=2)
    assert cf.Engine(model).runner == "fused"
    model.get_decoder().layers[0].half()
    cf.Engine(model)
    hooked, mixed = warnings_in(caplog)
    assert (
        hooked
        == "this llava model runs on the slower transformers runner, because lm_head has a forward hook"
    )
    assert "another device or dtype" in mixed


def test_nothing_is_announced_where_the_fused_runner_was_not_expected(caplog):
    model, _ = zoo.build("llava")
    model.lm_head.register_forward_hook(lambda *_: None)
    engines = cf.Engine(model, runner="transformers"), cf.Engine(zoo.load("mllama")[0])
    assert {engine.runner for engine in engines} == {"transformers"} and not warnings_in(caplog)


@pytest.fixture
def accelerate():
    return pytest.importorskip("accelerate")


def test_a_device_map_of_one_device_keeps_the_fused_runner(accelerate, tiny_checkpoint):
    model = AutoModelForImageTextToText.from_pretrained(tiny_checkpoint, device_map="cpu")
    assert cf.Engine(model).runner == "fused"


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_so_do_accelerates_hooks_on_one_device(family, accelerate):
    model, processor = zoo.build(family)
    accelerate.dispatch_model(model, {"": "cpu"}, force_hooks=True)
    assert hasattr(model, "_hf_hook") and hasattr(model.lm_head, "_hf_hook")
    engine = cf.Engine(model, processor)
    assert engine.runner == "fused"
    assert_generates_as_transformers(engine)
    assert_reuses_the_image(engine)


def test_accelerates_hooks_hide_nothing(accelerate, kernels):
    model, _ = kernelized("llava")
    accelerate.dispatch_model(model, {"": "cpu"}, force_hooks=True)
    assert alteration(model) is None
    head, hooks = model.lm_head, accelerate.hooks
    hooks.add_hook_to_module(head, hooks.ModelHook())
    assert alteration(model) == "lm_head has the accelerate hook ModelHook"
    hooks.add_hook_to_module(head, hooks.AlignDevicesHook())
    head._old_forward = lambda x: x
    assert alteration(model) == "lm_head has a replaced forward"
    hooks.add_hook_to_module(head, hooks.AlignDevicesHook("meta"))
    assert alteration(model) == "lm_head is part of a device_map over several devices"


def test_an_offloaded_model_runs_on_the_transformers_runner(accelerate, tmp_path):
    model, processor = zoo.build("llava")
    accelerate.dispatch_model(model, {"model": "cpu", "lm_head": "disk"}, offload_dir=tmp_path)
    engine = cf.Engine(model, processor)
    assert "lm_head is offloaded" in engine.runner_reason
    assert_generates_as_transformers(engine)
