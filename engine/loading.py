"""Getting hold of the transformers model."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    GenerationMixin,
)

from .errors import InputError
from .methods.parameters import check
from .ops.select import cpu_has_bfloat16
from .prompts.text_processor import tokenizer_of
from .qformer import language_model_of
from .runtime.forking import require_safe_process
from .workers.families import LANGUAGE_MODELS
from .workers.select import Quantization, quantized

_DTYPES = ("auto", "float32", "bfloat16", "float16")
_HUB_ARGUMENTS = ("token", "cache_dir", "local_files_only", "force_download", "proxies", "subfolder")


def load(
    name: str,
    dtype: str | torch.dtype | None,
    device: str | torch.device | None,
    revision: str | None,
    remote: bool,
    quantize: Quantization = None,
    **arguments: Any,
) -> tuple[Any, Any]:
    """Returns the model and its processor. `arguments` are those of transformers' `from_pretrained`."""
    dtype = dtype or arguments.pop("torch_dtype", None)
    if isinstance(dtype, str) and dtype not in _DTYPES:
        raise InputError(f"unknown dtype {dtype!r}; choose from {', '.join(_DTYPES)}")
    check("quantize", quantize, Quantization)
    places = arguments.get("device_map")
    if places is not None and device is not None:
        raise InputError("both device and device_map were given; pass one")
    device = device_named(device or _first_device(places))
    require_safe_process(device)
    if places is None and arguments.get("quantization_config") is not None:
        places = arguments["device_map"] = device  # Such a model cannot be moved afterwards.
    hub = {key: arguments.pop(key) for key in _HUB_ARGUMENTS if key in arguments}
    source: dict[str, Any] = {"revision": _pinned(name, revision, hub), "trust_remote_code": remote, **hub}
    try:
        config = AutoConfig.from_pretrained(name, **source)
        # Gemma 3's text-only checkpoints name the processor of its larger ones.
        reader = AutoTokenizer if config.model_type in LANGUAGE_MODELS else AutoProcessor
        processor = reader.from_pretrained(name, **source)
        dtype = dtype or _fast_dtype(config.dtype, device)
        kind = AutoModelForCausalLM if tokenizer_of(processor) is processor else AutoModelForImageTextToText
        model: Any = kind.from_pretrained(name, dtype=dtype, **source, **arguments)
    except (OSError, ValueError, ImportError, TypeError) as error:
        raise InputError(f"cannot load {name!r}: {_first_line(error)}") from error
    if quantize:  # before the move, so that the device never holds the originals
        model = quantized(model, device)
    if places is not None:
        return model, processor
    if device.type == "cpu":
        move_to_huge_pages(model)
    return model.to(device), processor


def _first_device(device_map: Any) -> Any:
    """Returns a device that the map names, or None if transformers is to choose."""
    places = device_map.values() if isinstance(device_map, Mapping) else [device_map]
    chosen = (None, "disk", "auto", "balanced", "balanced_low_0", "sequential")
    named = (f"cuda:{place}" if isinstance(place, int) else place for place in places if place not in chosen)
    return next(named, None)


def _pinned(name: str, revision: str | None, hub: Mapping[str, Any]) -> str | None:
    """Asks the Hub once, so that all files come from one commit and the cached ones cost no more requests."""
    if not Path(name).exists():
        with suppress(Exception):  # Loading meets the same fault, and explains it.
            access = {key: hub[key] for key in _HUB_ARGUMENTS[:3] if key in hub}
            return huggingface_hub.resolve_revision(name, revision=revision, **access)
    return revision


def _fast_dtype(stored: torch.dtype | None, device: torch.device) -> str:
    """Returns the checkpoint's own dtype, unless the device would have to emulate it."""
    if device.type == "cpu":
        return "bfloat16" if cpu_has_bfloat16() and stored in (torch.float16, torch.bfloat16) else "float32"
    emulated = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    return "float16" if emulated and stored == torch.bfloat16 else "auto"


def move_to_huge_pages(model: Any) -> None:
    """Moves the weights from the checkpoint's mapping into huge pages, which a core reads faster."""
    sizes = [-(-parameter.nbytes // 64) * 64 for parameter in model.parameters()]
    memory = np.empty(sum(sizes) + 64, np.uint8)  # NumPy asks for huge pages
    starts = accumulate(sizes, initial=-memory.ctypes.data % 64)
    for parameter, start in zip(model.parameters(), starts, strict=False):
        if type(parameter) is torch.nn.Parameter and parameter.numel():
            own = torch.from_numpy(memory[start : start + parameter.nbytes]).view(parameter.dtype)
            parameter.data = own.view(parameter.shape).copy_(parameter.data)


def device_named(name: str | torch.device | None) -> torch.device:
    """By default CUDA, if there is one."""
    try:
        return torch.empty(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"cannot use the device {name!r}: {_first_line(error)}") from error


def unwrap(model: Any) -> Any:
    """The model inside `torch.compile` or a PEFT wrapper. LoRA layers are in its modules, so they stay."""
    model = getattr(model, "_orig_mod", model)
    if hasattr(type(model), "get_base_model"):
        adapter = model.active_peft_config
        if adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None):
            raise InputError(
                "this PEFT adapter works through its wrapper's forward, which contrafuse cannot use"
            )
        model = model.get_base_model()
    if not isinstance(model, GenerationMixin) or language_model_of(model).config.is_encoder_decoder:
        raise InputError(
            f"a {type(model).__name__} is not a decoder-only model that generates; "
            "load one with AutoModelForImageTextToText or AutoModelForCausalLM, or use Engine.from_pretrained"
        )
    return model


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
