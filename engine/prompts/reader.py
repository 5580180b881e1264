"""Runs the processor, once for each distinct image."""

import copy
import hashlib
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from huggingface_hub.errors import StrictDataclassError
from PIL import Image
from torch import Tensor

from ..errors import InputError
from ..lru import LRU
from .batch import split
from .codec import ESCAPE, Codec
from .expansion import Expansion
from .images import is_path, load_image, load_images
from .messages import Message, image_options, normalize, without_empty_keys
from .options import check_scale, processor_options, truncation_length
from .parser import Parser
from .prompt import Prompt
from .template import Template
from .text_processor import TextProcessor, tokenizer_of
from .tokenizer import LOCK, LockedTokenizer

# No tokenizer averages this many characters a token, so longer text is refused untokenised.
_CHARACTERS_PER_TOKEN = 32
# A processor counts tokens only after it has made every image's pixels, which can take gigabytes. So a long
# list is tried at these lengths, and dropped as soon as its start is too much.
_TRIAL_IMAGES = (8, 16, 32, 64, 128)
_UNTRUNCATED = {"truncation": False, "max_length": None, "padding": False}


@dataclass(frozen=True)
class Loaded:
    """Holds a request's messages in normal form, its images and its processor options, all as copies."""

    messages: list[Message]
    images: list[Image.Image]
    options: dict[str, Any]


class Recovered(NamedTuple):
    """Holds a conversation, up to its last user turn, that the template turns into a given prompt."""

    template: Template
    messages: list[Message]
    expansion: Expansion


