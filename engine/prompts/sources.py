"""A request as its caller gave it, from which each variant's prompt is made."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from ..errors import InputError
from ..methods.degraded import Solid
from ..methods.plan import Variant
from .batch import split
from .expansion import Expansion
from .messages import Message
from .prompt import Images, Prompt
from .reader import Reader
from .template import Template


class Source(ABC):
    given: Prompt

    def prompt(self, variant: Variant) -> Prompt:
        if variant.alters_image and self.given.images is None:
            raise InputError(f"the branch {variant.name!r} alters the image, but the request has none")
        edits_text = variant.query is not None or variant.system is not None or variant.without_image
        prompt = self._varied(variant) if edits_text or variant.image else self.given
        if variant.pixels and prompt.images:
            prompt = replace(prompt, images=Images(prompt.images, variant.pixels))
        return prompt

    @abstractmethod
    def query(self) -> str: ...

    @abstractmethod
    def _varied(self, variant: Variant) -> Prompt:
        """The variant's prompt, but for its pixel transform."""


class Chat(Source):
    """Messages. Unlike tokens, they come with their original images."""

    def __init__(
        self,
        reader: Reader,
        messages: object,
        processor_kwargs: Mapping[str, Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self._template = Template(reader.processor, reader.codec, chat_template_kwargs or {})
        self._messages, self._images = reader.load(messages, processor_kwargs or {})
        self._read = partial(reader.read, options=processor_kwargs or {})
        self.given, self._expansion = self._read(self._template.render(self._messages), self._images)

    def query(self) -> str:
        return self._template.query(self._messages)

    def _varied(self, variant: Variant) -> Prompt:
        rendered = self._template.render(self._template.vary(self._messages, variant))
        if self._expansion and not variant.image:
            return self._expansion.rewrite(rendered)
        images: Sequence[Image] = [] if variant.without_image else self._images
        return self._read(rendered, [variant.image(i.copy()) if variant.image else i for i in images])[0]


@dataclass
class Tokens(Source):
    """One row of a processor's output, and any branches that the caller built."""

    given: Prompt
    built: Mapping[str, Prompt]
    reader: Callable[[], Reader]

    @classmethod
    def rows(
        cls,
        inputs: Mapping[str, Any],
        branch_inputs: Mapping[str, Mapping[str, Any]],
        image_token: int | None,
        reader: Callable[[], Reader],
    ) -> list["Tokens"]:
        given = split(inputs, image_token)
        built = {name: split(own, image_token) for name, own in branch_inputs.items()}
        for name, prompts in built.items():
            if len(prompts) != len(given):
                raise InputError(
                    f"branch_inputs[{name!r}] has {len(prompts)} rows, but input_ids has {len(given)}"
                )
        sources = []
        for row, prompt in enumerate(given):
            own: dict[str, Prompt] = {}
            for name, prompts in built.items():
                own[name] = prompts[row].sharing([prompt, *own.values()])
            sources.append(cls(prompt, own, reader))
        return sources

    def prompt(self, variant: Variant) -> Prompt:
        if variant.name in self.built:
            return self.built[variant.name]
        return super().prompt(variant)

    def query(self) -> str:
        template, messages, _ = self._parsed
        return template.query(messages)

    def _varied(self, variant: Variant) -> Prompt:
        try:
            prompt = self.given
            if replace(variant, image=None, pixels=None) != Variant(variant.name):
                template, messages, expansion = self._parsed
                prompt = expansion.rewrite(template.render(template.vary(messages, variant)))
            if variant.image and prompt.images:
                paint = self._painter(variant.image, prompt.images.inputs)
                prompt = replace(prompt, images=Images(prompt.images, paint))
        except InputError as error:
            raise InputError(
                f"cannot build the branch {variant.name!r} from tokens: {error}; "
                f"use chat, or pass branch_inputs={{{variant.name!r}: processor(...)}}"
            ) from None
        return prompt

    @cached_property
    def _parsed(self) -> tuple[Template, list[Message], Expansion]:
        return self.reader().recover(self.given)

    def _painter(self, transform: object, inputs: Mapping[str, Any]) -> Callable[[Tensor], Tensor]:
        """What a solid image does to pixels, unless they are tiled: tiles are padded, and padding stays."""
        images = self.reader().processor.image_processor
        if not isinstance(transform, Solid) or {"image_sizes", "aspect_ratio_ids"} & set(inputs):
            raise InputError("it needs the original image")
        level = transform.level * images.rescale_factor
        channels: Tensor = (level - torch.tensor(images.image_mean)) / torch.tensor(images.image_std)

        def paint(pixels: Tensor) -> Tensor:
            # Flattened patches lead with the channel, as images do.
            planes = pixels.reshape(
                -1, 3, pixels.shape[-1] // 3 if pixels.ndim == 2 else pixels.shape[-2:].numel()
            )
            return channels.to(pixels.device)[:, None].expand_as(planes).reshape(pixels.shape)

        return paint
