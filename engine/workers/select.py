"""Builds the worker for a model as it is now."""

from functools import partial
from typing import Any, Literal, NamedTuple

import torch

from ..ops.select import BackendName, backends_for
from .alterations import alteration
from .fallback import TransformersWorker
from .families import fused_decoder
from .feature_cache import FeatureCache
from .fused import FusedWorker
from .ladder import Ladder
from .model_view import ModelView
from .self_check import SelfCheck
from .tower import accelerated
from .worker import Worker

RunnerName = Literal["auto", "transformers"]


class Selection(NamedTuple):
    worker: Worker
    reason: str
    """Why this worker runs the model."""
    ladder: Ladder
    """Its current backend is the worker's."""


def select_worker(
    model: Any, backend_name: BackendName, runner: RunnerName, cache_bytes: int | None, vocabulary: int
) -> Selection:
    view = ModelView(model)
    budget = default_cache_bytes(view.device) if cache_bytes is None else cache_bytes
    # Foreign code can change what it does between calls, so nothing is kept from one to the next.
    altered = alteration(model)
    images = FeatureCache(0 if altered else budget // 8, view.device)
    decoder = fused_decoder(model) if runner == "auto" else "it was asked for"
    fused = None if isinstance(decoder, str) else decoder
    backends = backends_for(backend_name, view.device, view.dtype, fused is not None)
    ladder = Ladder(backends, SelfCheck(view, fused, vocabulary))
    if ladder.backend.tower and not altered:
        view.replace_tower(partial(accelerated, ops=ladder.backend.tower))
    if isinstance(decoder, str):
        return Selection(TransformersWorker(view, images, vocabulary), decoder, ladder)
    worker = FusedWorker(view, decoder, ladder.backend, images, budget - budget // 8)
    return Selection(worker, f"{model.config.model_type} is a family of the fused decoder", ladder)


def default_cache_bytes(device: torch.device) -> int:
    """Returns the budget for KV and image features together."""
    if device.type != "cuda":
        return 1 << 30
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return (torch.cuda.mem_get_info(device)[0] + cached) // 2
