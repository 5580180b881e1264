"""The check behind `backend="auto"` on CUDA, and each step down.

With CUDA, faults are planted in the Triton ops. Without, the native ops stand in for them where a test would
otherwise spend half a minute in the interpreter.
"""

import gc
import logging
import random
import weakref
from dataclasses import replace
from functools import partial

import pytest
import torch
import zoo
from agreement import assert_agrees, assert_nothing_held, expected

import contrafuse as cf
from contrafuse.ops import native, select
from contrafuse.ops.contract import STATIC_TOKENS
from contrafuse.rules import Column, Rules
from contrafuse.workers import executor, fused, ladder, self_check
from contrafuse.workers import select as worker_select

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")  # NumPy, on lanes that are masked

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
MESSAGES = zoo.conversation("What is in the picture?", zoo.picture(0))
METHODS = [cf.TPCD(), zoo.htdc_for("llava"), cf.VCD()]
TRITON, NO_GRAPHS, TORCH = "triton", "triton without graphs", "torch"
OPS = ["norm_project", "attend", "attend_edited", "project_add", "norm_gate"]


class Replays:
    """Stands in for CUDA graphs. A replay sees the `frozen` tensors as they were at its capture."""

    def __init__(self, frozen=lambda program: []):
        self.frozen, self.captured = frozen, {}

    def run(self, key, work):
        if key not in self.captured:
            self.captured[key] = work, [(tensor, tensor.clone()) for tensor in self.frozen(key[0])]
        work, frozen = self.captured[key]
        fresh = [tensor.clone() for tensor, _ in frozen]
        for tensor, stale in frozen:
            tensor.copy_(stale)
        work()
        for (tensor, _), value in zip(frozen, fresh, strict=True):
            tensor.copy_(value)


class Gpu:
    """Makes "auto" choose as on CUDA, and plants faults in what it chooses from."""

    def __init__(self, monkeypatch, device):
        self.monkeypatch, self.device, self.checked = monkeypatch, device, []
        self.backends = self.real = select.backends_for("auto", CUDA, torch.float32, fused=True)[:-1]
        if device.type != "cuda":
            ops = partial(replace, native.backend(), capturable=True, invariant=None)
            self.backends = [ops(name=real.name, graphs=real.graphs) for real in self.real]
            self.plant_graphs(Replays)
        run = self_check.SelfCheck.run
        monkeypatch.setattr(ladder, "_verdicts", {})
        monkeypatch.setattr(select, "_triton_backends", lambda device, dtype: self.backends)
        monkeypatch.setattr(
            worker_select, "backends_for", lambda name, _, *rest: select.backends_for(name, CUDA, *rest)
        )
        monkeypatch.setattr(
            self_check.SelfCheck, "run", lambda check, one: self.checked.append(one.name) or run(check, one)
        )

    def plant_graphs(self, make):
        self.monkeypatch.setattr(
            executor,
            "graphs_for",
            lambda backend, _: make() if backend.capturable and backend.graphs else None,
        )

    def plant(self, op, fault):
        """`fault` takes the launch and the op's arguments, and runs in the launch's place."""

        def bind(sound, *arguments):
            return partial(fault, sound(*arguments), *arguments)

        self.backends = [replace(one, **{op: partial(bind, getattr(one, op))}) for one in self.backends]

    def engine(self, family="llava", dtype=torch.float32, change=lambda model: None, **settings):
        model, processor = zoo.build(family)
        with torch.no_grad():
            change(model)
        return cf.Engine(model.to(self.device, dtype), processor, **settings)


@pytest.fixture
def gpu(monkeypatch, device, engine_for):
    return Gpu(monkeypatch, device)


def raising(error):
    def fault(*arguments):
        raise error

    return fault


def scaled(factor, rows=slice(None), tokens=range(1, 1000)):
    def fault(launch, *arguments):
        launch()
        if len(arguments[-1]) in tokens:
            arguments[-1][rows].mul_(factor)

    return fault


def warnings_in(caplog):
    return [r.getMessage() for r in caplog.records if r.name == "contrafuse" and r.levelno >= logging.WARNING]


