"""The facts about a model against which requests are checked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, Self

from ..errors import InputError
from ..methods.checkpoint import checkpoint_id
from ..prompts.prompt import Prompt


@dataclass(frozen=True)
class ModelLimits:
    depth: int
    context: int
    embeddings: int
    vocabulary: int
    image_token: int | None
    checkpoint: Callable[[], str] = field(compare=False)
    """It reads the weights when it is first called."""

    @classmethod
    def of(cls, model: Any) -> Self:
        text = model.config.get_text_config()
        return cls(
            depth=text.num_hidden_layers,
            context=getattr(text, "max_position_embeddings", None) or 1 << 20,
            embeddings=getattr(model.get_input_embeddings(), "num_embeddings", text.vocab_size),
            vocabulary=vocabulary_size(model),
            image_token=getattr(model.config, "image_token_id", None),
            checkpoint=cache(partial(checkpoint_id, model)),
        )

    def check(self, prompt: Prompt, continuation: Sequence[int] = ()) -> int:
        """Refuses tokens that the model cannot take, and returns how many more it can generate after them."""
        length = len(prompt.ids) + len(continuation)
        if length > self.context:
            raise InputError(
                f"the prompt has {length:,} tokens, but the model's context holds {self.context:,}; "
                "shorten it, or use fewer or smaller images"
            )
        # Some models give the image placeholder an id that has no embedding.
        ids = set(prompt.ids) - {prompt.image_token if prompt.images else None}
        if strays := [token for token in (*ids, *continuation) if not 0 <= token < self.embeddings]:
            raise InputError(
                f"token {strays[0]} is outside the model's vocabulary; use the model's own processor"
            )
        return self.context - length + 1


def vocabulary_size(model: Any) -> int:
    """Returns how many logits the model gives."""
    head = model.get_output_embeddings()
    return int(getattr(head, "out_features", None) or model.config.get_text_config().vocab_size)
