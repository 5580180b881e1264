"""The choice of backend."""

import logging
from dataclasses import replace
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Literal, get_args

import torch

from ..errors import InputError
from . import torch_backend
from .contract import Backend

BackendName = Literal["auto", "triton", "native", "torch"]


def backends_for(name: BackendName, device: torch.device, dtype: torch.dtype, fused: bool) -> list[Backend]:
    """Returns the backends to try, fastest first. Unless the decoder is `fused`, only their steps run."""
    if name not in get_args(BackendName):
        raise InputError(f"unknown backend {name!r}; choose from {', '.join(get_args(BackendName))}")
    if name == "auto" and device.type == "cuda":
        return [*_triton_backends(device, dtype)[: None if fused else 1], torch_backend.BACKEND]
    if name == "auto":
        name = "torch" if _native_gap(device, dtype) else "native"
        if device.type == "cpu" and not find_spec("contrafuse._cpu"):
            _say_torch("contrafuse was installed without a C++ compiler")
    if name != "torch" and (reason := (_native_gap if name == "native" else _triton_gap)(device, dtype)):
        raise InputError(f"backend {name!r} cannot run: {reason}; use backend='auto'")
    if name == "native":
        return [import_module("contrafuse.ops.native").backend()]
    return [import_module(f"contrafuse.ops.{name}_backend").BACKEND]


def cpu_has_bfloat16() -> bool:
    """Without these instructions, torch's bfloat16 matmul is many times slower than its float32 one."""
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@cache  # Verdicts are kept by backend, so each must be made once.
def _triton_backends(device: torch.device, dtype: torch.dtype) -> list[Backend]:
    if reason := _triton_gap(device, dtype):
        _say_torch(f"the backend 'triton' cannot run: {reason}")
        return []
    try:
        module = import_module("contrafuse.ops.triton_backend")
    except Exception as error:  # A Triton of another release, or a broken one, can raise anything.
        _say_torch(f"the Triton kernels failed to import ({type(error).__name__}: {error})")
        return []
    # Routes are timed in graphs, so without them every projection takes cuBLAS.
    untimed = module.backend(lambda projection: "library")
    return [module.BACKEND, replace(untimed, name="triton without graphs", graphs=False)]


def _native_gap(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cpu" or dtype not in (torch.float32, torch.bfloat16):
        return f"it takes float32 or bfloat16 on the CPU, not {dtype} on {device}"
    return None if find_spec("contrafuse._cpu") else "contrafuse was installed without a C++ compiler"


def _triton_gap(device: torch.device, dtype: torch.dtype) -> str | None:
    if not find_spec("triton"):
        return "triton is not installed"
    if dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return f"it does not take {dtype}"
    if device.type != "cuda" and not import_module("triton").knobs.runtime.interpret:
        return f"it needs CUDA, and the model is on {device}"
    return None


@cache
def _say_torch(reason: str) -> None:
    logging.getLogger("contrafuse").warning("using the slower backend 'torch', because %s", reason)