def assert_answers(engine):
    for reply, method in zip(engine.chat([MESSAGES] * 3, METHODS, max_new_tokens=6), METHODS, strict=True):
        assert_agrees(reply, expected(engine, MESSAGES, method, 6))


def assert_steps_down(gpu, caplog, backend, reason, **settings):
    engine, second = gpu.engine(**settings), gpu.engine(**settings)
    assert_answers(engine)
    assert engine.backend == second.backend == backend
    (warning,) = warnings_in(caplog)
    assert f"slower backend {backend!r}" in warning and reason in warning and "\n" not in warning


def test_default_backends():
    def names(*arguments, fused=True):
        return [backend.name for backend in select.backends_for(*arguments, fused)]

    assert names("auto", CPU, torch.bfloat16) == ["native"]
    assert names("auto", CPU, torch.float16) == [TORCH]
    assert names("auto", CUDA, torch.float16) == [TRITON, NO_GRAPHS, TORCH]
    assert names("auto", CUDA, torch.float16, fused=False) == [TRITON, TORCH]
    assert names("triton", CUDA, torch.float16) == [TRITON]
    first, second = (select.backends_for("auto", CUDA, torch.float16, True) for _ in range(2))
    assert first == second and [backend.graphs for backend in first[:2]] == [True, False]


@pytest.fixture
def unsaid():
    caches = select._say_torch, select._triton_backends
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


def test_without_the_extension_or_triton(monkeypatch, caplog, unsaid):
    monkeypatch.setattr(select, "find_spec", lambda name: None)
    for device in (CPU, CPU, CUDA, CUDA):
        assert [one.name for one in select.backends_for("auto", device, torch.float32, True)] == [TORCH]
    assert caplog.text.count("without a C++ compiler") == caplog.text.count("triton is not installed") == 1
    with pytest.raises(cf.InputError, match="triton is not installed"):
        select.backends_for("triton", CUDA, torch.float32, True)


def test_a_triton_that_fails_to_import(monkeypatch, caplog, unsaid):
    monkeypatch.setattr(select, "import_module", raising(ImportError("undefined symbol")))
    assert [one.name for one in select.backends_for("auto", CUDA, torch.float32, True)] == [TORCH]
    assert "undefined symbol" in caplog.text


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", ["llava", "qwen2_vl", "qwen3_vl", "mllama"])
def test_sound_kernels_pass(gpu, caplog, family, dtype):
    if dtype == torch.float16 and gpu.device.type != "cuda":
        pytest.skip("the native ops do not take float16")
    engine = gpu.engine(family, dtype)
    assert (engine.backend, gpu.checked, warnings_in(caplog)) == (TRITON, [TRITON], [])
    assert list(ladder._verdicts.values()) == [True]
    if dtype == torch.float32:
        assert_answers(engine)


def test_the_triton_kernels_pass(gpu):
    gpu.backends = gpu.real
    assert gpu.engine("qwen3_vl", torch.float16).backend == TRITON
    assert list(ladder._verdicts.values()) == [True]


@pytest.mark.weights
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_real_weights_pass(gpu, dtype):
    assert cf.Engine.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct", dtype=dtype).backend == TRITON
    assert list(ladder._verdicts.values()) == [True]


def test_weights_that_amplify_a_rounding_raise_no_alarm(gpu):
    """Large q and k biases put attention scores in the thousands. Some q and k then round the other way."""

    def enlarge(model):
        attention = model.get_decoder().layers[0].self_attn
        for projection in (attention.q_proj, attention.k_proj):
            projection.bias.mul_(400)

    def other_rounding(launch, qkv, packing, attention, out):
        exact = packing.cos.clone()
        packing.cos.mul_(1 + 2**-10)
        launch()
        packing.cos.copy_(exact)

    gpu.plant("attend", other_rounding)
    assert gpu.engine("qwen2_vl", torch.bfloat16, enlarge).backend == TRITON


def test_the_callers_global_settings_raise_no_alarm(gpu, request):
    request.addfinalizer(partial(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision()))
    torch.set_float32_matmul_precision("high")
    with torch.autocast(gpu.device.type, torch.bfloat16):
        assert gpu.engine().backend == TRITON


