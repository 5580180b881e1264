"""What only the native backend has: threads, raw memory, and the vision tower's ops."""

import gc
import math
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
import torch
from decoder_cases import (
    EDITED_PASSES,
    PASSES,
    AttendProblem,
    BareTensors,
    Pass,
    assert_accurate,
    exact,
    gated,
    normalized,
    projected,
)
from step_cases import CASES

from contrafuse import _cpu
from contrafuse.ops import native
from contrafuse.ops.contract import Linear
from contrafuse.rules import Column, Decision, Hesitation, Lens, Row, Rules

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(params=native.instruction_sets())
def isa(request):
    return request.param


@pytest.fixture(params=native.DTYPES, ids=str)
def tensors(request):
    return BareTensors(request.param, "cpu")


@pytest.fixture(params=[1, 5])
def threads(request, monkeypatch):
    """Five divides no shape here. Only the native ops get them: torch would crawl on fewer cores."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: request.param)


def test_instruction_sets_come_best_first_and_end_with_the_portable_one():
    sets = native.instruction_sets()
    assert sets == [name for name in ("avx512bf16", "avx512", "avx2", "portable") if name in sets]
    assert sets[-1] == "portable"
    with pytest.raises(ValueError, match=r"cannot run 'amx'; choose from .*portable"):
        native.backend("amx")


def test_projections_of_random_shapes(isa, tensors, threads):
    draw, backend = random.Random(0), native.backend(isa)
    shapes = [(1, 40, 5300), (35, 9000, 24), (403, 33, 420)]  # several slabs, depths and blocks of tokens
    shapes += [(draw.randint(1, 70), draw.randint(1, 200), draw.randint(40, 300)) for _ in range(8)]
    for tokens, inputs, outputs in shapes:
        stream, norm = tensors.noise(tokens, inputs), tensors.norm(inputs)
        gate, up, narrow = (tensors.linear(n, inputs, draw.random() < 0.5) for n in (outputs, outputs, 3))
        out = tensors.unset(tokens, outputs)
        backend.norm_gate(stream, norm, gate, up, out)()
        assert_accurate(out, gated(stream, norm, gate, up), tensors.dtype)

        linears, out = [gate, narrow, up], tensors.unset(tokens, 2 * outputs + 3)
        backend.norm_project(stream, norm, linears, out)()
        expected = torch.cat([projected(normalized(stream, norm), linear) for linear in linears], dim=1)
        assert_accurate(out, expected, tensors.dtype)


@pytest.mark.parametrize("edited", [False, True])
def test_attention_of_random_passes(isa, tensors, threads, edited):
    draw = random.Random(0)
    for _ in range(10):
        shared, kv_heads = draw.choice([0, 20, 70, 300]), draw.randint(1, 3)
        spans = [
            (shared + draw.randint(0, 90), draw.choice([1, 1, 1, 2, 5, 40]))
            for _ in range(draw.randint(1, 5))
        ]
        head_dim = draw.choice([2, 16, 34, 64, 72, 96])
        case = Pass(tuple(spans), kv_heads * draw.randint(1, 8), kv_heads, head_dim, shared=shared)
        if edited:
            edits = [(draw.randint(0, fresh), *draw.choices([0, 0.5, -0.3], k=2)) for _, fresh in spans]
            case = replace(case, edits=tuple(edits))
        problem = AttendProblem(case, tensors)
        problem.draw()
        expected, *_ = problem.expected()
        problem.bind(native.backend(isa))()
        assert_accurate(problem.out, expected, tensors.dtype)


@pytest.mark.parametrize(
    ("batch", "heads", "queries", "keys", "head_dim"),
    [(1, 1, 1, 1, 1), (2, 3, 65, 65, 64), (1, 2, 1, 200, 72), (1, 2, 50, 7, 80), (1, 5, 410, 129, 17)],
)
def test_full_attention(isa, tensors, threads, batch, heads, queries, keys, head_dim):
    q = tensors.of(tensors.noise(batch, heads, queries, head_dim))
    k, v = tensors.of(tensors.noise(batch, keys, 2, heads, head_dim)).permute(2, 0, 3, 1, 4)
    expected = (exact(q) @ exact(k).mT * 0.2).softmax(-1) @ exact(v)
    out = native.full_attention(q, k, v, 0.2, isa)
    assert out.shape == (batch, queries, heads, head_dim) and out.dtype == q.dtype and out.is_contiguous()
    assert_accurate(out, expected.transpose(1, 2), tensors.dtype)


@pytest.mark.parametrize("shape", [(48,), (3, 48), (2, 50, 48)])
def test_project(isa, tensors, shape):
    x, linear = tensors.of(tensors.noise(*shape, 2))[..., 0], tensors.linear(70, 48, bias=True)
    out = native.project(x, Linear(*map(torch.nn.Parameter, linear[:2])), isa)
    assert out.shape == (*shape[:-1], 70) and out.dtype == x.dtype
    assert_accurate(out, projected(x, linear), tensors.dtype)


def test_the_tower_ops_name_a_bad_argument():
    x = torch.zeros(1, 2, 3, 4)
    for message, *arguments in [
        ("q has shape", x[0], x, x),
        ("k has shape", x, x[:, :1], x),
        ("k has shape", x, x[:, :, :0], x[:, :, :0]),
        ("v has shape", x, x[:, :, :2], x),
        ("q is torch.float16", x.half(), x.half(), x.half()),
        ("v is torch.bfloat16", x, x, x.bfloat16()),
        ("k has strides", x, x.mT.contiguous().mT, x),
        ("is on meta", x, x.to("meta"), x),
    ]:
        with pytest.raises(ValueError, match=message):
            native.full_attention(*arguments, 1.0)
    with pytest.raises(ValueError, match=r"linear.weight has shape \[4, 3\]; give \[1 or more, 4\]"):
        native.project(x, Linear(torch.zeros(4, 3)))


@pytest.mark.parametrize("case", [PASSES["decode"], PASSES["prefill"], EDITED_PASSES["mean"]])
def test_nan_reaches_the_output(isa, tensors, case):
    """The step reports NaN logits, so no op on the way may hide them."""
    backend, problem = native.backend(isa), AttendProblem(case, tensors)
    problem.draw()
    problem.qkv[-1, 0] = math.nan
    problem.bind(backend)()
    assert problem.out[-1, 0].isnan() and not problem.out[:-1].isnan().any()

    gate, out = tensors.linear(5, 8, bias=True), tensors.unset(1, 5)
    gate.bias[2] = math.nan
    backend.norm_gate(tensors.noise(1, 8), tensors.norm(8), gate, tensors.linear(5, 8, bias=False), out)()
    assert out.isnan().tolist() == [[False, False, True, False, False]]


@pytest.mark.parametrize("value", [-1, 10_000, 2**31 - 1, -(2**31)])
@pytest.mark.parametrize("name", ["rows", "indices", "table"])
def test_an_index_out_of_range_raises_and_writes_nothing(isa, name, value):
    problem = AttendProblem(PASSES["catch-up"], BareTensors(torch.float32, "cpu"))
    launch = native.backend(isa).attend(problem.qkv, problem.packing, problem.attention, problem.out)
    problem.draw()
    indices, keys = getattr(problem.packing, name), problem.attention.keys.nan_to_num()
    before = indices.clone()
    indices[-1] = value
    with pytest.raises(ValueError, match="keep it inside the"):
        launch()
    assert problem.out.isnan().all() and torch.equal(problem.attention.keys.nan_to_num(), keys)

    indices.copy_(before)
    expected, *_ = problem.expected()
    launch()
    assert_accurate(problem.out, expected, torch.float32)


def test_the_step_survives_any_number_in_its_table(isa, threads):
    make = BareTensors(torch.float32, "cpu")
    row = Row(0, ((1, 1.0),), plausible_k=5, trigger=Hesitation((0, 1, 2), trigger_center=-9))
    logits, rules, record = make.noise(2, 50), Rules([row, row], "cpu"), torch.empty(2, 7)
    lens = Lens(make.noise(3, 2, 8), make.noise(50, 8))
    launch = native.backend(isa).step(logits, logits, rules, lens, torch.empty(2, 50), record)
    refused = set()
    for column in range(rules.table.shape[1]):
        before = rules.table.clone()
        for value in (-1, 0, 0.5, 3, 1e30, math.inf, -math.inf, math.nan):
            rules.table[1, column] = value
            try:
                launch()
                assert 0 <= Decision.read(record)[1].token < 50
            except ValueError:
                refused.add(column)
        rules.table.copy_(before)
    layers = range(rules.layers_at, rules.layers_at + 3)
    assert refused == {Column.MAIN, Column.CONTRASTS, Column.LAYERS, len(Column), *layers}


def test_the_module_checks_its_own_operands(isa, monkeypatch):
    """Each array that an op is bound to is replaced by others; the op must refuse them or stay in bounds."""
    bind, calls = _cpu.bind, []
    monkeypatch.setattr(_cpu, "bind", lambda *call: calls.append(call) or bind(*call))
    make, backend = BareTensors(torch.float32, "cpu"), native.backend(isa)
    problem, linear = AttendProblem(PASSES["prefix-written-now"], make), make.linear(6, 8, bias=True)
    problem.draw()
    backend.attend(problem.qkv, problem.packing, problem.attention, problem.out)
    edited = AttendProblem(EDITED_PASSES["prefix-written-now"], make)
    edited.draw()
    edited.bind(backend)
    backend.norm_gate(make.noise(2, 8), make.norm(8), linear, linear, make.unset(2, 6))
    backend.project_add(make.noise(2, 8), linear, make.noise(2, 6))
    backend.project_add(make.noise(2, 8), make.linear(6, 8, bias=True, int8=True), make.noise(2, 6))
    native.full_attention(*make.noise(3, 2, 2, 5, 4), 1.0, isa)
    native.activate(make.noise(3, 5), 1.0, 0.1, isa)
    for step in (CASES["invalid_logits"](), CASES["int8_head"]()):
        outputs = make.unset(len(step.rows), step.main.shape[1]), make.unset(len(step.rows), 7)
        backend.step(step.main, step.others, Rules(step.rows, "cpu"), step.lens, *outputs)

    def spoiled(operands):
        for i, x in enumerate(operands):
            others = list(spoiled(x)) if isinstance(x, tuple) else []
            if isinstance(x, np.ndarray):
                others = [None, x[:0], x[1:].copy(), x[..., 1:].copy(), x[None], x[..., ::-1], x.astype("f8")]
                others += [np.zeros(x.shape, dtype) for dtype in "heib"]
            yield from ((*operands[:i], other, *operands[i + 1 :]) for other in others)

    tried = accepted = 0
    for *head, operands in calls:
        for changed in spoiled(operands):
            tried += 1
            with suppress(ValueError):
                bind(*head, changed)()
                accepted += 1
    # Some stay valid: an absent bias, a shorter table, logits of another dtype.
    assert tried > 300 and accepted < tried / 8


def test_a_launch_keeps_its_memory_and_then_lets_go():
    weight, stream = torch.ones(3, 4), torch.zeros(1, 3)
    launch = native.backend().project_add(torch.ones(1, 4), Linear(weight), stream)
    with pytest.raises(RuntimeError, match="not resizable"):
        weight.untyped_storage().resize_(0)
    storage = weakref.ref(weight.untyped_storage())
    weight.set_()
    gc.collect()
    launch()
    assert stream.tolist() == [[4, 4, 4]]
    del launch
    assert storage() is None


def test_launches_from_several_python_threads_do_not_meet():
    make = BareTensors(torch.bfloat16, "cpu")
    linear = make.linear(96, 128, bias=True)
    inputs = [make.of(make.noise(tokens, 128)) for tokens in (2, 40, 70)] * 10
    expected = [native.project(x, linear) for x in inputs]
    with ThreadPoolExecutor(3) as pool:
        assert all(map(torch.equal, pool.map(lambda x: native.project(x, linear), inputs), expected))
