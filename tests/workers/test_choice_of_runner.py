"""What the fused decoder would get wrong goes to the transformers runner, and no change is served stale."""

import copy
import types

import pytest
import torch
import zoo
from agreement import assert_agrees, expected, tokenized
from torch import nn

import contrafuse as cf
from contrafuse.workers import families

MESSAGES = zoo.conversation("What is in the picture?", zoo.picture(0))
HTDC = zoo.htdc_for("llava")


class Adapted(nn.Module):
    """A low-rank adapter that can be switched off without touching a parameter."""

    def __init__(self, base):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.base, self.scale, self.out_features = base, 0.05, base.out_features
        self.down, self.up = (
            nn.Parameter(torch.randn(4, n, generator=generator)) for n in base.weight.shape[::-1]
        )

    def forward(self, x):
        return self.base(x) + self.scale * x @ self.down.T @ self.up


def adapt(model):
    attention = model.get_decoder().layers[1].self_attn
    attention.v_proj = Adapted(attention.v_proj)


def hook(model):
    model.get_decoder().layers[2].mlp.register_forward_hook(lambda module, args, output: -output)


def patch(model):
    mlp = model.get_decoder().layers[0].mlp
    mlp.forward = types.MethodType(lambda self, x: self.down_proj(self.up_proj(x)), mlp)


def rebuild(**fields):
    def change(model):
        config = copy.deepcopy(model.config.text_config)
        config.update(fields)
        rebuilt = type(model.get_decoder())(config).eval()
        rebuilt.load_state_dict(model.get_decoder().state_dict())
        model.model.language_model = rebuilt

    return change


LONG_ROPE = {
    "short_factor": [1.0] * 8,
    "long_factor": [2.0] * 8,
    "factor": 2.0,
    "original_max_position_embeddings": 1024,
}
CHANGES = {
    "Adapted": adapt,
    "forward hook": hook,
    "replaced forward": patch,
    "RoPE": rebuild(rope_parameters={"rope_type": "longrope", "rope_theta": 50.0, **LONG_ROPE}),
    "GELU": rebuild(hidden_act="gelu"),
    "training mode": lambda model: rebuild(attention_dropout=1e-12)(model) or model.train(),
}


def answer(engine):
    inputs = tokenized(engine.processor, MESSAGES)
    ids = engine.generate(**inputs, max_new_tokens=12)
    assert torch.equal(ids, engine.model.generate(**inputs, max_new_tokens=12))
    return ids.tolist()


@pytest.mark.parametrize("reason", CHANGES)
def test_an_altered_model_leaves_the_fused_runner(reason):
    engine = cf.Engine(*zoo.build("llava"))
    before = answer(engine)
    CHANGES[reason](engine.model)
    assert engine.runner == "transformers" and reason in engine.runner_reason
    assert answer(engine) != before or reason == "training mode"
    assert_agrees(engine.chat(MESSAGES, HTDC, max_new_tokens=8), expected(engine, MESSAGES, HTDC, 8))


def test_a_sliding_window_and_an_unknown_field(monkeypatch):
    model, _ = zoo.build("llava")
    model.config.text_config.sliding_window = 4
    model.config.text_config.layer_types = None
    assert "sliding-window" in cf.Engine(model).runner_reason
    monkeypatch.setattr(families, "_KNOWN_FIELDS", families._KNOWN_FIELDS - {"rms_norm_eps"})
    assert "its config sets rms_norm_eps" in cf.Engine(zoo.load("llava")[0]).runner_reason


def test_mixed_dtypes_and_parameters_that_it_cannot_place():
    model, _ = zoo.build("llava")
    model.get_decoder().norm.extra = nn.Parameter(torch.ones(1))
    assert "cannot read norm.extra" in cf.Engine(model).runner_reason
    model.get_decoder().layers[0].half()
    assert "another device or dtype" in cf.Engine(model).runner_reason


def test_the_lens_reads_through_an_adapted_head():
    engine = cf.Engine(*zoo.build("llava"))
    before = engine.chat(MESSAGES, HTDC, max_new_tokens=8)
    merged, head = copy.deepcopy(engine.model), Adapted(engine.model.lm_head)
    engine.model.lm_head = head
    merged.lm_head.weight.data += head.scale * head.up.T @ head.down
    reply = engine.chat(MESSAGES, HTDC, max_new_tokens=8)
    assert_agrees(reply, expected(cf.Engine(merged, engine.processor), MESSAGES, HTDC, 8))
    assert reply.steps != before.steps


def test_switching_an_adapter_in_the_tower_serves_nothing_stale():
    engine = cf.Engine(*zoo.build("llava"))
    projector = engine.model.model.multi_modal_projector
    projector.linear_1 = Adapted(projector.linear_1)
    before = answer(engine)
    projector.linear_1.scale = 1.0
    assert answer(engine) != before


@pytest.mark.parametrize("family", ["llava", "mllama"])
def test_updated_weights_are_noticed(family):
    engine = cf.Engine(*zoo.build(family))
    tower = next(p for name, p in engine.model.named_parameters() if "patch_embedding" in name)
    values = engine.model.get_decoder().layers[0].self_attn.v_proj
    answers = [answer(engine)]
    with torch.no_grad():
        tower.neg_()
    answers.append(answer(engine))
    values.weight = nn.Parameter(-values.weight)
    answers.append(answer(engine))
    tower.data.mul_(-3)
    engine.clear_cache()
    answers.append(answer(engine))
    assert len(set(map(str, answers))) == 4


@pytest.mark.parametrize("family", ["llava", "qwen3_vl", "glm4v", "mllama"])
def test_the_model_is_left_as_it_was_and_not_copied(family):
    model, processor = zoo.build(family)

    def state():
        plain = [{k: v for k, v in vars(m).items() if not k.startswith("_")} for m in model.modules()]
        return str(plain), [id(m) for m in model.modules()], model.config.vision_config._attn_implementation

    before, engine = state(), cf.Engine(model, processor)
    engine.chat(MESSAGES, zoo.htdc_for(family), max_new_tokens=6)
    assert state() == before
    theirs = {p.data_ptr() for p in model.parameters()}
    assert {p.data_ptr() for p in engine._core.scheduler.worker._view.model.parameters()} == theirs


def test_what_is_no_generating_model_is_refused():
    with pytest.raises(cf.InputError, match="LlavaModel is not a decoder-only model"):
        cf.Engine(zoo.load("llava")[0].model)


def test_dynamic_rope_is_fixed_within_the_context_and_so_stays_fused():
    model, processor = zoo.build("llava")
    rebuild(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 50.0})(model)
    engine = cf.Engine(model, processor)
    assert engine.runner == "fused" and answer(engine)