@pytest.mark.parametrize("op", [*OPS, "step"])
def test_an_op_that_raises(gpu, caplog, op):
    gpu.plant(op, raising(RuntimeError("no kernel image\nis available")))
    assert_steps_down(gpu, caplog, TORCH, "RuntimeError: no kernel image is available")
    assert gpu.checked == [TRITON, NO_GRAPHS]


@pytest.mark.parametrize("op", OPS)
def test_an_op_that_is_slightly_wrong(gpu, caplog, op):
    gpu.plant(op, scaled(1.005))
    assert_steps_down(gpu, caplog, TORCH, f"{op} on ")


@pytest.mark.parametrize("op", OPS)
def test_an_op_that_is_slightly_wrong_in_bfloat16(gpu, op):
    gpu.plant(op, scaled(1.04))
    assert gpu.engine(dtype=torch.bfloat16).backend == TORCH


def stray_write(launch, qkv, packing, attention, out):
    launch()
    attention.keys[0, 0].fill_(packing.spans[0].cached + 0.5)


def one_wrong_channel(launch, stream, norm, linears, out):
    launch()
    out[:, -1].zero_()


def without_gain(column):
    def fault(launch, qkv, packing, attention, edits, out):
        kept = edits.gains.clone()
        edits.gains[:, column].zero_()
        launch()
        edits.gains.copy_(kept)

    return fault


