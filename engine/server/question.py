"""Turns a client's request into the engine's tasks."""

from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from typing import Any

from ..engine import Task
from ..methods.registry import AnyMethod, describe, named, untuned, with_parameters
from ..prompts.messages import text, with_system
from .faults import ApiError
from .images import RequestImages, in_detail
from .protocol import ChatRequest, ImagePart, TextPart
from .settings import Defaults


class Question:
    """Checks all that can be checked without decoding an image, so a fault never waits in the queue."""

    def __init__(
        self,
        body: bytes | bytearray,
        defaults: Defaults,
        image_hosts: Collection[str],
        checkpoint: Callable[[], str],
    ) -> None:
        self.request, self._defaults = ChatRequest.parse(body), defaults
        request = self.request
        if request.model not in (None, defaults.name):
            raise ApiError(
                404, f"this server has only the model {defaults.name!r}", "model", "model_not_found"
            )
        method = defaults.method if request.method is None else untuned(named(request.method), checkpoint)
        self.method: AnyMethod = with_parameters(method, request.method_params)
        images = RequestImages(image_hosts)
        parts = (part for message in request.messages for part in message.content)
        self._images = [images.open(part.image_url) for part in parts if isinstance(part, ImagePart)]

    @cached_property
    def described(self) -> dict[str, Any]:
        return describe(self.method)

    def tasks(self) -> Iterator[Task]:
        """Gives one for each choice, and lets go of the images."""
        images, self._images = iter(self._images), []

        def converted(part: TextPart | ImagePart) -> dict[str, Any]:
            if isinstance(part, TextPart):
                return text(part.text)
            return {"type": "image", "image": in_detail(next(images), part.image_url.detail)}

        messages = [
            {"role": "system" if m.role == "developer" else m.role, "content": [*map(converted, m.content)]}
            for m in self.request.messages
        ]
        self.request.messages = []
        if self._defaults.system and all(message["role"] != "system" for message in messages):
            messages = with_system(messages, self._defaults.system)
        options, seed = self._options(), self.request.seed
        for number in range(self.request.n):
            yield Task(
                messages, self.method, None if seed is None else (seed + number) % 2**63, options=options
            )

    def _options(self) -> dict[str, Any]:
        request, defaults = self.request, self._defaults
        given = dict(defaults.fields) | {
            name: own for name in defaults.fields if (own := getattr(request, name)) is not None
        }
        options = {
            "use_model_defaults": False,
            "max_new_tokens": request.max_completion_tokens or given["max_tokens"],
            "do_sample": given["temperature"] > 0,
            "repetition_penalty": given["repetition_penalty"],
            "logprobs": request.top_logprobs if request.logprobs else None,
            **defaults.prompting,
        }
        if options["do_sample"]:
            options |= {name: max(given[name], 0) for name in ("temperature", "top_k", "top_p")}
        if request.chat_template_kwargs:
            options["chat_template_kwargs"] = (
                options.get("chat_template_kwargs", {}) | request.chat_template_kwargs
            )
        passed = ("presence_penalty", "frequency_penalty", "logit_bias", "response_format")
        return options | {name: getattr(request, name) for name in passed}
