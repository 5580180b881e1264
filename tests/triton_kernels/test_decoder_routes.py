"""Every route that a GPU may choose for a projection, and the choice itself."""

import pytest
import torch
from decoder_cases import PROJECTIONS, Tensors, assert_accurate, exact, gated, normalized, projected

pytest.importorskip("triton")

import triton

from contrafuse.ops import triton_backend
from contrafuse.triton_kernels.decoder import routes
from contrafuse.triton_kernels.decoder.projection import Finish
from contrafuse.triton_kernels.scratch import scratch

LIBRARY = triton_backend.backend(lambda projection: "library")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def each_route(bind, device):
    """Yields `bind(backend)` on a backend forced to each candidate in turn."""
    offered = []
    bind(
        triton_backend.backend(lambda projection: offered.extend(routes.candidates(projection)) or "library")
    )
    if device.type == "cpu":  # the interpreter ignores stages
        offered = [route if route == "library" else route._replace(stages=1) for route in offered]
    for route in dict.fromkeys(offered or ["library"]):
        yield bind(triton_backend.backend(lambda projection, route=route: route))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("case", PROJECTIONS.values(), ids=PROJECTIONS)
def test_every_route_passes_the_case_table(case, dtype, device):
    make = Tensors(dtype, device)
    stream, norm = make.of(500 * make.noise(case.tokens, case.inputs), torch.float32), make.norm(case.inputs)
    linears = case.linears(make)
    first, up = linears[0], case.linear(make)
    x = make.of(make.noise(case.tokens, case.inputs))
    wide = make.unset(case.tokens, sum(case.outputs), dtype=torch.float32 if case.logits else None)
    inner, residual = (make.unset(case.tokens, case.outputs[0], dtype=d) for d in (dtype, torch.float32))
    stacked = torch.cat([projected(normalized(stream, norm), linear) for linear in linears], dim=1)
    for bind, out, expected in [
        (lambda ops: ops.norm_project(stream, norm, linears, wide), wide, stacked),
        (lambda ops: ops.norm_gate(stream, norm, first, up, inner), inner, gated(stream, norm, first, up)),
        (lambda ops: ops.project_add(x, first, residual), residual, projected(x, first)),
    ]:
        for launch in each_route(bind, device):
            out.fill_(1 if out is residual else torch.nan)
            launch()
            assert_accurate(exact(out) - (1 if out is residual else 0), expected, dtype)
    make.assert_sentinels()


@pytest.mark.parametrize("count", [1, 4])
def test_unaligned_parameters_and_more_than_three_linears(count, device):
    make = Tensors(torch.bfloat16, device)
    stream, norm = make.of(make.noise(2, 64), torch.float32), make.norm(64)
    # Weights cut out of one flat buffer need not start on 16 bytes.
    weight = torch.nn.Parameter(make.of(make.noise(1 + 24 * 64) / 8)[1:].view(24, 64))
    linear = make.linear(24, 64, bias=True)._replace(weight=weight)
    expected = projected(normalized(stream, norm), linear).detach()
    out = make.unset(2, 24 * count)
    for launch in each_route(lambda ops: ops.norm_project(stream, norm, [linear] * count, out), device):
        out.fill_(torch.nan)
        launch()
        assert_accurate(out, expected.repeat(1, count), torch.bfloat16)


def test_the_fastest_route_is_measured_once_on_copies(monkeypatch, device):
    make = Tensors(torch.bfloat16, device)
    x, stream = make.unset(2, 32), make.of(torch.ones(2, 16), torch.float32)
    projection = routes.Projection(x, None, (make.linear(16, 32, bias=False),), Finish.ADD, stream)
    times = iter([30.0, 29.9, 20.0, 19.9, 25.0])  # the fourth leads by less than the margin
    monkeypatch.setattr(routes, "time_cold", lambda launch, device: launch() or next(times))
    monkeypatch.setattr(routes, "_fastest", {})
    seed = torch.get_rng_state()
    assert routes.fastest(projection) == routes.fastest(projection) == routes.candidates(projection)[2]
    assert next(times, None) is None
    assert x.isnan().all() and (stream == 1).all() and torch.equal(seed, torch.get_rng_state())


@pytest.mark.parametrize("fitting", [1, 3])
def test_a_route_that_does_not_fit_is_skipped(fitting, monkeypatch, device):
    make = Tensors(torch.bfloat16, device)
    x, stream = make.unset(2, 32), make.unset(2, 16, dtype=torch.float32)
    projection = routes.Projection(x, None, (make.linear(16, 32, bias=False),), Finish.ADD, stream)
    offered = routes.candidates(projection)
    waiting = iter(offered)

    def time_cold(launch, device):
        if next(waiting) not in offered[-fitting:]:
            raise triton.OutOfResources(81_920, 65_536, "shared memory")
        return 10.0

    monkeypatch.setattr(routes, "time_cold", time_cold)
    monkeypatch.setattr(routes, "_fastest", {})
    assert routes.fastest(projection) == offered[-fitting]


def test_layers_share_scratch_and_decoders_do_not(device):
    make = Tensors(torch.bfloat16, device)
    stream, other = (make.unset(2, 32, dtype=torch.float32) for _ in range(2))
    layers = [LIBRARY.project_add(make.of(torch.ones(2, 8)), make.linear(32, 8, False), stream) for _ in "ab"]
    for layer in layers:
        scratch(stream, "product", (2, 32), torch.bfloat16).fill_(torch.nan)
        layer()
        assert scratch(stream, "product", (2, 32), torch.bfloat16).isfinite().all()
    buffers = [scratch(owner, "product", (2, 32), torch.bfloat16) for owner in (stream, other)]
    assert buffers[0] is not buffers[1]


@needs_gpu
@pytest.mark.parametrize("tokens", [1, 3, 16, 128])
def test_replays_of_every_route_are_identical_at_full_width(tokens, device):
    make = Tensors(torch.bfloat16, device)
    x, linear = make.of(make.noise(tokens, 11008)), make.linear(4096, 11008, bias=False)
    stream, expected = make.unset(tokens, 4096, dtype=torch.float32), projected(x, linear)
    for launch in each_route(lambda ops: ops.project_add(x, linear, stream), device):
        stream.zero_()
        launch()
        first, graph = stream.clone(), torch.cuda.CUDAGraph()
        assert_accurate(first, expected, torch.bfloat16)
        with torch.cuda.graph(graph):
            stream.zero_()
            launch()
        for _ in range(100):
            graph.replay()
            assert torch.equal(stream, first)
