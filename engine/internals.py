"""Everything private that contrafuse uses of transformers' generation code."""

import inspect
from collections.abc import Mapping
from typing import Any

import transformers
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin

from .errors import InputError

SUPPORTED = "5.17 to 5.27"


def default_parameters() -> dict[str, Any]:
    return dict(_private(GenerationConfig, "_get_default_generation_params")())


def generation_config(model: Any, base: Any, arguments: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Returns the arguments merged over both configs, and those that are left for the model."""
    config, rest = _private(model, "_prepare_generation_config")(base, **arguments)
    return config, rest


def prepare_special_tokens(model: Any, config: Any, device: object) -> int | None:
    """Completes the config's special tokens, and returns the one that pads."""
    _private(model, "_prepare_special_tokens")(config, True, device=device)
    pad = _private(config, "_pad_token_tensor")
    return None if pad is None else int(pad)


def attention_mask(model: Any, ids: Tensor, config: Any) -> Any:
    return _private(model, "_prepare_attention_mask_for_generation")(ids, config, {})


def position_ids(model: Any, ids: Tensor, inputs: dict[str, Any]) -> Any:
    return _private(model, "_prepare_position_ids_for_generation")(ids, inputs)


def prepare_length(model: Any, config: Any, ids: Tensor, defaults: Mapping[str, bool]) -> None:
    """Sets the config's `max_length` and `min_length` for these prompts, and checks them."""
    length = ids.shape[1]
    _private(model, "_prepare_generated_length")(
        config, model_input_name="input_ids", input_ids_length=length, inputs_tensor=ids, **defaults
    )
    _private(model, "_validate_generated_length")(config, length, defaults["has_default_max_length"])


def logits_processors(model: Any, config: Any, ids: Tensor, mask: Tensor, **own: Any) -> list[Any]:
    """`own` holds the caller's `logits_processor` and `prefix_allowed_tokens_fn`."""
    prompts = {"input_ids_seq_length": ids.shape[1], "encoder_input_ids": ids, "device": ids.device}
    inputs = {"attention_mask": None if mask.all() else mask}
    return list(_private(model, "_get_logits_processor")(config, model_kwargs=inputs, **prompts, **own))


def stopping_criteria(model: Any, config: Any, own: Any, tokenizer: Any) -> Any:
    return _private(model, "_get_stopping_criteria")(config, own, tokenizer)


def variables_of_generate(*names: str) -> dict[str, Any]:
    """Returns local variables of the call of `model.generate` that this thread is inside."""
    code, frame = inspect.unwrap(GenerationMixin.generate).__code__, inspect.currentframe()
    while frame and frame.f_code is not code:
        frame = frame.f_back
    if frame is None:
        raise InputError("custom_generate is for model.generate to call; call engine.generate yourself")
    if missing := set(names) - frame.f_locals.keys():
        raise _unsupported(f"variable {min(missing)} in generate")
    return {name: frame.f_locals[name] for name in names}


def _private(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise _unsupported(name)
    return getattr(owner, name)


def _unsupported(missing: str) -> InputError:
    return InputError(
        f"transformers {transformers.__version__} has no {missing}, which contrafuse needs; "
        f"install a version from {SUPPORTED}"
    )
