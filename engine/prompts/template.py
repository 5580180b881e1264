"""Renders conversations with a processor's chat template."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import _get_template_variables

from ..errors import InputError
from ..methods.plan import Variant
from ..thoughts import with_thought_closed
from . import messages as edit
from .codec import Codec
from .messages import Message

_PROBE = "contrafuseprobe"
_RENDERING_OPTIONS = ("chat_template", "add_generation_prompt", "continue_final_message")
_USUAL_ROLES = ("system", "user", "assistant")
# For each processor's codec, a template's source and a role: what `Template._needs_joining` has found.
_quirks: WeakKeyDictionary[Codec, dict[tuple[str, str], bool | None]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Template:
    processor: Any
    codec: Codec
    options: Mapping[str, Any] = field(default_factory=dict)
    """These are passed to `apply_chat_template`."""
    closes_thought: bool = False
    """Whether a thought that the template opens is closed at once, so that the answer comes next."""
    respelling: tuple[str, str] = ("", "")
    """The first of these is replaced by the second in all that is rendered."""

    def check(self, messages: Sequence[Message]) -> None:
        """Refuses an option, a role or a key of a message that the template would ignore."""
        for name, value in self.options.items():
            if value is not None and name not in _RENDERING_OPTIONS and name not in self._variables():
                raise InputError(
                    f"chat_template_kwargs: the chat template does not read {name!r}; "
                    "drop it, or move it to processor_kwargs if it is the processor's"
                )
        for at, message in enumerate(messages):
            before, after = messages[:at], messages[at + 1 :]
            if message["role"] not in _USUAL_ROLES and self._renders_alike(messages, [*before, *after]):
                raise InputError(
                    f"message {at + 1}: the chat template drops the role {message['role']!r}; "
                    "use 'system', 'user' or 'assistant'"
                )
            for key in message:
                if key in ("role", "content") or self._reads(key):
                    continue
                without = {name: value for name, value in message.items() if name != key}
                if self._renders_alike(messages, [*before, without, *after]):
                    raise InputError(f"message {at + 1}: the chat template does not read {key!r}; drop it")

    def render(self, messages: Sequence[Message], **overrides: Any) -> str:
        """Returns the prompt's text, with one placeholder for each image and a last assistant turn open."""
        quirks = (self._needs_joining(message["role"]) for message in messages)
        taken = [
            m if as_string is None else edit.joined(m, as_string)
            for m, as_string in zip(messages, quirks, strict=True)
        ]
        rendered = self._apply(taken, **{**self._arguments(messages), **overrides}).replace(*self.respelling)
        return with_thought_closed(rendered) if self.closes_thought else rendered

    def end_of_turn(self) -> list[int]:
        """Returns the control token that follows an answer, if one does."""
        user, answer = edit.turn("user", edit.text("a")), edit.turn("assistant", edit.text(_PROBE))
        try:
            after = self.render([user, answer, user]).partition(_PROBE)[2].lstrip()
        except (InputError, AttributeError):
            return []
        return [token for token, spelling in self.codec.controls.items() if after.startswith(spelling)][:1]

    def query(self, messages: Sequence[Message]) -> str:
        """Returns the query's parts, joined as the template joins them."""
        at, run = edit.find_query(messages)
        if not messages[at]["content"][run]:
            return ""
        probe, rendered = self.render(edit.with_query(messages, _PROBE)), self.render(messages)
        before, _, after = probe.partition(_PROBE)
        return rendered.removeprefix(before).removesuffix(after)

    def vary(self, messages: Sequence[Message], variant: Variant) -> Sequence[Message]:
        """Returns the conversation with the variant's edits of its text and of its image parts."""
        if isinstance(variant.query, str):  # the query itself is escaped already, where it should be
            variant = replace(variant, query=self.codec.escape(variant.query))
        if variant.query is not None:
            messages = edit.with_query(messages, variant.rewrite(self.query(messages)))
        if variant.without_image:
            messages = edit.without_images(messages)
        if variant.system is not None:
            place = edit.with_system if self._keeps_system(messages) else edit.with_opening
            messages = place(messages, self.codec.escape(variant.system))
        return messages

    def _apply(self, messages: Sequence[Message], **options: Any) -> str:
        try:
            return str(self.processor.apply_chat_template(list(messages), **{**options, "tokenize": False}))
        except (TemplateError, ValueError, TypeError) as error:
            raise InputError(f"the chat template refuses these messages: {error}") from None

    def _needs_joining(self, role: str) -> bool | None:
        """Returns None if the template reads all of the role's parts, or else whether it wants a string.

        Some read only the first part. Others expect a string, and print a list as Python or JSON.
        """
        known, key = _quirks.setdefault(self.codec, {}), (self._source(), role)
        if key not in known and role in ("system", "developer", "assistant", "tool"):
            parts = [edit.text(f"{_PROBE}a"), edit.text(f"{_PROBE}b")]
            listed, as_string = (self._probe({"role": role, "content": own}) for own in (parts, f"{_PROBE}a"))
            is_printed = any(f"{quote}type{quote}" in listed for quote in "'\"")
            if f"{_PROBE}a" in as_string and (f"{_PROBE}a" not in listed or is_printed):
                known[key] = True
            else:
                known[key] = False if f"{_PROBE}a" in listed and f"{_PROBE}b" not in listed else None
        return known.get(key)

    def _probe(self, message: Message) -> str:
        user = edit.turn("user", edit.text("a"))
        chosen = {name: value for name, value in self.options.items() if name == "chat_template"}
        try:
            return self._apply(
                [message, user] if message["role"] == "system" else [user, message, user], **chosen
            )
        except InputError:
            return ""

    def _arguments(self, messages: Sequence[Message]) -> dict[str, Any]:
        prefilled = messages[-1]["role"] == "assistant"
        usual = {"add_generation_prompt": not prefilled, "continue_final_message": prefilled}
        if self.closes_thought and "enable_thinking" in self._variables():
            usual["enable_thinking"] = False  # Some models open their thought themselves.
        return {**usual, **self.options}

    def _source(self) -> str:
        templates, chosen = self.processor.chat_template, self.options.get("chat_template")
        if isinstance(templates, Mapping):
            return str(templates.get(chosen or "default", chosen))
        return str(chosen or templates)

    def _variables(self) -> frozenset[str]:
        try:
            return frozenset(_get_template_variables(self._source())) - {"messages"}
        except TemplateError as error:
            raise InputError(f"the chat template is not valid Jinja: {error}") from None

    def _reads(self, key: str) -> bool:
        """Tells whether the template looks this key up in a message, though it may then print nothing."""
        source, name = self._source(), re.escape(str(key))
        # A variable holds a message if the template asks it for its role.
        message = "|".join(set(re.findall(r"(\w+)(?:\.role\b|\[.role.\])", source))) or "(?!)"
        lookup = rf"\b(?:{message})(?:\.|\[.|\.get\(.){name}\b|['\"]{name}['\"] (?:not )?in (?:{message})\b"
        return re.search(lookup, source) is not None

    def _renders_alike(self, messages: Sequence[Message], others: Sequence[Message]) -> bool:
        rendered = self.render(messages)
        try:
            return bool(others) and self.render(others, **self._arguments(messages)) == rendered
        except InputError:
            return False

    def _keeps_system(self, messages: Sequence[Message]) -> bool:
        try:
            return _PROBE in self.render(edit.with_system(messages, _PROBE))
        except InputError:
            return False
