"""Turns a client's request into the engine's tasks."""

from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from typing import Any

from ..chat_request import ChatRequest
from ..engine import Task
from ..methods.registry import describe
from ..prompts.messages import with_system
from .faults import ApiError
from .images import RequestImages, in_detail
from .settings import MAX_VALUES, Defaults


class Question:
    """Checks all that can be checked without decoding an image, so a fault never waits in the queue."""

    def __init__(
        self,
        body: bytes | bytearray,
        defaults: Defaults,
        image_hosts: Collection[str],
        checkpoint: Callable[[], str],
    ) -> None:
        if sum(map(body.count, (b",", b"[", b"{"))) > MAX_VALUES:
            raise ApiError(413, f"the body has over {MAX_VALUES:,} commas and brackets; send less")
        self.request, self._defaults = ChatRequest.of(body), defaults
        request = self.request
        if request.model not in (None, defaults.name):
            raise ApiError(
                404, f"this server has only the model {defaults.name!r}", "model", "model_not_found"
            )
        self.method = request.method_from(defaults.method, checkpoint)
        images = RequestImages(image_hosts)
        self._images = [(images.open(given), given.detail) for given in request.images()]

    @cached_property
    def described(self) -> dict[str, Any]:
        return describe(self.method)

    def tasks(self) -> Iterator[Task]:
        """Gives one for each choice, and lets go of the images."""
        request, defaults = self.request, self._defaults
        messages = request.conversation(in_detail(*pair) for pair in self._images)
        self._images, request.messages = [], []
        if defaults.system and all(message["role"] != "system" for message in messages):
            messages = with_system(messages, defaults.system)
        options = {**defaults.options, **request.options(defaults.sampling)}
        options["chat_template_kwargs"] = (
            defaults.options.get("chat_template_kwargs", {}) | request.chat_template_kwargs
        )
        for number in range(request.n):
            seed = None if request.seed is None else (request.seed + number) % 2**63
            yield Task(messages, self.method, seed, options=options)
