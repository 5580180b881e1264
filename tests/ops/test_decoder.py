"""The decoder's case table on every backend. Each op is bound once and launched on two sets of inputs."""

import dataclasses

import pytest
import torch
from decoder_cases import (
    EDITED_PASSES,
    PASSES,
    PLAIN,
    PROJECTIONS,
    AttendProblem,
    Tensors,
    assert_accurate,
    exact,
    gated,
    normalized,
    projected,
)

from contrafuse.ops.contract import Linear, Norm

INVARIANT_TOO = True
projections = pytest.mark.parametrize("case", PROJECTIONS.values(), ids=PROJECTIONS)


@pytest.fixture(params=["float32", "bfloat16", "float16"])
def tensors(request, backend, place):
    if backend.name == "native" and request.param == "float16":
        pytest.skip("the native decoder ops take float32 and bfloat16")
    return Tensors(getattr(torch, request.param), place)


@projections
def test_norm_project(backend, tensors, case):
    stream, norm = tensors.unset(case.tokens, case.inputs, dtype=torch.float32), tensors.norm(case.inputs)
    linears = case.linears(tensors)
    out = tensors.unset(case.tokens, sum(case.outputs), dtype=torch.float32 if case.logits else None)
    launch = backend.norm_project(stream, norm, linears, out)
    for size in (0.3, 500):
        stream.copy_(size * tensors.noise(*stream.shape))
        expected = torch.cat([projected(normalized(stream, norm), linear) for linear in linears], dim=1)
        before = stream.clone()
        launch()
        assert_accurate(out, expected, case.precision(tensors.dtype))
        assert torch.equal(stream, before)
    tensors.assert_sentinels()


@projections
def test_project_add(backend, tensors, case):
    x, linear = tensors.unset(case.tokens, case.inputs), case.linear(tensors)
    stream = tensors.of(tensors.noise(case.tokens, case.outputs[0]), torch.float32)
    launch = backend.project_add(x, linear, stream)
    for _ in range(2):
        x.copy_(tensors.noise(*x.shape))
        before = exact(stream)
        launch()
        assert_accurate(exact(stream) - before, projected(x, linear), case.precision(tensors.dtype))
    tensors.assert_sentinels()


@projections
def test_norm_gate(backend, tensors, case):
    stream, norm = tensors.unset(case.tokens, case.inputs, dtype=torch.float32), tensors.norm(case.inputs)
    gate, up = case.linear(tensors), case.linear(tensors)
    out = tensors.unset(case.tokens, case.outputs[0])
    launch = backend.norm_gate(stream, norm, gate, up, out)
    for size in (0.3, 500):
        stream.copy_(size * tensors.noise(*stream.shape))
        expected = gated(stream, norm, gate, up)
        launch()
        assert_accurate(out, expected, case.precision(tensors.dtype))
    tensors.assert_sentinels()


@pytest.mark.parametrize("name", ["two-tokens-odd", "prefill-odd", "int8-drafts-odd"])
def test_norm_gate_gelu(backend, tensors, name):
    case = PROJECTIONS[name]
    stream, norm = (
        tensors.of(tensors.noise(case.tokens, case.inputs), torch.float32),
        tensors.norm(case.inputs),
    )
    gate, up, out = case.linear(tensors), case.linear(tensors), tensors.unset(case.tokens, case.outputs[0])
    backend.norm_gate_gelu(stream, norm, gate, up, out)()
    gelu = torch.nn.GELU(approximate="tanh")
    assert_accurate(out, gated(stream, norm, gate, up, gelu), case.precision(tensors.dtype))
    tensors.assert_sentinels()


@pytest.mark.parametrize("shape", [(1, 3), (5, 1100), (200, 67)])
def test_norm_add(backend, tensors, shape):
    update, stream = (tensors.of(tensors.noise(*shape), torch.float32) for _ in range(2))
    norm = tensors.norm(shape[1])
    expected = exact(stream) + normalized(update, norm)
    backend.norm_add(update, norm, stream)()
    assert_accurate(stream, expected, torch.float32)
    assert not update.any()
    tensors.assert_sentinels()


@pytest.mark.parametrize("tokens", [3, 48])
def test_int8_sums_do_not_overflow_and_keep_a_bad_token_to_itself(backend, place, tokens):
    make = Tensors(torch.float32, place)
    linear = make.linear(4, 4100, bias=False, int8=True)
    linear.weight.copy_(torch.tensor([[127], [-128], [1], [0]]))
    x, stream = make.of(torch.full((tokens, 4100), 3e4)), make.of(torch.zeros(tokens, 4))
    x[0], x[1, 7] = 0, torch.nan
    backend.project_add(x, linear, stream)()
    assert (stream[0] == 0).all() and stream[1].isnan().all()
    # Equal inputs all round the same way, so their errors add up.
    assert torch.allclose(exact(stream[2:]), projected(x[2:], linear), rtol=2**-12, atol=0)


def test_norm_gate_saturates(backend, tensors):
    stream, norm = tensors.of(tensors.noise(2, 32), torch.float32), tensors.norm(32)
    gate, up = tensors.linear(64, 32, bias=True), tensors.linear(64, 32, bias=False)
    gate.bias.copy_(torch.tensor([-3000, -100, 100, 3000]).repeat_interleave(16))
    out = tensors.unset(2, 64)
    backend.norm_gate(stream, norm, gate, up, out)()
    assert_accurate(out, gated(stream, norm, gate, up), tensors.dtype)
    assert exact(out)[:, :32].abs().max() < 1e-20


