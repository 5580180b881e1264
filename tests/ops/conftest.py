from importlib import import_module

import pytest
import torch


@pytest.fixture(params=["torch", "avx512bf16", "avx512", "avx2", "portable", "triton"])
def backend(request):
    """Every implementation of the ops; the native one once for each instruction set."""
    if request.param == "torch":
        return import_module("contrafuse.ops.torch_backend").BACKEND
    if request.param == "triton":
        pytest.importorskip("triton")
        return import_module("contrafuse.ops.triton_backend").BACKEND
    native = import_module("contrafuse.ops.native")
    if request.param not in native.instruction_sets():
        pytest.skip(f"this processor cannot run {request.param}")
    return native.backend(request.param)


@pytest.fixture
def place(backend, device):
    """The device on which `backend` runs."""
    return torch.device("cpu") if backend.name == "native" else device
