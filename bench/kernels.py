"""Each fused op beside its torch definition, eager and under `torch.compile`.

All three meet a cold cache. On CUDA all three are replayed from a CUDA graph, so the eager definition pays
for its kernels and not for Python.
"""

import statistics
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal, get_args

import torch
from torch._dynamo.exc import TorchDynamoException

from contrafuse.errors import InputError
from contrafuse.ops import torch_decoder, torch_step
from contrafuse.ops.contract import Backend, Launch
from contrafuse.triton_kernels.decoder.timing import time_cold

from .kernel_cases import Case, Problem, cases

Variant = Literal["fused", "eager", "compiled"]
VARIANTS: tuple[Variant, ...] = get_args(Variant)
OPS = ("step", "norm_project", "attend", "project_add", "norm_gate")

_CPU_CACHE_BYTES = 256 * 2**20
"""Reading this much evicts the last-level cache that one process can use on current processors."""


@dataclass(frozen=True)
class Speed:
    microseconds: float
    gigabytes_per_second: float
    """Counts the bytes that the op must move, not those that this variant moved."""


@dataclass(frozen=True)
class KernelTiming:
    op: str
    case: str
    backend: str
    fused: Speed
    eager: Speed
    compiled: Speed | None
    why_not_compiled: str | None
    error: float
    """The fused op's largest difference from the eager definition, over the definition's largest value."""


def run(
    device: torch.device, *, tiny: bool = False, ops: Collection[str] = OPS, compiler: str = "inductor"
) -> Iterator[KernelTiming]:
    """Yields each case as it is timed, in bfloat16. `tiny` is a rehearsal, whose figures mean nothing."""
    if unknown := [op for op in ops if op not in OPS]:
        raise InputError(f"unknown op {unknown[0]!r}; choose from {', '.join(OPS)}")
    for case in cases(device, tiny):
        if case.op in ops:
            yield _time_case(case, device, 3 if tiny else 25, compiler)


def fused_backend(device: torch.device) -> Backend:
    """Imported on demand: a machine may lack Triton, or the C++ module."""
    if device.type == "cuda":
        from contrafuse.ops.triton_backend import BACKEND

        return BACKEND
    from contrafuse.ops import native

    return native.backend()


def bind(
    case: Case, variant: Variant, device: torch.device, compiler: str = "inductor"
) -> tuple[Launch, Problem]:
    """One variant's launch, on tensors of its own."""
    problem = case.problem(device)
    if variant == "fused":
        return getattr(fused_backend(device), case.op)(*problem.arguments), problem
    definition = getattr(torch_step if case.op == "step" else torch_decoder, case.op)
    if variant == "compiled":
        torch.compiler.reset()  # past its limit of shapes for a function, torch would run it eagerly
        # Without fullgraph, a break inside a loop leaves the whole function eager, and says nothing.
        definition = torch.compile(definition, fullgraph=True, dynamic=False, backend=compiler)
    return partial(definition, *problem.arguments), problem


@torch.inference_mode()
def disagreement(case: Case, launch: Launch, problem: Problem) -> float:
    """Runs a fresh launch once, and compares it with the eager definition."""
    definition, expected = bind(case, "eager", problem.outputs[0].device)
    launch()
    definition()
    errors = [
        (actual.float() - wanted.float()).abs().max() / wanted.float().abs().max().clamp(min=1e-30)
        for actual, wanted in zip(problem.outputs, expected.outputs, strict=True)
    ]
    return float(torch.stack(errors).max())


@torch.inference_mode()
def _time_case(case: Case, device: torch.device, repeats: int, compiler: str) -> KernelTiming:
    def speed(variant: Variant) -> Speed:
        launch, problem = bind(case, variant, device, compiler)
        microseconds = _time(launch, device, repeats)
        return Speed(microseconds, problem.moved / microseconds / 1000)

    error = disagreement(case, *bind(case, "fused", device))
    fused, eager, compiled, why_not = speed("fused"), speed("eager"), None, None
    try:
        compiled = speed("compiled")
    except TorchDynamoException as refusal:
        why_not = str(refusal).strip().partition("\n")[0] or type(refusal).__name__
    return KernelTiming(
        case.op, case.name, fused_backend(device).name, fused, eager, compiled, why_not, error
    )


def _time(launch: Launch, device: torch.device, repeats: int) -> float:
    if device.type == "cuda":
        return time_cold(launch, device, repeats)
    ballast = torch.ones(_CPU_CACHE_BYTES // 4)
    launch()
    seconds = []
    for _ in range(repeats):
        ballast.sum()
        start = time.perf_counter()
        launch()
        seconds.append(time.perf_counter() - start)
    return 1e6 * statistics.median(seconds)
