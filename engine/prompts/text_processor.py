"""Lets a text-only model's tokenizer stand where a processor does."""

from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.processing_utils import ProcessingKwargs

from ..errors import InputError
from .messages import Message, joined


def tokenizer_of(processor: Any) -> Any:
    """Returns None if there is none."""
    return (
        processor if isinstance(processor, PreTrainedTokenizerBase) else getattr(processor, "tokenizer", None)
    )


class TextProcessor:
    image_processor = None
    valid_processor_kwargs = ProcessingKwargs

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    @property
    def chat_template(self) -> Any:
        return self.tokenizer.chat_template

    def apply_chat_template(self, messages: Sequence[Message], **options: Any) -> Any:
        """A tokenizer's template takes each message as one string."""
        if not (self.chat_template or options.get("chat_template")):
            raise InputError("this tokenizer has no chat template; use an instruct model, or generate")
        strings = [m if isinstance(m["content"], str) else joined(m, as_string=True) for m in messages]
        return self.tokenizer.apply_chat_template(strings, **options)

    def __call__(self, text: Sequence[str], images: object = None, **options: Any) -> Any:
        # As in a tokenizer's own `apply_chat_template`, the template has written any special tokens.
        return self.tokenizer(
            text, **{"add_special_tokens": False, "return_token_type_ids": False, **options}
        )
