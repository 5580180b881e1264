"""Makes each variant's prompt from a request, which is either messages or tokens."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from ..errors import InputError
from ..methods.degraded import Solid
from ..methods.plan import Plan, Variant
from .batch import hidden_tokens, split
from .images import load_image
from .prompt import Images, Prompt
from .reader import Reader, Recovered
from .template import Template


class Source(ABC):
    """Holds a copy of a request, which nothing that its caller does later can change."""

    given: Prompt

    def prompt(self, variant: Variant) -> Prompt:
        """Returns the variant's prompt. In a request without an image, its edits of images do nothing."""
        if self.given.images is None:
            variant = replace(variant, image=None, pixels=None, without_image=False)
        edits_text = variant.query is not None or variant.system is not None or variant.without_image
        prompt = self._varied(variant) if edits_text or variant.image else self.given
        if variant.pixels and prompt.images:
            prompt = replace(prompt, images=Images(prompt.images, variant.pixels))
        return prompt

    def fit(self, plan: Plan) -> Plan:
        """Returns the plan without the contrasts that equal its main branch for want of an image."""
        if self.given.images is not None:
            return plan
        kept = tuple(c for c in plan.contrasts if not self._equals_main(c.variant, plan.main))
        return plan if len(kept) == len(plan.contrasts) else replace(plan, contrasts=kept)

    @abstractmethod
    def query(self) -> str:
        """Returns the last run of text in the last user turn, as the template renders it."""

    @abstractmethod
    def _varied(self, variant: Variant) -> Prompt:
        """Returns the variant's prompt, without applying its pixel transform."""

    def _equals_main(self, variant: Variant, main: Variant) -> bool:
        if not (variant.alters_image or main.alters_image):
            return False
        ours, theirs = self.prompt(variant), self.prompt(main)
        return ours.ids == theirs.ids and ours.images is theirs.images


class Chat(Source):
    """Makes prompts from messages, which unlike tokens come with their original images."""

    def __init__(
        self,
        reader: Reader,
        messages: object,
        processor_kwargs: Mapping[str, Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        closes_thought: bool = False,
    ) -> None:
        if not isinstance(chat_template_kwargs, Mapping | None):
            raise InputError(
                f"chat_template_kwargs must be a dict, not {type(chat_template_kwargs).__name__}"
            )
        self._reader = reader
        self._request = request = reader.load(messages, processor_kwargs or {})
        self._template = Template(
            reader.processor, reader.codec, _copied(chat_template_kwargs or {}), closes_thought
        )
        self._template.check(request.messages)
        rendered = self._template.render(request.messages)
        self.given, self._expansion = reader.read(rendered, request.images, request.options)

    def query(self) -> str:
        return self._template.query(self._request.messages)

    def _varied(self, variant: Variant) -> Prompt:
        request = self._request
        rendered = self._template.render(self._template.vary(request.messages, variant))
        images = [] if variant.without_image else request.images
        if variant.image:
            images = [load_image(variant.image(image.copy())) for image in images]
        known = None if variant.image else self._expansion
        prompt = self._reader.read(rendered, images, request.options, known)[0]
        return prompt if variant.image or prompt.images is self.given.images else prompt.sharing([self.given])


@dataclass
class Tokens(Source):
    """Makes prompts from one row of a processor's output, or takes them from those that the caller built."""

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
        """Returns a source for each row. `reader` raises `InputError` if there is no processor."""

        def prompts_of(batch: Mapping[str, Any]) -> list[Prompt]:
            batch = _copied(batch)
            prompts = split(batch, image_token)
            _check_padding(hidden_tokens(batch), reader)
            return prompts

        given = prompts_of(inputs)
        built = {name: prompts_of(own) for name, own in branch_inputs.items()}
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
        try:
            queries = [template.query(messages) for template, messages, _ in self._conversations]
            _check_agreement(queries)
        except InputError as error:
            raise InputError(f"cannot find the query in the tokens: {error}; use chat") from None
        return queries[0]

    def _equals_main(self, variant: Variant, main: Variant) -> bool:
        return variant.name not in self.built and super()._equals_main(variant, main)

    def _varied(self, variant: Variant) -> Prompt:
        try:
            prompt = self.given
            if variant.query is not None or variant.system is not None or variant.without_image:
                prompt = self._reworded(variant)
            if variant.image and prompt.images:
                paint = self._painter(variant.image, prompt.images.inputs)
                prompt = replace(prompt, images=Images(prompt.images, paint))
        except InputError as error:
            raise InputError(
                f"cannot build the branch {variant.name!r} from tokens: {error}; "
                f"use chat, or pass branch_inputs={{{variant.name!r}: processor(...)}}"
            ) from None
        return prompt

    def _reworded(self, variant: Variant) -> Prompt:
        prompts = []
        for template, messages, expansion in self._conversations:
            varied = template.render(template.vary(messages, variant))
            if not self.reader().is_known:
                self.reader().check_rewrite(template.render(messages), varied)
            prompts.append(expansion.rewrite(varied))
        prompt, *others = prompts
        _check_agreement([prompt.ids, *(other.ids for other in others)])
        return prompt

    @cached_property
    def _conversations(self) -> list[Recovered]:
        found = self.reader().recover(self.given)
        if self.given.image_positions and not all(one.expansion.replacements for one in found):
            raise InputError("its image tokens are not the chat template's placeholder")
        return found

    def _painter(self, transform: object, inputs: Mapping[str, Any]) -> Callable[[Tensor], Tensor]:
        """Returns the pixel transform that equals a solid image. Padded tiles hide where the image is."""
        images = self.reader().processor.image_processor
        mask, pads = inputs.get("pixel_attention_mask"), {"image_sizes", "aspect_ratio_ids"} & set(inputs)
        is_padded = pads or (mask is not None and not mask.all())
        if not isinstance(transform, Solid) or is_padded or not self.reader().is_known:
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


def _copied(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the inputs in new containers, with each tensor cloned and each array made a tensor."""

    def copy(leaf: object) -> object:
        if isinstance(leaf, np.ndarray):
            return torch.tensor(leaf)
        return leaf.detach().clone() if isinstance(leaf, Tensor) else leaf

    copied: dict[str, Any] = tree_map(copy, dict(inputs))
    return copied


def _check_agreement(results: Sequence[object]) -> None:
    if any(result != results[0] for result in results):
        raise InputError(
            "it is ambiguous, since the chat template writes a system message as it would the first "
            "paragraph of the user's turn"
        )


def _check_padding(hidden: set[int], reader: Callable[[], Reader]) -> None:
    """Refuses a mask that hides text within or after a row, where transformers does more than drop it.

    Such a token still takes a place in a sliding window or a convolution, and the last one is still read.
    """
    if not hidden:
        return
    padding = {min(hidden)}  # Without a processor, any one token may be the padding.
    with suppress(InputError):
        tokenizer = reader().processor.tokenizer
        padding = {tokenizer.pad_token_id, tokenizer.eos_token_id}
    if text := hidden - padding:
        raise InputError(
            f"attention_mask hides the token {min(text)} after a row's start, and it is not padding; "
            "remove such tokens from input_ids, or pad with the tokenizer's pad token"
        )