class Reader:
    """Turns conversations into prompts and back. Several threads may use it at once."""

    codec: Codec
    """It knows the control tokens as of the last `load` or `recover`, which begin every request."""

    def __init__(
        self, processor: Any, image_token: int | None, context: int, cache_bytes: int, is_known: bool = True
    ) -> None:
        """`is_known` says that the processor expands an image alike whatever text is around it."""
        self.is_known = is_known
        self.given_processor, self.image_token, self._context = processor, image_token, context
        self.processor: Any = TextProcessor(processor) if tokenizer_of(processor) is processor else processor
        self._parsers: dict[tuple[Codec, bool, bool | None], Parser] = {}
        self._processed: LRU[Expansion] = LRU(cache_bytes)
        self._settings: object = None
        self._end_of_turn: list[int] | None = None
        self._refresh()

    def clear(self) -> None:
        """Forgets the processed images and the template's delimiters."""
        with LOCK:
            self._processed.clear()
            self._parsers.clear()

    def check(self, messages: object) -> None:
        """Refuses malformed messages and missing files, without decoding any image."""
        for source in normalize(messages, str)[1]:
            if is_path(source) and not os.path.isfile(source):  # noqa: PTH113 (it never raises)
                load_image(source)

    def load(self, messages: object, processor_kwargs: Mapping[str, Any]) -> Loaded:
        """Reads a request, after which the caller may change anything that it gave."""
        self._refresh()
        normal, sources = normalize(messages, self.codec.escape)
        if sources and getattr(self.processor, "image_processor", None) is None:
            raise InputError(
                "this model takes text alone; leave out the images, or load its processor if it has one"
            )
        options = processor_options(self.processor, processor_kwargs, image_options(messages))
        check_scale(self.processor, options, sources)
        images: list[Image.Image] = []
        for image in load_images(sources):
            images.append(image)
            if len(images) in _TRIAL_IMAGES and len(sources) >= 2 * len(images):
                trial = self._process(self._placeholder * len(images), images, options | _UNTRUNCATED)
                if (tokens := len(trial.ids)) > self._context:
                    raise InputError(
                        f"the first {len(images)} of the {len(sources)} images take {tokens:,} tokens, but "
                        f"the model's context holds {self._context:,}; use fewer or smaller images"
                    )
        return Loaded(without_empty_keys(normal), images, options)

    def read(
        self,
        rendered: str,
        images: Sequence[Image.Image],
        options: dict[str, Any],
        known: Expansion | None = None,
    ) -> tuple[Prompt, Expansion | None]:
        """Returns the processor's prompt, and its expansion unless the processor also changes the text.

        `known` is the expansion of another conversation about these images, which saves processing them.
        """
        self.check_length(rendered)
        limit = truncation_length(self.processor, options)
        whole, expansion = self._expand(
            rendered, images, options if limit == math.inf else options | _UNTRUNCATED, known
        )
        if len(whole.ids) <= limit:
            return whole, expansion
        if ESCAPE in rendered:
            raise InputError(
                f"the prompt has {len(whole.ids):,} tokens and spells a control token, so it cannot be "
                f"truncated to max_length={limit}; shorten it"
            )
        return self._process(rendered, images, options).sharing([whole]), expansion

    def end_of_turn(self) -> list[int]:
        """Returns the control token with which the chat template ends an answer, if it has one."""
        self._refresh()
        if self._end_of_turn is None:
            self._end_of_turn = Template(self.processor, self.codec).end_of_turn()
        return self._end_of_turn

    def check_length(self, text: str) -> None:
        if len(text) > _CHARACTERS_PER_TOKEN * self._context:
            raise InputError(
                f"the prompt has {len(text):,} characters, far more than the model's context of "
                f"{self._context:,} tokens holds; shorten it"
            )

    def pixels(self, images: Sequence[Image.Image], options: Mapping[str, Any]) -> dict[str, Any]:
        """Runs the image processor alone."""
        with _reporting_refusals():
            return dict(self.processor.image_processor(images, **options, return_tensors="pt"))

    def recover(self, prompt: Prompt) -> list[Recovered]:
        """Returns the conversation behind some tokens, or several if the template writes them alike."""
        self._refresh()
        # The one common option that changes past turns: GLM then ends each of the user's with "/nothink".
        thinking = (False, None) if "enable_thinking" in str(self.processor.chat_template) else (None,)
        for switch in thinking:
            with suppress(InputError):
                return self._recover(prompt, switch)
        self._parsers.clear()  # A template may print today's date.
        return self._recover(prompt, None)

    def check_rewrite(self, given: str, varied: str) -> None:
        """Refuses to carry an expansion over to other text, unless that works for stand-in images."""
        if self.is_known or self._placeholder not in varied:
            return
        images = [_stand_in()] * given.count(self._placeholder)
        rewritten = self._align(self._process(given, images, {}), given).rewrite(varied)
        if rewritten.ids != self._process(varied, images, {}).ids:
            raise InputError("what the processor writes for an image depends on the text around it")

    def _refresh(self) -> None:
        """Drops all that was derived from the processor if it has been changed in place."""
        processor, tokenizer = self.processor, self.processor.tokenizer
        images = getattr(processor, "image_processor", None)
        with LOCK:
            settings = (
                tokenizer,
                tokenizer.added_tokens_decoder,
                tokenizer.bos_token,
                # This shows which special tokens the tokenizer adds, however that was set.
                tokenizer("a", verbose=False)["input_ids"],
                getattr(tokenizer, "split_special_tokens", False),
                type(images),
                repr(getattr(images, "__dict__", None)),
                getattr(processor, "chat_template", None),
                repr([v for v in vars(processor).values() if isinstance(v, int | float | str | list | dict)]),
            )
            if settings != self._settings:
                self.clear()
                self._placeholder = str(getattr(processor, "image_token", None) or "<image>")
                self.codec = Codec(tokenizer, self._placeholder, str(getattr(processor, "chat_template", "")))
                self._end_of_turn = None
                self._settings = settings

    def _expand(
        self, rendered: str, images: Sequence[Image.Image], options: dict[str, Any], known: Expansion | None
    ) -> tuple[Prompt, Expansion | None]:
        # With several images, where one expansion ends is known only for the text that they stood in.
        key = self._key(rendered, images[0], options) if len(images) == 1 and not known else None
        if not self.is_known:
            key = known = None
        with LOCK:
            known = known or self._processed.get(key)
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
            with LOCK:
                self._processed.put(key, expansion, size)
        return rewritten, expansion

    def _key(self, rendered: str, image: Image.Image, options: Mapping[str, Any]) -> tuple[object, ...]:
        # The codec stands for the processor's settings, since each change of them makes a new one.
        pixels = hashlib.sha256(image.tobytes()).digest()
        return self.codec, image.size, pixels, repr(options), self._has_bos(rendered)

    def _has_bos(self, rendered: str) -> bool:
        bos = self.processor.tokenizer.bos_token
        return bool(bos) and rendered.startswith(bos)

    def _process(self, rendered: str, images: Sequence[Image.Image], options: Mapping[str, Any]) -> Prompt:
        defaults = {"add_special_tokens": False} if self._has_bos(rendered) else {}
        # Only the tokenizer is locked, so that threads process their images side by side.
        processor = copy.copy(self.processor)
        processor.tokenizer = LockedTokenizer(processor.tokenizer)
        with _reporting_refusals():
            inputs = processor(
                text=[rendered],
                images=[list(images)] if images else None,
                **{**defaults, **options, "return_tensors": "pt"},
            )
        return split(inputs, self.image_token)[0]

    def _align(self, prompt: Prompt, rendered: str) -> Expansion:
        bos = self.processor.tokenizer.bos_token_id
        return Expansion.align(prompt, rendered, self.codec, self._placeholder, bos)

    def _recover(self, prompt: Prompt, thinking: bool | None) -> list[Recovered]:
        options = {"add_generation_prompt": False} | (
            {} if thinking is None else {"enable_thinking": thinking}
        )
        codec, with_images = self.codec, prompt.images is not None
        template, key = Template(self.processor, codec, options), (codec, with_images, thinking)
        parser = self._parsers[key] = self._parsers.get(key) or Parser.learn(
            template, self._placeholder, with_images, self._expanded_placeholder, self.is_known
        )
        controls = {codec.controls[token] for token in set(prompt.ids) & codec.controls.keys()}
        spelled, tokenizer = codec.spell(prompt.ids), self.processor.tokenizer
        parsed = parser.parse(spelled, controls, tokenizer.bos_token or "")
        # A prompt written by hand may end each answer with the end token, where the template has a space.
        if (tight := f"{tokenizer.eos_token}{parser.to_user.strip()}") in spelled:
            template = replace(
                template, respelling=(f"{tokenizer.eos_token}{parser.to_user.rstrip()}", tight)
            )
        rendered = [template.render(messages) for messages in parsed]
        # A conversation that renders shorter than another has lost white space that the prompt holds.
        longest = max(map(len, rendered))
        return [
            Recovered(template, messages, self._align(prompt, text))
            for messages, text in zip(parsed, rendered, strict=True)
            if len(text) == longest
        ]

    def _expanded_placeholder(self) -> str:
        """Returns what the processor writes for an image that a word follows."""
        options = {"add_special_tokens": False}
        return self.codec.spell(
            self._process(f"{self._placeholder}a", [_stand_in()], options).ids
        ).rpartition("a")[0]


def _stand_in() -> Image.Image:
    return Image.new("RGB", (64, 64), "grey")


@contextmanager
def _reporting_refusals() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, StrictDataclassError) as error:
        raise InputError(f"the processor refuses this request: {' '.join(str(error).split())}") from error