@pytest.mark.parametrize(
    "case",
    [*PASSES.values(), *EDITED_PASSES.values()],
    ids=[*PASSES, *(f"edited-{name}" for name in EDITED_PASSES)],
)
def test_attend(backend, tensors, case):
    problem = AttendProblem(case, tensors)
    launch = problem.bind(backend)
    for _ in range(2):
        problem.draw()
        out, *pools = problem.expected()
        queries = problem.rotated_queries()
        launch()
        assert_accurate(problem.out[: problem.real], out, tensors.dtype)
        if case.edits:
            assert_accurate(problem.qkv[:, : queries.shape[1]], queries, tensors.dtype)
        for actual, expected in zip(map(exact, problem.attention[:2]), pools, strict=True):
            if case.padding:  # any padding token may be the last to write their slot
                actual[:, int(problem.packing.table[0, 0])] = torch.nan
            assert torch.equal(actual.isnan(), expected.isnan())
            assert_accurate(actual.nan_to_num(), expected.nan_to_num(), tensors.dtype)
    tensors.assert_sentinels()


@pytest.mark.parametrize("name", ["own-beside-plain", "shared-prefix", "prefix-written-now", "prefill"])
def test_an_edit_changes_no_bit_of_the_other_branches(backend, place, name):
    edited = EDITED_PASSES[name]
    problem = AttendProblem(edited, Tensors(torch.bfloat16, place))
    problem.draw()
    qkv, plain = problem.qkv.clone(), problem.out.clone()
    backend.attend(qkv, problem.packing, problem.attention, plain)()
    problem.bind(backend)()
    row = 1 + edited.edits.index(PLAIN)
    others = problem.packing.rows == row
    assert torch.equal(problem.out[others], plain[others]) and not torch.equal(problem.out, plain)


@pytest.fixture
def checking(backend):
    if backend.name == "torch":
        pytest.skip("torch checks its own arguments, at launch")
    return backend


def test_binding_names_a_bad_projection_argument(checking, place):
    make = Tensors(torch.bfloat16, place)
    stream, norm, linear = make.unset(2, 8, dtype=torch.float32), make.norm(8), make.linear(6, 8, bias=True)
    out, int8 = make.unset(2, 6), make.linear(6, 8, bias=False, int8=True)
    for message, op, *arguments in [
        ("linears is empty", checking.norm_project, stream, norm, [], out),
        ("stream is torch.bfloat16", checking.norm_project, stream.bfloat16(), norm, [linear], out),
        (r"out has shape \[2, 6\]; give \[2, 12\]", checking.norm_project, stream, norm, [linear] * 2, out),
        ("norm.weight has shape", checking.norm_project, stream, Norm(norm.weight[1:], 0.1), [linear], out),
        ("out is on meta", checking.norm_project, stream, norm, [linear], out.to("meta")),
        ("x has shape", checking.project_add, out[:0], linear, stream),
        ("linear.weight has strides", checking.project_add, out, Linear(linear.weight.T), stream),
        ("linear.weight is torch.float64", checking.project_add, out, Linear(linear.weight.double()), stream),
        ("up.scale must be given for all", checking.norm_gate, stream, norm, int8, linear, out),
        ("linear.weight is torch.int8", checking.project_add, out, int8._replace(scale=None), stream),
        ("gate.scale has shape", checking.norm_gate, stream, norm, int8._replace(scale=out), int8, out),
        ("up.weight has shape", checking.norm_gate, stream, norm, linear, Linear(linear.weight[1:]), out),
        ("gate.bias has shape", checking.norm_gate, stream, norm, Linear(linear.weight, out), linear, out),
    ]:
        with pytest.raises(ValueError, match=message):
            op(*arguments)


def test_binding_names_a_bad_attention_argument(checking, place):
    problem = AttendProblem(PASSES["padding"], Tensors(torch.float32, place))
    qkv, packing, attention, out = problem.qkv, problem.packing, problem.attention, problem.out
    for message, *arguments in [
        ("qkv has shape", qkv[1:], packing, attention, out),
        ("out is 48 wide", qkv, packing, attention, out[:, :48].contiguous()),
        ("packing.rows is", qkv, dataclasses.replace(packing, rows=packing.rows.long()), attention, out),
        ("packing.sin has shape", qkv, dataclasses.replace(packing, sin=packing.sin[1:]), attention, out),
        ("attention.values has shape", qkv, packing, attention._replace(values=attention.values[1:]), out),
        ("k_norm.weight has shape", qkv, packing, attention._replace(k_norm=Norm(out[0], 0.1)), out),
    ]:
        with pytest.raises(ValueError, match=message):
            checking.attend(*arguments)
    edits = problem.edits
    for message, *arguments in [
        ("edits.images has shape", attention, edits._replace(images=edits.images[1:])),
        ("edits.gains is", attention, edits._replace(gains=edits.gains.double())),
        ("an edit needs a positive one", attention._replace(scale=-1.0), edits),
    ]:
        with pytest.raises(ValueError, match=message):
            checking.attend_edited(qkv, packing, *arguments, out)
