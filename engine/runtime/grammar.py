"""Structured output: llguidance says which tokens keep an answer within its JSON schema."""

import json
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from ..prompts.tokenizer import LOCK

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_SCHEMA_CHARACTERS = 100_000

_FORMS = '{"type": "json_object"} or {"type": "json_schema", "json_schema": {"schema": {...}}}'
# Given a choice of white space, a small model often writes nothing else until its tokens run out.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_vocabularies: WeakKeyDictionary[Any, dict[tuple[object, ...], "LLTokenizer"]] = WeakKeyDictionary()


def schema_of(response_format: Any) -> str | None:
    """Returns the JSON schema that a `response_format` in OpenAI's form asks for, or None for free text."""
    if response_format is None:
        return None
    given = dict(response_format) if isinstance(response_format, Mapping) else {}
    kind, wrapper = given.pop("type", None), given.pop("json_schema", None)
    if given or kind not in ("text", "json_object", "json_schema"):
        raise InputError(f"response_format must be {_FORMS}")
    if kind != "json_schema" and wrapper is None:
        return None if kind == "text" else '{"type": "object"}'
    if kind != "json_schema" or not (
        isinstance(wrapper, Mapping) and isinstance(wrapper.get("schema"), dict)
    ):
        raise InputError(f"response_format must be {_FORMS}")
    try:
        schema = json.dumps(wrapper["schema"], allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"response_format: the schema is not JSON: {error}") from None
    if len(schema) > MAX_SCHEMA_CHARACTERS:
        raise InputError(
            f"response_format: the schema has {len(schema):,} characters; "
            f"the limit is {MAX_SCHEMA_CHARACTERS:,}"
        )
    return schema


def byte_vocabulary(tokenizer: Any, size: int, eos: Collection[int]) -> "LLTokenizer":
    """Returns each token's bytes as llguidance holds them. They take up to a second to read, and are kept."""
    from llguidance.hf import from_tokenizer

    with LOCK:
        known, key = _vocabularies.setdefault(tokenizer, {}), (len(tokenizer), size, *sorted(eos))
        if key not in known:
            try:
                known[key] = from_tokenizer(tokenizer, max(size, len(tokenizer)), sorted(eos) or None)
            except ValueError as error:
                raise InputError(f"llguidance cannot read this model's tokenizer: {error}") from None
        return known[key]


class Grammar:
    """Follows one answer."""

    def __init__(self, matcher: "LLMatcher", after: int | None = None) -> None:
        """It applies once the token `after` has come, which is the end of a thought."""
        self._matcher, self._after = matcher, after

    @classmethod
    def compile(cls, schema: str, tokenizer: Any, vocabulary: int, eos: Collection[int]) -> Self:
        from llguidance import LLMatcher, LLParserLimits

        if tokenizer is None or not eos:
            raise InputError("response_format needs the model's processor, and an eos_token_id")
        try:
            grammar = LLMatcher.grammar_from_json_schema(schema, overrides=_LAYOUT)
        except ValueError as error:
            raise InputError(f"response_format: cannot use this schema: {error}") from None
        limits = LLParserLimits(verbose_errors=False)
        made = cls(
            LLMatcher(byte_vocabulary(tokenizer, vocabulary, eos), grammar, log_level=0, limits=limits)
        )
        made._check("cannot use this schema")
        return made

    def fork(self, after: int | None = None) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._after if after is None else after)

    def ban(self, logits: Tensor) -> None:
        """Sets to −inf the logit of each token that cannot come next."""
        if self._after is None:
            bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            self._check("the schema is too complex to follow")
            banned = np.unpackbits(~bits, count=len(logits), bitorder="little").view(np.bool_)
            logits.masked_fill_(torch.from_numpy(banned).to(logits.device), -torch.inf)

    def forced(self) -> list[int]:
        """Returns the next tokens for as long as the schema leaves no choice."""
        return self._matcher.compute_ff_tokens() if self._after is None else []

    def advance(self, token: int) -> None:
        if self._after is None:
            self._matcher.consume_token(token)
            self._check("the other options ban every token that the schema allows")
        elif token == self._after:
            self._after = None

    def _check(self, fault: str) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().strip().partition("\n")[0]
            raise InputError(f"response_format: {fault}: {cause:.300}")
