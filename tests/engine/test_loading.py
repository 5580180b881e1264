import pytest
import torch
import zoo

import contrafuse as cf
from contrafuse import loading


@pytest.mark.parametrize(("fast", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_a_cpu_gets_the_dtype_that_is_fast_on_it(tmp_path, monkeypatch, fast, dtype):
    model, processor = zoo.build("llava")
    for part in (model.half(), processor):
        part.save_pretrained(tmp_path)
    monkeypatch.setattr(loading, "cpu_has_bfloat16", lambda: fast)
    engine = cf.Engine.from_pretrained(tmp_path, device="cpu")
    assert (engine.model.dtype, engine.backend) == (dtype, "native")
    assert engine.model.get_decoder().rotary_emb.inv_freq.dtype == torch.float32


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), "float16"), ((8, 0), "auto")])
def test_a_gpu_without_bfloat16_gets_float16(monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert loading._fast_dtype(torch.bfloat16, torch.device("cuda")) == dtype


def test_a_loaded_model_has_its_weights_and_can_be_saved_again(tiny_checkpoint, tmp_path):
    cf.Engine.from_pretrained(tiny_checkpoint, device="cpu").model.save_pretrained(tmp_path)
    model = type(zoo.load("idefics3")[0]).from_pretrained(tmp_path)
    torch.testing.assert_close(model.state_dict(), zoo.load("idefics3")[0].state_dict(), atol=0, rtol=0)


def test_loading_arguments_reach_transformers_beside_the_engines_own(tiny_checkpoint):
    arguments = {
        "device_map": "cpu",
        "attn_implementation": "eager",
        "local_files_only": True,
        "max_batch": 2,
    }
    engine = cf.Engine.from_pretrained(tiny_checkpoint, torch_dtype=torch.bfloat16, **arguments)
    assert (engine.model.config._attn_implementation, engine.model.dtype) == ("eager", torch.bfloat16)
    assert engine.runner == "fused" and engine.chat(zoo.conversation("What"), max_new_tokens=2).token_ids
    with pytest.raises(cf.InputError, match="max_bach"):
        cf.Engine.from_pretrained(tiny_checkpoint, max_bach=2)
    with pytest.raises(cf.InputError, match="both device and device_map"):
        cf.Engine.from_pretrained(tiny_checkpoint, device="cpu", device_map="auto")


def test_a_quantised_model_is_loaded_onto_its_device_and_never_moved(tiny_checkpoint, monkeypatch):
    model, asked, config = zoo.build("idefics3")[0], {}, object()
    model.to = None
    load = staticmethod(lambda name, **arguments: asked.update(arguments) or model)
    monkeypatch.setattr(loading.AutoModelForImageTextToText, "from_pretrained", load)
    assert loading.load(tiny_checkpoint, None, "cpu", None, False, quantization_config=config)[0] is model
    assert (asked["quantization_config"], asked["device_map"]) == (config, torch.device("cpu"))
