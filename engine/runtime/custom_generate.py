"""The engine as the `custom_generate` of `model.generate`."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .. import internals
from ..errors import InputError
from .client import ending_streamer
from .options import CONFIG_FIELDS, OWN_OPTIONS, image_inputs

# transformers gives a callable none of these as the caller gave them.
_WITHHELD = (
    *("streamer", "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "synced_gpus"),
    *("assistant_model", "negative_prompt_ids", "negative_prompt_attention_mask"),
)
_LENGTHS = {"max_length": "max_new_tokens", "min_length": "min_new_tokens"}


def custom_generate(model: Any, generate: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the callable. `generate` is that of the model's engine."""

    def decode(caller: Any, input_ids: Tensor, generation_config: Any, **prepared: Any) -> Any:
        given = internals.variables_of_generate(*_WITHHELD, "inputs_tensor", "kwargs")
        streamer, ids, keywords = (given.pop(name) for name in ("streamer", "inputs_tensor", "kwargs"))
        with ending_streamer(streamer):
            if caller is not model:
                raise InputError("custom_generate belongs to another model; use engine.model.generate")
            own = {name: prepared[name] for name in named if name in prepared}
            options = _settings(model, generation_config) | given | keywords | own
            options |= {"input_ids": ids, "streamer": streamer and _AfterPrompt(streamer)}
            return generate(**options)

    # transformers hands over, untouched, the arguments that a signature names. It would otherwise encode the
    # images itself, refuse our options, and want a tokenizer for the stop strings.
    named = ["method", "seed", "branch_inputs", "stop_strings", *OWN_OPTIONS, *image_inputs(model)]
    parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in named]
    decode.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return decode


def _settings(model: Any, config: Any) -> dict[str, Any]:
    """Returns the arguments that turn the model's own generation config into this prepared one."""
    usual, _ = internals.generation_config(model, None, {})
    settings = {name: getattr(config, name) for name in CONFIG_FIELDS}
    # A total length was worked out from the number of new tokens, if that was given.
    derived = {total for total, new in _LENGTHS.items() if settings[new] is not None}
    return {
        name: value
        for name, value in settings.items()
        if name not in derived and (name == "max_length" or value != getattr(usual, name))
    }


class _AfterPrompt:
    """Passes on the answer alone. transformers has shown the prompt, and the end is ours to announce."""

    def __init__(self, streamer: Any) -> None:
        self._streamer, self._prompted = streamer, False

    def put(self, tokens: Tensor) -> None:
        if self._prompted:
            self._streamer.put(tokens)
        self._prompted = True

    def end(self) -> None:
        pass
