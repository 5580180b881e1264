"""The kernel benchmark's cases: tiny and run once, or at full size with `--benchmark-enable`."""

import pytest
import torch
from torch._dynamo.exc import Unsupported

from contrafuse.bench import kernel_report, kernels
from contrafuse.bench.kernel_cases import cases
from contrafuse.errors import InputError
from contrafuse.ops import torch_decoder

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# Each side is within 2⁻⁶ of the exact result in bfloat16. The step works in float32.
BOUNDS = dict.fromkeys(kernels.OPS, 2**-5) | {"step": 1e-4}


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        timed = metafunc.config.getoption("benchmark_enable")
        metafunc.parametrize("case", cases(DEVICE, tiny=not timed), ids=lambda c: f"{c.op} {c.name}")
        metafunc.parametrize("variant", kernels.VARIANTS if timed else ["fused"])


def replayed(launch):
    """The launch from a CUDA graph, waited for, since pytest-benchmark reads the host's clock."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch()
    return lambda: (graph.replay(), torch.cuda.synchronize())


@torch.inference_mode()
def test_kernel(benchmark, case, variant):
    launch, problem = kernels.bind(case, variant, DEVICE)
    try:
        assert kernels.disagreement(case, launch, problem) <= BOUNDS[case.op]
    except Unsupported:
        pytest.skip("torch cannot compile this definition whole")
    benchmark.group, benchmark.extra_info["bytes"] = f"{case.op} {case.name}", problem.moved
    benchmark(replayed(launch) if DEVICE.type == "cuda" else launch)


@pytest.mark.parametrize("op", kernels.OPS)
def test_a_launch_that_does_nothing_disagrees(op):
    case = next(case for case in cases(DEVICE, tiny=True) if case.op == op)
    assert kernels.disagreement(case, lambda: None, case.problem(DEVICE)) > 0.3


def test_run_times_three_variants():
    # Tracing is rehearsed; Inductor's code generation would take several seconds a case.
    records = list(kernels.run(DEVICE, tiny=True, ops=["norm_gate"], compiler="eager"))
    assert [record.case for record in records] == [
        f"tiny gate and up, {n}" for n in ("1 row", "2 rows", "64 rows")
    ]
    weights, activations = 2 * (2 * 96 * 64 + 64), 4 * 64 + 2 * 96
    for record, rows in zip(records, (1, 2, 64), strict=True):
        assert record.backend == {"cpu": "native", "cuda": "triton"}[DEVICE.type]
        assert record.error <= BOUNDS["norm_gate"]
        for speed in (record.fused, record.eager, record.compiled):
            moved = 1000 * speed.microseconds * speed.gigabytes_per_second
            assert moved == pytest.approx(weights + rows * activations)


def test_a_definition_that_would_run_eagerly_is_not_timed_as_compiled(monkeypatch):
    definition = torch_decoder.norm_gate

    def broken(*arguments):
        torch._dynamo.graph_break()
        definition(*arguments)

    monkeypatch.setattr(torch_decoder, "norm_gate", broken)
    saved = []
    report = kernel_report.measure(
        DEVICE.type, ["norm_gate"], True, lambda so_far: saved.append(len(so_far.rows))
    )
    assert saved == [1, 2, 3]
    assert [row.compiled for row in report.rows] == [None] * 3
    assert "torch cannot compile norm_gate, tiny gate and up, 1 row: " in str(report)


def test_run_names_an_unknown_op():
    with pytest.raises(InputError, match="unknown op 'rope'; choose from step"):
        list(kernels.run(DEVICE, ops=["rope"]))
