"""Builds the worker for a model as it is now."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

import torch

from ..errors import InputError
from ..methods.parameters import Range, check
from ..ops.select import BackendName, backends_for
from .alterations import alteration
from .fallback import TransformersWorker
from .families import decoder_of, fused_decoder
from .feature_cache import FeatureCache
from .fused import FusedWorker
from .int8 import int8_twin
from .ladder import Ladder
from .model_view import ModelView, input_device
from .self_check import SelfCheck
from .tower import accelerated
from .worker import Worker

RunnerName = Literal["auto", "transformers"]
Quantization = Literal["int8"] | None


@dataclass(frozen=True)
class WorkerSettings:
    backend: BackendName = "auto"
    runner: RunnerName = "auto"
    cache_bytes: int | None = None
    quantize: Quantization = None

    def __post_init__(self) -> None:
        check("runner", self.runner, RunnerName)
        check("cache_bytes", self.cache_bytes, Annotated[int, Range(0)] | None)
        check("quantize", self.quantize, Quantization)


class Selection(NamedTuple):
    worker: Worker
    reason: str
    """Why this worker runs the model."""
    ladder: Ladder
    """Its current backend is the worker's."""


def select_worker(model: Any, settings: WorkerSettings, vocabulary: int) -> Selection:
    device = input_device(model)
    # Foreign code can change what it does between calls, so nothing is kept from one to the next.
    altered = alteration(model)
    decoder = fused_decoder(model) if settings.runner == "auto" else "it was asked for"
    if settings.quantize:
        model = quantized(model, device)
        if not isinstance(decoder, str):
            decoder = decoder_of(model)
    view = ModelView(model)
    budget = default_cache_bytes(device) if settings.cache_bytes is None else settings.cache_bytes
    images = FeatureCache(0 if altered else budget // 8, device)
    fused = None if isinstance(decoder, str) else decoder
    backends = backends_for(settings.backend, view.device, view.dtype, fused is not None)
    ladder = Ladder(backends, SelfCheck(view, fused, vocabulary))
    if ladder.backend.tower and not altered:
        view.replace_tower(partial(accelerated, ops=ladder.backend.tower))
    if view.family == "instructblip":  # Branches with other queries share all but the Q-Former's work.
        view.replace_tower(images.remembering)
    if isinstance(decoder, str):
        ops = None if altered else ladder.backend.tower
        return Selection(TransformersWorker(view, images, vocabulary, ops), decoder, ladder)
    worker = FusedWorker(view, decoder, ladder.backend, images, budget - budget // 8)
    return Selection(worker, f"{model.config.model_type} is a family of the fused decoder", ladder)


def quantized(model: Any, device: torch.device) -> Any:
    """Returns the model's int8 twin, to run on this device. On a GPU the tower is bound by arithmetic."""
    if isinstance(decoder := fused_decoder(model), str):
        raise InputError(f"quantize='int8' needs the fused decoder, but {decoder}; leave it out")
    if decoder.has_experts:
        raise InputError("quantize='int8' does not cover mixtures of experts; leave it out")
    return int8_twin(model, tower=device.type == "cpu")


def default_cache_bytes(device: torch.device) -> int:
    """Returns the budget for KV and image features together."""
    if device.type != "cuda":
        return 1 << 30
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return (torch.cuda.mem_get_info(device)[0] + cached) // 2
