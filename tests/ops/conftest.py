from importlib import import_module

import pytest
import torch

INSTRUCTION_SETS = ["avx512bf16", "avx512", "avx2", "portable"]
BACKENDS = ["torch", *INSTRUCTION_SETS, "triton"]


def pytest_generate_tests(metafunc):
    """A module that sets `INVARIANT_TOO` also runs on the native backend's invariant form."""
    if "backend" in metafunc.fixturenames:
        invariant = INSTRUCTION_SETS if getattr(metafunc.module, "INVARIANT_TOO", False) else []
        metafunc.parametrize("backend", BACKENDS + [f"{name}-invariant" for name in invariant], indirect=True)


@pytest.fixture
def backend(request):
    """Every implementation of the ops; the native one once for each instruction set."""
    name, _, invariant = request.param.partition("-")
    if name == "torch":
        return import_module("contrafuse.ops.torch_backend").BACKEND
    if name == "triton":
        pytest.importorskip("triton")
        return import_module("contrafuse.ops.triton_backend").BACKEND
    native = import_module("contrafuse.ops.native")
    if name not in native.instruction_sets():
        pytest.skip(f"this processor cannot run {name}")
    return native.backend(name).invariant if invariant else native.backend(name)


@pytest.fixture
def place(backend, device):
    """The device on which `backend` runs."""
    return torch.device("cpu") if backend.name == "native" else device
