"""Attention edits on every backend and on both workers, against each other and against a bare softmax."""

import copy
import inspect
from dataclasses import dataclass
from functools import partial
from typing import Any

import pytest
import torch
import transformers as hf
import zoo
from agreement import assert_nothing_held, tokenized
from torch.utils._python_dispatch import TorchDispatchMode

import contrafuse as cf
from contrafuse.workers import executor, fused
from contrafuse.workers.worker import Budget

MESSAGES = zoo.conversation("What is in the picture?", zoo.picture(0))
TWO_IMAGES = zoo.conversation("Describe this image.", zoo.picture(1), zoo.picture(2))
RUNNERS = pytest.mark.parametrize("runner", ["auto", "transformers"])


@dataclass(frozen=True)
class Edited(cf.Method):
    edit: Any

    def plan(self, context):
        return cf.Plan(edit=self.edit)


def edited(layers=(1, 3), **fields):
    return Edited(cf.AttentionEdit(layers, **fields))


def uneven(scores, layer, step):
    """Depends on the head, the key's place, the layer and the step, so that no mix-up goes unseen."""
    heads, keys = (torch.arange(size, device=scores.device) for size in scores.shape)
    return (heads[:, None] + 2 * keys + layer + 3 * step).sin() + scores.tanh()


CUSTOM = edited((0, 3, 5), mean_gain=0.2, own_gain=0.1, bias=uneven)
LAZY = cf.Combined(cf.Devils(), cf.HTDC(trigger="random", random_rate=0.4, random_seed=1))
METHODS = [cf.Devils(), cf.PAI(), cf.Plain(), CUSTOM, cf.Combined(cf.PAI(alpha=0, beta=0), cf.TPCD()), LAZY]


def ask(engine, messages, method, tokens=6, **options):
    return engine.chat(messages, method, max_new_tokens=tokens, logprobs=3, seed=0, **options)


def assert_same(ours, theirs):
    assert ours.token_ids == theirs.token_ids
    for one, other in zip(ours.steps, theirs.steps, strict=True):
        assert one.top_logprobs == pytest.approx(other.top_logprobs, abs=1e-3)
        for name in one.branch_logprobs.keys() & other.branch_logprobs.keys():
            assert one.branch_logprobs[name] == pytest.approx(other.branch_logprobs[name], abs=1e-3)


@pytest.fixture(scope="module")
def alone(engine_for):
    """Each method's reply from a new engine on the transformers worker."""
    return [ask(engine_for("llava", runner="transformers"), MESSAGES, method) for method in METHODS]


@pytest.mark.parametrize("settings", [{}, {"backend": "torch"}, {"runner": "transformers"}], ids=str)
def test_a_mixed_batch_gives_each_request_its_own_answer(engine_for, alone, settings):
    engine = engine_for("llava", **settings)
    for ours, theirs in zip(ask(engine, [MESSAGES] * len(METHODS), METHODS), alone, strict=True):
        assert_same(ours, theirs)
    assert_nothing_held(engine)


def test_a_mixed_batch_on_triton(engine_for, device):
    """The interpreter is slow, so there it gets fewer requests and tokens."""
    pytest.importorskip("triton")
    methods, tokens = (METHODS, 24) if device.type == "cuda" else (METHODS[:4], 2)
    ours, theirs = (
        ask(engine_for("llava", **settings), [MESSAGES] * len(methods), methods, tokens)
        for settings in ({"backend": "triton"}, {"runner": "transformers"})
    )
    for pair in zip(ours, theirs, strict=True):
        assert_same(*pair)


def test_every_edit_changes_the_answer(engine_for, alone):
    unedited = {0: cf.Plain(), 1: cf.PAI(boost=0), 3: cf.Plain(), 4: cf.TPCD(), 5: LAZY.contrast}
    for at, method in unedited.items():
        assert alone[at].token_ids != ask(engine_for("llava"), MESSAGES, method).token_ids
    assert {step.triggered for step in alone[-1].steps} == {True, False}


@pytest.mark.parametrize("order", [(2, 0, 1, 3, 4, 5), (5, 4, 3, 1, 0, 2)])
def test_plain_and_edited_requests_share_only_the_unedited_prefix(engine_for, alone, order):
    engine = engine_for("llava")
    for at in order:
        reply = ask(engine, MESSAGES, METHODS[at])
        assert_same(reply, alone[at])
        assert at == order[0] or reply.stats.reused_tokens > 16


