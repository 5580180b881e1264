"""Prompts for BLIP-2 and InstructBLIP, which have no chat template."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from PIL.Image import Image

from ..errors import InputError
from ..methods.plan import Variant
from .images import load_image
from .messages import IMAGE, Message
from .prompt import Images, Prompt
from .reader import Reader
from .sources import Source, Tokens
from .tokenizer import LockedTokenizer

_QFORMER_TOKENS = 512
_LAST_QUESTION = re.compile(r"(.*\bQuestion: )(.*?)( (?:Short answer|Answer):.*)", re.DOTALL)


@dataclass(frozen=True)
class Wording:
    """A prompt's text, cut around its query."""

    system: str
    before: str
    query: str
    after: str

    @classmethod
    def of_text(cls, text: str) -> Self:
        asked = _LAST_QUESTION.fullmatch(text)
        return cls("", asked[1], asked[2], asked[3]) if asked else cls("", "", text, "")

    @classmethod
    def of_messages(cls, messages: Sequence[Message], bare: bool) -> Self:
        """Writes turns as "Question: … Answer: …". With `bare`, a lone question stands as it is."""
        said = [(m["role"], "".join(part.get("text", "") for part in m["content"])) for m in messages]
        system = said.pop(0)[1] if said[0][0] == "system" else ""
        roles, texts = [role for role, _ in said], [words for _, words in said]
        if not roles or roles != (["user", "assistant"] * len(roles))[: len(roles)]:
            raise InputError(
                "this model takes a system message, and then the user and the assistant in turns"
            )
        if bare and len(texts) == 1:
            return cls(system, "", texts[0], "")
        begun = f" {texts.pop()}" if roles[-1] == "assistant" else ""
        query = texts.pop()
        past = zip(texts[::2], texts[1::2], strict=True)
        before = "".join(f"Question: {question} Answer: {answer} " for question, answer in past)
        return cls(system, f"{before}Question: ", query, f" Answer:{begun}")

    def text(self, variant: Variant | None = None) -> str:
        system = self.system if variant is None or variant.system is None else variant.system
        query = variant.rewrite(self.query) if variant else self.query
        return f"{system}{' ' * bool(system)}{self.before}{query}{self.after}"


class QFormerChat(Source):
    def __init__(
        self,
        reader: Reader,
        messages: object,
        processor_kwargs: Mapping[str, Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self._reader, self._request = reader, reader.load(messages, processor_kwargs or {})
        turns = self._request.messages
        unread = [
            *(chat_template_kwargs or ()),
            *(key for m in turns for key in m.keys() - {"role", "content"}),
        ]
        if unread:
            raise InputError(f"this model has no chat template, so nothing reads {unread[0]!r}; drop it")
        if (count := sum(m["content"].count(IMAGE) for m in turns)) > 1:
            raise InputError(f"this model takes one image, and the request has {count}")
        self._wording = Wording.of_messages(turns, bare=hasattr(reader.processor, "qformer_tokenizer"))
        self._pixels = self._processed(self._request.images)
        self.given = _prompt(reader, self._wording.text(), self._pixels)

    def query(self) -> str:
        return self._wording.query

    def _varied(self, variant: Variant) -> Prompt:
        pixels = None if variant.without_image else self._pixels
        if pixels and variant.image:
            pixels = self._processed([load_image(variant.image(self._request.images[0].copy()))])
        return _prompt(self._reader, self._wording.text(variant), pixels).sharing([self.given])

    def _processed(self, images: Sequence[Image]) -> Mapping[str, Any] | None:
        return self._reader.pixels(images, self._request.options) if images else None


class QFormerTokens(Tokens):
    def query(self) -> str:
        return self._wording.query

    def _reworded(self, variant: Variant) -> Prompt:
        pixels = None if variant.without_image or not self.given.images else self.given.images.inputs
        return _prompt(self.reader(), self._wording.text(variant), pixels).sharing([self.given])

    @cached_property
    def _wording(self) -> Wording:
        reader = self.reader()
        ids = [token for token in self.given.ids if token != self.given.image_token]
        text = reader.processor.tokenizer.decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        if list(_prompt(reader, text, None).ids) != ids:
            raise InputError("its text holds special tokens, or is not as the tokenizer writes it")
        return Wording.of_text(text)


def _prompt(reader: Reader, text: str, pixels: Mapping[str, Any] | None) -> Prompt:
    """Does what the processor does, but keeps text that spells a special token as text."""
    processor, image_token = reader.processor, reader.image_token
    text = reader.codec.unescape(text)
    reader.check_length(text)
    ids = tuple(LockedTokenizer(processor.tokenizer).encode(text, split_special_tokens=True, verbose=False))
    if pixels is None:
        return Prompt(ids, image_token)
    if image_token is None or not processor.num_query_tokens:
        raise InputError("this checkpoint is too old to name its image token; load a newer revision of it")
    inputs = {name: value for name, value in pixels.items() if not name.startswith("qformer")}
    if hasattr(processor, "qformer_tokenizer"):
        own = LockedTokenizer(processor.qformer_tokenizer).encode(
            text, split_special_tokens=True, verbose=False
        )
        if len(own) > _QFORMER_TOKENS:
            raise InputError(f"the prompt has {len(own):,} tokens, and the Q-Former takes {_QFORMER_TOKENS}")
        inputs["qformer_input_ids"] = torch.tensor([own])
    count = processor.num_query_tokens
    return Prompt((image_token,) * count + ids, image_token, Images(inputs, tokens=count))
