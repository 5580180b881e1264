"""Runs the processor, once for each distinct image."""

import hashlib
import inspect
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from threading import Lock
from typing import Any, get_type_hints

from PIL.Image import Image
from torch import Tensor

from ..errors import InputError
from ..lru import LRU
from .batch import split
from .codec import ESCAPE, Codec
from .expansion import Expansion
from .images import is_url, load_image, load_images
from .messages import Message, normalize
from .parser import Parser
from .prompt import Prompt
from .template import Template

# No tokenizer averages this many characters a token, so longer text is refused untokenised.
_CHARACTERS_PER_TOKEN = 32
# A processor counts tokens only after it has made every image's pixels, which can take gigabytes. So a long
# list is tried at these lengths, and dropped as soon as its start is too much.
_TRIAL_IMAGES = (8, 16, 32, 64, 128)


class Reader:
    def __init__(self, processor: Any, image_token: int | None, context: int, cache_bytes: int) -> None:
        self.processor = processor
        self._placeholder = str(getattr(processor, "image_token", None) or "<image>")
        self._template_source = str(getattr(processor, "chat_template", ""))
        self.codec = Codec(processor.tokenizer, self._placeholder, self._template_source)
        self._image_token, self._context = image_token, context
        self._parsers: dict[tuple[bool, bool | None], Parser] = {}
        self._processed: LRU[Expansion] = LRU(cache_bytes)
        self._lock = Lock()

    def clear(self) -> None:
        with self._lock:
            self._processed.clear()

    def check(self, messages: object) -> None:
        """Finds in a moment the faults that `load` is likely to meet."""
        for source in normalize(messages, self.codec.escape)[1]:
            if isinstance(source, os.PathLike | str) and not is_url(source) and not os.path.isfile(source):  # noqa: PTH113
                load_image(source)

    def load(self, messages: object, options: Mapping[str, Any]) -> tuple[list[Message], list[Image]]:
        normal, sources = normalize(messages, self.codec.escape)
        images: list[Image] = []
        for image in load_images(sources):
            images.append(image)
            if len(images) in _TRIAL_IMAGES and len(sources) >= 2 * len(images):
                tokens = len(self._process(self._placeholder * len(images), images, options).ids)
                if tokens > self._context:
                    raise InputError(
                        f"the first {len(images)} of the {len(sources)} images take {tokens:,} tokens, but "
                        f"the model's context holds {self._context:,}; use fewer or smaller images"
                    )
        return normal, images

    def read(
        self, rendered: str, images: Sequence[Image], options: Mapping[str, Any]
    ) -> tuple[Prompt, Expansion | None]:
        """The processor's prompt, and its expansion unless the processor changes more than the images."""
        if len(rendered) > _CHARACTERS_PER_TOKEN * self._context:
            raise InputError(
                f"the prompt has {len(rendered):,} characters, far more than the model's context of "
                f"{self._context:,} tokens holds; shorten it"
            )
        # With several images, where one expansion ends is known only for the text that they stood in.
        key = self._key(images[0], options) if len(images) == 1 else None
        with self._lock:
            known = self._processed.get(key)
        if known:
            return known.rewrite(rendered), known

        prompt = self._process(rendered, images, options)
        try:
            expansion = self._align(prompt, rendered)
        except InputError:
            return prompt, None
        rewritten = expansion.rewrite(rendered)
        if expansion.tail or (rewritten.ids != prompt.ids and ESCAPE not in rendered):
            return prompt, None
        if key and prompt.images:
            size = sum(value.nbytes for value in prompt.images.inputs.values() if isinstance(value, Tensor))
            with self._lock:
                self._processed.put(key, expansion, size)
        return rewritten, expansion

    def _align(self, prompt: Prompt, rendered: str) -> Expansion:
        bos = self.processor.tokenizer.bos_token_id
        return Expansion.align(prompt, rendered, self.codec, self._placeholder, bos)

    def recover(self, prompt: Prompt) -> tuple[Template, list[Message], Expansion]:
        """The conversation behind some tokens, up to the last user's turn, and how it became them."""
        # The one common option that changes past turns: GLM then ends each of the user's with "/nothink".
        thinking = (False, None) if "enable_thinking" in self._template_source else (None,)
        for switch in thinking:
            with suppress(InputError):
                return self._recover(prompt, switch)
        self._parsers.clear()  # a template may print today's date
        return self._recover(prompt, None)

    def _recover(self, prompt: Prompt, thinking: bool | None) -> tuple[Template, list[Message], Expansion]:
        options = {"add_generation_prompt": False} | (
            {} if thinking is None else {"enable_thinking": thinking}
        )
        template, key = Template(self.processor, self.codec, options), (prompt.images is not None, thinking)
        parser = self._parsers[key] = self._parsers.get(key) or Parser.learn(
            template, self._placeholder, key[0]
        )
        controls = {self.codec.controls[token] for token in set(prompt.ids) & self.codec.controls.keys()}
        messages = parser.parse(
            self.codec.spell(prompt.ids), controls, self.processor.tokenizer.bos_token or ""
        )
        return template, messages, self._align(prompt, template.render(messages))

    @cached_property
    def _known_options(self) -> set[str]:
        groups = get_type_hints(self.processor.valid_processor_kwargs)
        kinds = [*groups.values(), getattr(self.processor.image_processor, "valid_kwargs", None)]
        named = inspect.signature(self.processor.__call__).parameters
        return {*groups, *named, *(name for kind in kinds for name in getattr(kind, "__annotations__", ()))}

    def _process(self, rendered: str, images: Sequence[Image], options: Mapping[str, Any]) -> Prompt:
        if unknown := options.keys() - self._known_options:  # the processor would ignore them
            raise InputError(f"{type(self.processor).__name__} has no option {', '.join(map(repr, unknown))}")
        bos = self.processor.tokenizer.bos_token
        defaults = {"add_special_tokens": False} if bos and rendered.startswith(bos) else {}
        try:
            inputs = self.processor(
                text=[rendered],
                images=[list(images)] if images else None,
                **{**defaults, **options, "return_tensors": "pt"},
            )
        except (ValueError, TypeError) as error:
            raise InputError(f"the processor refuses this request: {' '.join(str(error).split())}") from error
        return split(inputs, self._image_token)[0]

    def _key(self, image: Image, options: Mapping[str, Any]) -> tuple[object, ...]:
        """The processor's settings are part of it, since people change them in place."""
        own = [value for value in vars(self.processor).values() if isinstance(value, int | float | str)]
        settings = repr((options, vars(self.processor.image_processor)))
        return image.size, hashlib.sha256(image.tobytes()).digest(), settings, *own
