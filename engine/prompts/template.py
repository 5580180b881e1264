"""A processor's chat template."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jinja2 import TemplateError

from ..errors import InputError
from ..methods.plan import Variant
from . import messages as edit
from .codec import Codec
from .messages import Message

_PROBE = "contrafuseprobe"


@dataclass(frozen=True)
class Template:
    processor: Any
    codec: Codec
    options: Mapping[str, Any] = field(default_factory=dict)
    """Arguments of `apply_chat_template`."""

    def render(self, messages: Sequence[Message], **overrides: Any) -> str:
        """Each image is one placeholder. A last assistant turn is left open, to be continued."""
        prefilled = messages[-1]["role"] == "assistant"
        ending = {"add_generation_prompt": not prefilled, "continue_final_message": prefilled}
        options = {**ending, **self.options, **overrides, "tokenize": False}
        try:
            rendered = str(self.processor.apply_chat_template(list(messages), **options))
            if any(m["role"] == "system" and str(m["content"]) in rendered for m in messages):
                # Llama 3.2's template takes a system message as a string, and prints a list of parts.
                rendered = str(
                    self.processor.apply_chat_template(edit.with_plain_system(messages), **options)
                )
        except (TemplateError, ValueError, TypeError) as error:
            raise InputError(f"the chat template refuses these messages: {error}") from None
        return rendered

    def query(self, messages: Sequence[Message]) -> str:
        """The query's parts, joined as the template joins them."""
        at, run = edit.find_query(messages)
        if not messages[at]["content"][run]:
            return ""
        probe, rendered = self.render(edit.with_query(messages, _PROBE)), self.render(messages)
        before, _, after = probe.partition(_PROBE)
        return rendered.removeprefix(before).removesuffix(after)

    def vary(self, messages: Sequence[Message], variant: Variant) -> Sequence[Message]:
        """The conversation of a variant."""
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

    def _keeps_system(self, messages: Sequence[Message]) -> bool:
        try:
            return _PROBE in self.render(edit.with_system(messages, _PROBE))
        except InputError:
            return False
