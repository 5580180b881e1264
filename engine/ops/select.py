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


def select(name: BackendName, device: torch.device, dtype: torch.dtype) -> Backend:
    if name not in get_args(BackendName):
        raise InputError(f"unknown backend {name!r}; choose from {', '.join(get_args(BackendName))}")
    if name == "auto":
        return _best(device, dtype)
    if name != "torch" and (reason := (_native_gap if name == "native" else _triton_gap)(device, dtype)):
        raise InputError(f"backend {name!r} cannot run: {reason}; use backend='auto'")
    if name == "native":
        return import_module("contrafuse.ops.native").backend()  # type: ignore[no-any-return]
    return import_module(f"contrafuse.ops.{name}_backend").BACKEND  # type: ignore[no-any-return]


def cpu_has_bfloat16() -> bool:
    """Without these instructions, torch's bfloat16 matmul is many times slower than its float32 one."""
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def _best(device: torch.device, dtype: torch.dtype) -> Backend:
    if not _native_gap(device, dtype):
        return select("native", device, dtype)
    if device.type == "cuda" and not _triton_gap(device, dtype):
        # The Triton decoder ops and their graphs become the default once `make gpu-check` has passed.
        return replace(torch_backend.BACKEND, name="torch+triton", step=select("triton", device, dtype).step)
    if device.type == "cpu" and not find_spec("contrafuse._cpu"):
        _say_unbuilt()
    return torch_backend.BACKEND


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
def _say_unbuilt() -> None:
    logging.getLogger("contrafuse").warning(
        "contrafuse was installed without a C++ compiler, so it decodes on the slower torch backend"
    )
