"""Keeps the scheduler, the worker and the sampler in step with a model that its owner may change."""

import os
import threading
import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from .. import qformer
from ..errors import InputError
from ..prompts.qformer_sources import QFormerChat, QFormerTokens
from ..prompts.reader import Reader
from ..prompts.sources import Chat, Source, Tokens
from ..prompts.text_processor import tokenizer_of
from ..workers.families import KNOWN_FAMILIES
from ..workers.fingerprint import ModelWatcher
from ..workers.model_view import input_device
from ..workers.select import WorkerSettings, default_cache_bytes, select_worker
from ..workers.worker import Worker
from .driver import Driver
from .forking import require_safe_process
from .limits import ModelLimits
from .sampler import Sampler
from .scheduler import Scheduler

# Processed pixels stay on the host, whatever the model's device.
_PIXEL_BYTES = 1 << 28


class EngineCore:
    """Belongs to one model in one process."""

    def __init__(
        self, model: Any, settings: WorkerSettings, max_batch: int, draft_tokens: int, frozen: bool
    ) -> None:
        self.model, self.process = model, os.getpid()
        require_safe_process(input_device(model))
        self._settings, cache_bytes = settings, settings.cache_bytes
        self._watcher = None if frozen else ModelWatcher(model)
        self._lock, self._stale = threading.Lock(), False
        self._reader: Reader | None = None
        self._pixel_bytes = min(
            default_cache_bytes(torch.device("cpu")) if cache_bytes is None else cache_bytes, _PIXEL_BYTES
        )
        self.scheduler = Scheduler(*self._build(), max_batch, draft_tokens)
        self.driver = Driver(self.scheduler, input_device(model))
        # A cycle would keep a dropped engine's KV and weights on the device until the next collection.
        core = weakref.ref(self)
        self.scheduler.rescue = lambda error: (alive := core()) is not None and alive._step_down(error)

    def refresh(self) -> None:
        """Builds the worker again if the model has changed, which drops every cache."""
        self.driver.require_usable()
        require_safe_process(self.driver.device)
        with self._lock:
            if (self._watcher and self._watcher.changed()) or self._stale:
                self._stale = True
                self.driver.between_steps(self._rebuild)
                self._stale = False

    def clear(self) -> None:
        self.driver.between_steps(self.scheduler.clear)
        if self._reader:
            self._reader.clear()

    def reader(self, processor: Any) -> Reader:
        if tokenizer_of(processor) is None:
            raise InputError("this needs the model's processor, as in Engine(model, processor)")
        if not (reader := self._reader) or reader.given_processor is not processor:
            is_known = self.model.config.model_type in KNOWN_FAMILIES
            reader = self._reader = Reader(
                processor, self.limits.image_token, self.limits.context, self._pixel_bytes, is_known
            )
        return reader

    def conversation(
        self, processor: Any, messages: object, keywords: Mapping[str, Any], closes_thought: bool = False
    ) -> Source:
        """`keywords` are `processor_kwargs` and `chat_template_kwargs`."""
        if self.model.config.model_type in qformer.FAMILIES:
            return QFormerChat(self.reader(processor), messages, **keywords)
        return Chat(self.reader(processor), messages, closes_thought=closes_thought, **keywords)

    def rows(self, processor: Any, inputs: Mapping[str, Any], built: Mapping[str, Any]) -> list[Tokens]:
        """Returns a source for each row of a processor's output. `built` holds the caller's own branches."""
        kind = QFormerTokens if self.model.config.model_type in qformer.FAMILIES else Tokens
        return kind.rows(inputs, built, self.limits.image_token, partial(self.reader, processor))

    def _step_down(self, error: Exception) -> bool:
        """A new size can still fail to compile or capture. Only a fused pass is all our own code."""
        if self.scheduler.worker.name != "fused" or not self._ladder.step_down(error):
            return False
        self._rebuild()
        return True

    def _rebuild(self) -> None:
        # The old KV goes first, so that the new budget counts its memory as free.
        self.scheduler.clear()
        self.scheduler.worker.reset(shrink=True)
        self.scheduler.replace(*self._build())
        self.driver.device, self._reader = input_device(self.model), None

    def _build(self) -> tuple[Worker, Sampler]:
        self.limits = ModelLimits.of(self.model)
        worker, self.reason, self._ladder = select_worker(self.model, self._settings, self.limits.vocabulary)
        backend = self._ladder.backend
        self.backend = backend.name
        return worker, Sampler(backend, input_device(self.model), self.limits.vocabulary)