def test_a_longer_prompt_reuses_no_edited_token(engine_for):
    def prefilled(text):
        return [*MESSAGES, {"role": "assistant", "content": [{"type": "text", "text": text}]}]

    engine = engine_for("llava")
    ask(engine, prefilled("The picture"), cf.Devils(alpha=2))
    longer = prefilled("The picture is in the image")
    assert_same(ask(engine, longer, "plain"), ask(engine_for("llava"), longer, "plain"))


@pytest.mark.parametrize("family", ["idefics3", "qwen2_vl", "qwen3_vl", "llava_onevision"])
def test_the_workers_agree_on_two_images_however_the_prompt_is_cut(engine_for, monkeypatch, family):
    for budgets in ("CPU_BUDGETS", "GPU_BUDGETS"):
        monkeypatch.setattr(fused, budgets, (Budget(tokens=7, tiles=1),) * 2)
    ours, theirs = (
        ask(engine_for(family, runner=runner), [TWO_IMAGES, MESSAGES, TWO_IMAGES], [LAZY, cf.PAI(), CUSTOM])
        for runner in ("auto", "transformers")
    )
    for pair in zip(ours, theirs, strict=True):
        assert_same(*pair)


@pytest.mark.parametrize("method", [cf.Devils(), CUSTOM], ids=["devils", "custom"])
def test_the_workers_agree_on_beams_and_on_candidates(engine_for, method):
    engines = [engine_for("llava", runner=runner) for runner in ("auto", "transformers")]
    ours, theirs = (ask(engine, MESSAGES, method, num_beams=3) for engine in engines)
    assert_same(ours, theirs)
    assert ours.token_ids != ask(engines[0], MESSAGES, "plain", num_beams=3).token_ids
    with pytest.warns(match="the model gives the candidates"):
        ours, theirs, plain = (
            engine.choose(MESSAGES, ["a red picture", "the time is 3"], method=one).scores
            for engine, one in zip([*engines, engines[0]], [method, method, "plain"], strict=True)
        )
    assert ours == pytest.approx(theirs, abs=1e-3) and ours != pytest.approx(plain, abs=1e-3)


def test_a_long_answer_that_is_computed_again_goes_on_as_before(engine_for):
    """Clearing the cache turns over 128 edited tokens into one catch-up."""
    for method in (cf.Devils(), CUSTOM):
        engine, options = engine_for("llava"), {"max_new_tokens": 140, "min_new_tokens": 140, "logprobs": 3}
        stream = engine.stream(
            [
                cf.Task(MESSAGES, method, options={"max_new_tokens": 135, "min_new_tokens": 135}),
                cf.Task(MESSAGES, method, options=options),
            ]
        )
        next(stream)
        engine.clear_cache()
        assert_same(next(stream)[1], engine.chat(MESSAGES, method, **options))


@pytest.mark.parametrize("settings", [{}, {"backend": "torch"}, {"runner": "transformers"}], ids=str)
def test_a_warm_cache_gives_the_cold_ones_bits(device, settings):
    model, processor = zoo.build("idefics3")
    engine = cf.Engine(model.to(device, torch.bfloat16), processor, **settings)
    for method in METHODS:
        engine.clear_cache()
        cold = ask(engine, MESSAGES, method).steps
        assert ask(engine, MESSAGES, method).steps == cold
        if engine.backend == "native":  # Only its prefill ignores how much of a prompt is reused.
            engine.clear_cache()
            ask(engine, MESSAGES, "plain")
            assert ask(engine, MESSAGES, method).steps == cold