FAULTS = {
    "no mean gain": ("attend_edited", without_gain(0)),
    "no own gain": ("attend_edited", without_gain(1)),
    "an edited prefill": ("attend_edited", scaled(1.05, slice(175, 176), range(STATIC_TOKENS + 1, 1000))),
    "an edited step": ("attend_edited", scaled(1.05, tokens=[2])),
    "one token of a prefill": ("attend", scaled(1.05, slice(100, 101), range(STATIC_TOKENS + 1, 1000))),
    "the short span": ("attend", scaled(1.05, slice(-1, None), range(STATIC_TOKENS + 1, 1000))),
    "one-branch steps": ("project_add", scaled(1.05, tokens=[1])),
    "the second branch": ("norm_gate", scaled(1.05, slice(1, 2), [2])),
    "catch-ups": ("norm_project", scaled(1.05, tokens=range(5, 17))),
    "NaN": ("norm_gate", scaled(torch.nan)),
    "no output": ("attend", lambda *arguments: None),
    "a stray write": ("attend", stray_write),
    "one channel": ("norm_project", one_wrong_channel),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_in_one_place(gpu, caplog, name):
    gpu.plant(*FAULTS[name])
    assert gpu.engine().backend == TORCH
    assert f"{FAULTS[name][0]} on " in caplog.text


def ignoring(column, neutral):
    def fault(launch, main, others, rules, *rest):
        kept = rules.table[:, column].clone()
        rules.table[:, column].fill_(neutral)
        launch()
        rules.table[:, column].copy_(kept)

    return fault


def wrong_scores(launch, main, others, rules, lens, scores, record):
    launch()
    if scores is not None:
        scores[:, -1].fill_(0)


WRONG_STEPS = {
    "contrast": ignoring(Column.CONTRASTS, 0),
    "beta": ignoring(Column.LOG_BETA, -torch.inf),
    "top-k": ignoring(Column.PLAUSIBLE_K, 0),
    "lens": ignoring(Column.MOMENTUM, 0.5),
    "scores": wrong_scores,
}


@pytest.mark.parametrize("name", WRONG_STEPS)
def test_a_wrong_step(gpu, caplog, name):
    gpu.plant("step", WRONG_STEPS[name])
    assert_steps_down(gpu, caplog, TORCH, "the step differs")


def test_the_transformers_runner_checks_the_step_alone(gpu, caplog):
    gpu.plant("attend", raising(RuntimeError("it is never used")))
    assert gpu.engine(runner="transformers").backend == TRITON
    gpu.plant("step", WRONG_STEPS["lens"])
    assert_steps_down(gpu, caplog, TORCH, "the step differs", runner="transformers")
    assert gpu.checked == [TRITON, TRITON]


def test_a_head_without_rows_to_read(gpu):
    def wrap(model):
        model.lm_head = torch.nn.Sequential(model.lm_head)

    assert gpu.engine("mllama", change=wrap).backend == TRITON
    assert list(ladder._verdicts.values()) == [True]


class Uncapturing:
    def run(self, key, work):
        work()
        raise RuntimeError("operation not permitted when stream is capturing")


def test_a_capture_that_raises(gpu, caplog):
    gpu.plant_graphs(Uncapturing)
    assert_steps_down(gpu, caplog, NO_GRAPHS, "not permitted when stream is capturing")


def test_without_graphs_no_route_is_timed(monkeypatch, device):
    """Timing a route captures a graph."""
    routes = pytest.importorskip("contrafuse.triton_kernels.decoder.routes")
    taken, bind = [], routes.Projection.bind
    monkeypatch.setattr(routes.Projection, "bind", lambda one, route: taken.append(route) or bind(one, route))
    backend = select.backends_for("auto", CUDA, torch.float32, True)[1]
    monkeypatch.setattr(worker_select, "backends_for", lambda *arguments: [backend])
    model, processor = zoo.build("llava")
    engine, messages = cf.Engine(model.to(device), processor), zoo.conversation("What?")
    assert_agrees(engine.chat(messages, max_new_tokens=1), expected(engine, messages, cf.Plain(), 1))
    assert set(taken) == {"library"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("stale", ["tokens", "rotations", "positions", "branches", "reads", "gains", "rules"])
def test_a_graph_that_replays_stale_inputs(gpu, caplog, stale, dtype):
    tables = []
    load = Rules.load
    gpu.monkeypatch.setattr(Rules, "load", lambda one, rows: tables.append(one.table) or load(one, rows))

    def frozen(program):
        return {
            "tokens": [program._tokens],
            "rotations": [program._slots],
            "positions": [program._packing.indices],
            "branches": [program._packing.rows],
            "reads": [program._reads],
            "gains": [program._edited._gains],
            "rules": tables,
        }[stale]

    gpu.plant_graphs(partial(Replays, frozen))
    if dtype == torch.float32:
        assert_steps_down(gpu, caplog, NO_GRAPHS, "a replayed pass differs")
    else:
        assert gpu.engine(dtype=dtype).backend == NO_GRAPHS


def test_a_device_that_is_left_unusable(gpu, monkeypatch, caplog):
    sticky = raising(RuntimeError("CUDA error: an illegal memory access was encountered"))

    def fault(*arguments):
        monkeypatch.setattr(torch, "rand", sticky)
        sticky()

    gpu.plant("attend", fault)
    with pytest.raises(RuntimeError, match=r'illegal memory access.*unusable.*backend="torch"'):
        gpu.engine()
    assert (gpu.checked, warnings_in(caplog)) == ([TRITON], [])


def test_an_explicit_backend_is_not_checked(gpu):
    assert [gpu.engine(backend=name).backend for name in (TRITON, TORCH)] == [TRITON, TORCH]
    assert gpu.checked == []


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("no room"), RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")]
)
def test_running_out_of_memory_is_no_verdict(gpu, caplog, error):
    errors = [error] * 2
    gpu.plant("attend", lambda launch, *arguments: raising(errors.pop())() if errors else launch())
    assert [gpu.engine().backend for _ in range(2)] == [TORCH, TRITON]
    assert str(error) in caplog.text


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    "weight", ["embed_tokens", "layers.0.self_attn.k_proj", "layers.1.mlp.up_proj", "norm"]
)
def test_a_models_own_nan_is_no_verdict(gpu, caplog, weight, value):
    def spoil(model):
        model.get_decoder().get_submodule(weight).weight[..., 3] = value

    engine = gpu.engine(change=spoil)
    assert (engine.backend, ladder._verdicts, warnings_in(caplog)) == (TRITON, {}, [])
    with pytest.raises(cf.InputError, match="NaN or infinite"):
        engine.chat(MESSAGES, max_new_tokens=2)
    engine.model.load_state_dict(zoo.build("llava")[0].state_dict())
    assert_answers(engine)
    assert list(ladder._verdicts.values()) == [True]


