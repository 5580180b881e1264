"""Builds the backend, the runner and the loop for a model as it is now."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any, Literal, Self

import torch

from ..ops.select import BackendName, select
from ..workers.alterations import alteration
from ..workers.families import fused_decoder
from ..workers.fused import FusedRunner
from ..workers.generic import TransformersRunner
from ..workers.runner import Runner
from ..workers.shell import Shell, home
from .limits import Limits
from .loop import Loop
from .scoring import Scorer

RunnerName = Literal["auto", "transformers"]


@dataclass(frozen=True)
class Settings:
    backend: BackendName
    runner: RunnerName
    cache_bytes: int | None
    max_batch: int

    def budget(self, device: torch.device) -> int:
        """For KV and image features together."""
        if self.cache_bytes is not None:
            return self.cache_bytes
        if device.type != "cuda":
            return 1 << 30
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return (torch.cuda.mem_get_info(device)[0] + cached) // 2


@dataclass(frozen=True)
class Assembly:
    backend: str
    reason: str
    limits: Limits
    shell: Shell
    loop: Loop

    @classmethod
    def of(cls, model: Any, settings: Settings) -> Self:
        device = home(model)
        backend, limits = select(settings.backend, device, model.dtype), Limits.of(model)
        budget = settings.budget(device)
        # Foreign code can change what it does between calls, so nothing is kept from one to the next.
        altered = alteration(model)
        shell = Shell(model, 0 if altered else budget // 8)
        if backend.name == "native" and not altered:
            shell.replace_tower(import_module("contrafuse.workers.tower").accelerated)
        decoder = fused_decoder(model) if settings.runner == "auto" else "it was asked for"
        runner: Runner
        if isinstance(decoder, str):
            runner, reason = TransformersRunner(shell), decoder
        else:
            runner = FusedRunner(shell, decoder, backend, budget - budget // 8)
            reason = f"{model.config.model_type} is a family of the fused decoder"
        loop = Loop(runner, Scorer(backend, device, limits.vocabulary), settings.max_batch)
        return cls(backend.name, reason, limits, shell, loop)
