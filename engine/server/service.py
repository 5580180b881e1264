"""What all requests share: the engine, the queue in front of it, and the metrics."""

import asyncio
import base64
import io
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from typing import Any

from ..engine import Engine
from ..errors import InputError
from ..methods.checkpoint import checkpoint_id
from ..methods.registry import untuned
from ..prompts.messages import text, turn
from ..runtime.grammar import byte_vocabulary
from ..runtime.limits import vocabulary_size
from ..scene import scene
from .faults import ApiError
from .metrics import Metrics
from .question import Question
from .settings import Defaults

_WARM_UP_TOKENS = 4


class Service:
    def __init__(
        self, engine: Engine, defaults: Defaults, image_hosts: Sequence[str], max_batch: int, max_queue: int
    ) -> None:
        self.engine, self.metrics = engine, Metrics(engine)
        checkpoint = cache(partial(checkpoint_id, engine.model))
        self.defaults = replace(defaults, method=untuned(defaults.method, checkpoint))
        self.question = partial(
            Question, defaults=self.defaults, image_hosts=image_hosts, checkpoint=checkpoint
        )
        self.turns = asyncio.Semaphore(max_batch)
        """Only a request with a turn has its images decoded. One that waits holds just their bytes."""
        # On a CPU, a second thread would only take cores from the first and from decoding.
        self.readers = ThreadPoolExecutor(1 if engine.model.device.type == "cpu" else 4, "contrafuse-reader")
        self._places = max_batch + max_queue
        self.parsers = ThreadPoolExecutor(self._places, "contrafuse-parser")
        """Each place can have a thread, so that a slow image host holds up only those who asked for it."""
        eos = engine.model.generation_config.eos_token_id
        self.vocabulary = byte_vocabulary(
            engine.tokenizer, vocabulary_size(engine.model), [eos] if isinstance(eos, int) else eos or []
        )

    def enter(self) -> None:
        """Takes a place for a request, before its body is read."""
        if not self._places:
            raise ApiError(429, "the server's queue is full; try again shortly", code="queue_full")
        self._places -= 1

    def leave(self) -> None:
        self._places += 1

    def warm_up(self) -> None:
        """Answers once, so that no client waits for kernels to compile, and faulty options show now."""
        parts: list[dict[str, Any]] = [text("Describe this.")]
        if self.engine.takes_images:
            file = io.BytesIO()
            scene().save(file, "PNG")
            url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
            parts.insert(0, {"type": "image_url", "image_url": url})
        body = json.dumps({"messages": [turn("user", *parts)], "max_tokens": _WARM_UP_TOKENS})
        (task,) = self.question(body.encode()).tasks()
        try:
            self.readers.submit(self.engine.submit, task).result().result()
        except InputError as error:
            raise InputError(f"the server's own options fail on a trial request: {error}") from error