def test_it_runs_once_for_each_shape_and_dtype(gpu):
    engine = gpu.engine()
    with torch.no_grad():
        engine.model.lm_head.weight.mul_(1.5)
    assert_answers(engine)
    assert gpu.engine().backend == TRITON and len(gpu.checked) == 1
    engine.model.bfloat16()
    assert engine.backend == gpu.engine("qwen3_vl").backend == TRITON and len(gpu.checked) == 3


@pytest.mark.parametrize("fails", [False, True])
def test_it_leaves_no_trace(gpu, monkeypatch, request, fails):
    def states():
        cuda = [torch.cuda.get_rng_state().tolist()] if gpu.device.type == "cuda" else []
        return [torch.get_rng_state().tolist(), random.getstate(), *cuda]

    made, make = [], executor.Executor
    monkeypatch.setattr(
        fused, "Executor", lambda *parts: made.append(weakref.ref(one := make(*parts))) or one
    )
    if fails:
        gpu.plant("norm_gate", scaled(2.0, tokens=[1]))
    model, processor = zoo.build("llava")
    model.to(gpu.device)
    before = states()
    request.addfinalizer(gc.enable)
    gc.disable()
    engine = cf.Engine(model, processor)
    assert made and not any(reference() for reference in made)
    assert states() == before and engine.backend == (TORCH if fails else TRITON)
    assert_nothing_held(engine)
    ours, theirs = (
        one.chat(MESSAGES, max_new_tokens=2).stats
        for one in (engine, cf.Engine(model, processor, backend=TORCH))
    )
    assert replace(ours, timings=None) == replace(theirs, timings=None)


def after_the_check(errors):
    """Raises each error once, in passes of a size that the check does not have."""

    def fault(launch, *arguments):
        if errors and len(arguments[-1]) not in (1, 2, 4, 16, 192):
            raise errors.pop()
        launch()

    return fault


def test_a_size_that_fails_to_compile_after_the_check(gpu, caplog):
    gpu.plant("attend", after_the_check([RuntimeError("ptxas failed") for _ in range(2)]))
    engine = gpu.engine()
    assert engine.backend == TRITON
    assert_answers(engine)
    assert engine.backend == gpu.engine().backend == TORCH
    assert ["ptxas failed" in warning for warning in warnings_in(caplog)] == [True, True]
    assert_nothing_held(engine)


def test_a_capture_that_raises_after_the_check(gpu, caplog):
    engine = gpu.engine()
    gpu.plant_graphs(Uncapturing)
    assert_answers(engine)
    assert (engine.backend, len(warnings_in(caplog))) == (NO_GRAPHS, 1)


def test_a_device_that_is_left_unusable_after_the_check(gpu, monkeypatch):
    engine = gpu.engine()
    gpu.plant_graphs(Uncapturing)
    monkeypatch.setattr(torch, "rand", raising(RuntimeError("Offset increment outside graph capture")))
    with pytest.raises(RuntimeError, match='backend="torch"'):
        engine.chat(MESSAGES, max_new_tokens=4)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("no room"), ValueError("keyword_k is 300")])
def test_a_later_fault_that_is_not_the_backends(gpu, error):
    gpu.plant("attend", after_the_check([error]))
    engine = gpu.engine()
    with pytest.raises(type(error)):
        engine.chat(MESSAGES, max_new_tokens=2)
    assert_answers(engine)
    assert engine.backend == TRITON


def test_a_fault_in_a_callers_bias_is_not_the_backends(gpu, caplog):
    class Faulty(cf.Method):
        def plan(self, context):
            return cf.Plan(edit=cf.AttentionEdit((1,), bias=raising(RuntimeError("no such head"))))

    engine = gpu.engine()
    with pytest.raises(cf.InputError, match="raised RuntimeError: no such head"):
        engine.chat(MESSAGES, Faulty(), max_new_tokens=2)
    assert_answers(engine)
    assert (engine.backend, warnings_in(caplog)) == (TRITON, [])


def test_an_explicit_triton_never_steps_down(gpu):
    gpu.plant_graphs(Uncapturing)
    engine = gpu.engine(backend=TRITON)
    with pytest.raises(RuntimeError, match="stream is capturing"):
        engine.chat(zoo.conversation("What?"), max_new_tokens=2)
    assert engine.backend == TRITON