def bare_attention(edit, images, start, module, q, k, v, mask, scaling, softcap=None, **options):
    """The definition, a query at a time, over a whole sequence."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    scores = (q @ k.mT * scaling)[0]
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    window = options.get("sliding_window") or len(images)
    for at in range(start, len(images)) if module.layer_idx in edit.layers else ():
        if keys := [j for j in range(at + 1) if images[j] and at - j < window]:
            e = scores[:, at, keys]
            built_in = edit.mean_gain * e.abs().mean(0) + edit.own_gain * e.abs()
            scores[:, at, keys] += built_in + edit.bias(e, module.layer_idx, at - start + 1)
    return ((scores + mask).softmax(-1) @ v).transpose(1, 2), None


def soft_capped():
    """LLaVA around Gemma 2, with a window that the image leaves during the answer."""
    model, processor = zoo.build("llava")
    names = (
        "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    )
    config = copy.deepcopy(model.config)
    config.text_config = hf.Gemma2Config(
        **{name: getattr(config.text_config, name) for name in names.split()},
        head_dim=16,
        query_pre_attn_scalar=12,
        attn_logit_softcapping=1.5,
        sliding_window=24,
    )
    capped = hf.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    zoo.randomise(capped, silent_tokens=list(processor.tokenizer.added_tokens_decoder))
    capped.generation_config = model.generation_config
    return capped, processor


@pytest.mark.parametrize(
    ("family", "attention"),
    [
        *((family, name) for family in ("llava", "gemma3", "qwen3_5") for name in ("sdpa", "eager")),
        ("glm4v_moe", "sdpa"),
        ("soft-capped", "eager"),
    ],
)
def test_the_transformers_worker_equals_the_definition(monkeypatch, family, attention):
    model, processor = soft_capped() if family == "soft-capped" else zoo.build(family)
    model.set_attn_implementation(attention)
    messages, modules = zoo.conversation("What?", zoo.picture(0)), list(model.modules())
    method = edited(tuple(range(6)), mean_gain=0.4, own_gain=0.3, bias=uneven)
    engine = cf.Engine(model, processor, runner="transformers")
    plain = ask(engine, messages, "plain", 10)
    reply = ask(engine, messages, method, 10)
    assert reply.token_ids != plain.token_ids and ask(engine, messages, "plain", 10).steps == plain.steps
    assert list(model.modules()) == modules
    assert model.config.get_text_config()._attn_implementation == attention

    inputs = dict(tokenized(processor, messages))
    start, answer = inputs["input_ids"].shape[1] - 1, torch.tensor([reply.token_ids[:-1]])
    for name in inputs.keys() & {"attention_mask", "token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.cat([inputs[name], inputs[name][:, -1:].expand_as(answer)], dim=1)
    inputs["input_ids"] = torch.cat([inputs["input_ids"], answer], dim=1)
    images = (inputs["input_ids"][0] == model.config.image_token_id).tolist()
    model.set_attn_implementation({"text_config": "eager", "vision_config": "sdpa"})
    source = inspect.getmodule(model.get_decoder())
    monkeypatch.setattr(
        source, "eager_attention_forward", partial(bare_attention, method.edit, images, start)
    )
    with torch.no_grad():
        expected = model(**inputs).logits[0, start:].log_softmax(-1)
    for step, row in zip(reply.steps, expected, strict=True):
        assert list(step.top_logprobs.values()) == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)


def test_a_catch_up_across_a_sliding_window_equals_single_steps(engine_for):
    engine, messages = engine_for("gemma3"), zoo.conversation("What?", zoo.picture(0))
    probe = cf.Contrast(cf.Variant("other", query="Who?"), 1.0)

    @dataclass(frozen=True)
    class Probed(cf.Method):
        ride_along: bool

        def plan(self, context):
            lazy = LAZY.contrast.plan(context).trigger
            edit = cf.AttentionEdit((0, 1, 2), 0.5, bias=uneven)
            return cf.Plan((probe,), trigger=lazy, ride_along=self.ride_along, edit=edit)

    assert_same(*(ask(engine, messages, Probed(along), 12) for along in (False, True)))


@RUNNERS
def test_a_bias_sees_each_edited_layer_and_step_once(engine_for, runner):
    calls = []

    def watch(scores, layer, step):
        calls.append((step, layer, scores.shape, scores.dtype))
        scores.zero_()  # The function's own copy, so this must do no harm.
        return 0

    engine = engine_for("llava", runner=runner)
    assert_same(ask(engine, MESSAGES, edited(bias=watch), 3), ask(engine, MESSAGES, "plain", 3))
    assert calls == [(step, layer, (4, 16), torch.float32) for step in (1, 2, 3) for layer in (1, 3)]
    ask(engine, zoo.conversation("What time is it?"), edited(bias=watch), 3)
    assert len(calls) == 6


@RUNNERS
def test_a_bias_may_hide_the_image(engine_for, runner):
    hidden = edited(tuple(range(6)), bias=lambda scores, layer, step: -torch.inf)
    faint = edited(tuple(range(6)), bias=lambda scores, layer, step: torch.tensor([-1e4]))
    engine = engine_for("llava", runner=runner)
    assert_same(ask(engine, MESSAGES, hidden), ask(engine, MESSAGES, faint))


FAULTS = {
    r"returned the shape \[16, 4\]; .* here \[4, 16\]": lambda scores: scores.T,
    r"returned the shape \[1, 4, 16\]": lambda scores: scores[None],
    "returned NoneType": lambda scores: None,
    "returned NaN": lambda scores: scores * torch.nan,
    "raised IndexError": lambda scores: scores[9],
}


@RUNNERS
@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_bias_fails_only_its_own_request(engine_for, alone, runner, message):
    engine = engine_for("llava", runner=runner)
    faulty = edited(bias=lambda scores, layer, step: FAULTS[message](scores) if step == 3 else 0)
    options = {"max_new_tokens": 6, "logprobs": 3}
    handles = [engine.submit(cf.Task(MESSAGES, one, options=options)) for one in (cf.PAI(), faulty, CUSTOM)]
    with pytest.raises(cf.InputError, match=f"bias, in layer 1 at step 3, {message}"):
        handles[1].result()
    assert_same(handles[0].result(), alone[1])
    assert_same(handles[2].result(), alone[3])


def replace_forward(module):
    stock = module.forward
    module.forward = lambda *arguments, **options: stock(*arguments, **options)


def use_flex(model):
    model.config.text_config._attn_implementation = "flex_attention"


@pytest.mark.parametrize(
    ("family", "change", "layers", "message"),
    [
        ("mllama", None, (0, 2), "mllama model, because its images are not among the keys"),
        ("qwen3_5", None, (0, 2), r"layers \[0, 2\] have no softmax attention; edit some of \[1, 3, 5\]"),
        ("gemma3", use_flex, (1,), "its attention is 'flex_attention'; load it with"),
        ("llava", lambda model: replace_forward(model.get_decoder()), (1,), "layer 1 .* replaced forward"),
        ("llava", lambda model: replace_forward(model.get_decoder().layers[3]), (1, 3), "layer 3 bypasses"),
        ("llava", lambda model: replace_forward(model.get_decoder().layers[1].self_attn), (1,), "layer 1 by"),
    ],
)
def test_an_edit_that_cannot_apply_is_refused(family, change, layers, message):
    model, processor = zoo.build(family)
    if change:
        change(model)
    engine = cf.Engine(model, processor, runner="transformers")
    with pytest.raises(cf.InputError, match=message):
        ask(engine, MESSAGES, edited(layers, mean_gain=0.5))
    assert_nothing_held(engine)


def test_an_edit_keeps_the_users_hooks_and_the_layer_taps(engine_for):
    model, processor = zoo.build("llava")
    calls, method = [], cf.Combined(cf.Devils(), zoo.htdc_for("llava"))
    model.get_decoder().layers[1].self_attn.register_forward_hook(lambda *arguments: calls.append(1))
    reply = ask(cf.Engine(model, processor), MESSAGES, method)
    assert_same(reply, ask(engine_for("llava"), MESSAGES, method))
    assert len(calls) == reply.stats.forward_passes


class Replays(TorchDispatchMode):
    """Stands in for CUDA graphs: a key's first work runs ever after, and may not read or upload anything."""

    def __init__(self):
        super().__init__()
        self.captured, self.runs = {}, 0

    def run(self, key, work):
        self.runs += 1
        with self:
            self.captured.setdefault(key, work)()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        dynamic = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
        assert not dynamic and op is not torch.ops.aten.lift_fresh.default, op
        return op(*args, **kwargs or {})


def test_graphs_go_by_the_edited_layers_and_hold_no_bias_function(engine_for, monkeypatch):
    pytest.importorskip("triton")
    graphs, reference = Replays(), engine_for("llava", runner="transformers")
    monkeypatch.setattr(executor, "graphs_for", lambda backend, device: graphs)
    engine, counts = engine_for("llava", backend="triton"), []
    for method in (edited(mean_gain=0.5), edited(own_gain=1), edited((2,), own_gain=1), cf.Plain(), CUSTOM):
        assert_same(ask(engine, MESSAGES, method, 2), ask(reference, MESSAGES, method, 2))
        counts.append((len(graphs.captured), graphs.runs))
    assert counts == [(1, 1), (1, 3), (2, 5), (3, 7), (3, 7)]
