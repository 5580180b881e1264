"""The arguments of `model.generate`, read by transformers' own code. Each takes effect or is refused."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from .. import internals
from ..errors import InputError
from ..methods.parameters import Count, check
from ..prompts.batch import TOKEN_INPUTS
from ..qformer import language_model_of
from ..workers.model_view import input_device
from .grammar import schema_of
from .limits import vocabulary_size
from .penalties import Penalties
from .reply import Step

MAX_LOGPROBS = 20
OWN_OPTIONS = (
    *("on_step", "logprobs", "response_format", "use_model_defaults"),
    *("presence_penalty", "frequency_penalty", "logit_bias", "stop"),
)
"""Those that `model.generate` lacks."""
CONFIG_FIELDS = [name for name in vars(GenerationConfig()) if not name.startswith(("_", "transformers_"))]

_SUPPORTED = frozenset(
    """max_length max_new_tokens min_length min_new_tokens max_time stop_strings do_sample temperature top_k
    top_p min_p top_h typical_p epsilon_cutoff eta_cutoff repetition_penalty encoder_repetition_penalty
    no_repeat_ngram_size encoder_no_repeat_ngram_size bad_words_ids renormalize_logits forced_bos_token_id
    forced_eos_token_id remove_invalid_values exponential_decay_length_penalty suppress_tokens
    begin_suppress_tokens sequence_bias watermarking_config num_return_sequences output_scores output_logits
    return_dict_in_generate pad_token_id bos_token_id eos_token_id disable_compile num_beams
    length_penalty early_stopping guidance_scale""".split()  # noqa: SIM905
)
# Refused even where they come from the model's own config, since they would change the result.
_OTHER_SEARCHES = (
    *("num_beam_groups", "penalty_alpha", "dola_layers", "constraints", "force_words_ids"),
    *("token_healing", "output_attentions", "output_hidden_states"),
)
_NEUTRAL = {**internals.default_parameters(), "guidance_scale": 1}
# These fields say which tokens a model may use, and not how to choose among them.
_ABOUT_TOKENS = re.compile("token_id|suppress_tokens|bad_words|stop_strings")
_GREEDY_TEMPERATURE = 1e-5
_SPREAD = 0x9E3779B97F4A7C15  # so that the copies of neighbouring seeds do not meet
_CALLBACKS = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "streamer")
_IMAGE_INPUT = re.compile("pixel|image|vision|aspect_ratio|spatial|video|qformer")
_OUTPUTS = ("return_dict_in_generate", "output_scores", "output_logits")


class GenerationOptions:
    """The options of one call, or of one task that has its own."""

    def __init__(
        self, model: Any, tokenizer: Any, arguments: Mapping[str, Any], end_of_turn: Sequence[int] = ()
    ) -> None:
        """`end_of_turn` also ends an answer, unless the caller names the tokens that do."""
        arguments, self._image_inputs = dict(arguments), image_inputs(model)
        model = language_model_of(model)
        self.model, self.device = model, input_device(model)
        self.tokenizer = arguments.pop("tokenizer", None) or tokenizer
        self.on_step: Callable[[Step], object] | None = arguments.pop("on_step", None)
        self.logprobs: int | None = arguments.pop("logprobs", None)
        if self.logprobs is not None and (
            type(self.logprobs) is not int or not 0 <= self.logprobs <= MAX_LOGPROBS
        ):
            raise InputError(f"logprobs must be an integer from 0 to {MAX_LOGPROBS}, not {self.logprobs!r}")
        self.schema = schema_of(arguments.pop("response_format", None))
        self.stops = _stops(arguments.pop("stop", None))
        self.penalties = Penalties.take(arguments, vocabulary_size(model))
        self.callbacks = {name: value for name in _CALLBACKS if (value := arguments.pop(name, None))}
        """The caller's own code. It expects to see the whole batch at every step."""
        for name, value in {"on_step": self.on_step, **self.callbacks}.items():
            if name in ("logits_processor", "stopping_criteria") and not isinstance(value, list | tuple):
                raise InputError(f"{name} must be a list, not a {type(value).__name__}")
            if name in ("on_step", "prefix_allowed_tokens_fn") and not (value is None or callable(value)):
                raise InputError(f"{name} must be a function, not {value!r}")
        negative = [
            arguments.pop(name, None) for name in ("negative_prompt_ids", "negative_prompt_attention_mask")
        ]
        base = arguments.pop("generation_config", None)
        arguments["synced_gpus"] = arguments.get("synced_gpus") or None
        for name in ("max_new_tokens", "max_length", "num_return_sequences", "num_beams"):
            check(name, arguments.get(name), Count | None)
        check("length_penalty", arguments.get("length_penalty"), float | None)
        sources = arguments, vars(base) if base else {}, vars(model.generation_config)
        self.default_lengths = {
            f"has_default_{name}": all(source.get(name) is None for source in sources)
            for name in ("max_length", "min_length")
        }
        check("use_model_defaults", follows_model := arguments.pop("use_model_defaults", True), bool)
        with refusing(ValueError, TypeError):
            neutral = {} if follows_model else _undoing(model.generation_config, base)
            self.config, rest = internals.generation_config(model, base, neutral | arguments)
        self._passed = {
            name: value
            for name in CONFIG_FIELDS
            if (value := getattr(base, name, None)) != getattr(model.generation_config, name, None)
        } | {name: value for name, value in arguments.items() if name not in rest}
        self.inputs = {name: value for name, value in rest.items() if value is not None}
        """What is left for the model itself."""
        if self.config.do_sample and _is_greedy(self.config):
            self.config.do_sample = False
        self._refuse_unsupported()
        self.guidance_scale: float | None = (
            None if self.config.guidance_scale == 1 else self.config.guidance_scale
        )
        self.negative_ids, self.negative_mask = negative
        if self.config.guidance_scale is None and any(given is not None for given in negative):
            raise InputError("negative_prompt_ids takes effect only with guidance_scale")
        self.config.guidance_scale = None  # it becomes a branch, and not one of transformers' processors
        if self._passed.get("eos_token_id") is None and (eos := self.config.eos_token_id) is not None:
            eos = torch.as_tensor(eos).flatten().tolist()
            self.config.eos_token_id = eos + [token for token in end_of_turn if token not in eos]
        self.pad = internals.prepare_special_tokens(model, self.config, self.device) or 0
        if isinstance(ids := self.inputs.get("input_ids"), Tensor) and "attention_mask" not in self.inputs:
            self.inputs["attention_mask"] = internals.attention_mask(model, ids.to(self.device), self.config)
        self.keeps_scores = bool(self.config.return_dict_in_generate and self.config.output_scores)
        self.keeps_logits = bool(self.config.return_dict_in_generate and self.config.output_logits)

    def require_messages(self) -> None:
        """Refuses what makes sense only where tokens go in and come out."""
        stray = [*self.inputs, *(name for name in _OUTPUTS if self._passed.get(name))]
        stray += ["guidance_scale"] if self.guidance_scale is not None else []
        if stray or self.config.num_return_sequences > 1:
            raise InputError(f"{[*stray, 'num_return_sequences'][0]} is an argument of generate only")
        self.keeps_scores = self.keeps_logits = False

    def seed(self, seed: int | None, single: bool, copy: int = 0) -> int | None:
        """Returns a request's own seed, or that of one of its `num_return_sequences` copies.

        None leaves a lone request to torch's global generator, as transformers does.
        """
        if seed is None and not single and self.config.do_sample:
            seed = int(torch.randint(2**62, ()))
        return None if seed is None else seed ^ (copy * _SPREAD) % 2**63

    def _refuse_unsupported(self) -> None:
        if self.config.num_beams > 1 and (self.config.do_sample or "streamer" in self.callbacks):
            other = "do_sample=True" if self.config.do_sample else "a streamer"
            raise InputError(f"num_beams={self.config.num_beams} cannot be combined with {other}")
        if self.config.num_beams > 1 and self.stops:
            raise InputError("stop cannot be combined with num_beams; use stop_strings")
        for name in ("length_penalty", "early_stopping") if self.config.num_beams == 1 else ():
            if self._passed.get(name) not in (None, _NEUTRAL[name]):
                raise InputError(f"{name} takes effect only with num_beams above 1")
        settings = {name: getattr(self.config, name, None) for name in _OTHER_SEARCHES}
        settings |= {name: value for name, value in self._passed.items() if name not in _SUPPORTED}
        for name, value in settings.items():
            if value != _NEUTRAL.get(name) and (value or name == "use_cache") and value is not None:
                raise InputError(
                    f"{name}={value!r} is not supported: use greedy search, sampling or beam search"
                )
        for name in self.inputs.keys() - {"input_ids", "attention_mask", "labels", *TOKEN_INPUTS}:
            if name not in self._image_inputs and "video" not in name:
                raise InputError(
                    f"{name} is not an option that contrafuse supports; check its spelling, or drop it"
                )


def image_inputs(model: Any) -> list[str]:
    return list(filter(_IMAGE_INPUT.search, inspect.signature(type(model).forward).parameters))


def _stops(given: Any) -> tuple[str, ...]:
    stops = [given] if isinstance(given, str) else given or ()
    if not isinstance(stops, list | tuple) or not all(isinstance(stop, str) and stop for stop in stops):
        raise InputError(f"stop must be text or a list of texts, none of them empty, not {given!r:.80}")
    return tuple(stops)


def _is_greedy(config: Any) -> bool:
    """Some checkpoints ask for greedy decoding by sampling from one token, or at almost no temperature."""
    is_cold = isinstance(config.temperature, float) and 0 < config.temperature <= _GREEDY_TEMPERATURE
    return is_cold or config.top_k == 1 or config.top_p == 0


def _undoing(checkpoint: Any, base: Any) -> dict[str, Any]:
    """Returns transformers' default for each way of decoding that only the checkpoint's config asks for."""
    return {
        name: _NEUTRAL.get(name)
        for name in CONFIG_FIELDS
        if getattr(checkpoint, name, None) is not None and getattr(base, name, None) is None
        if not _ABOUT_TOKENS.search(name) and not name.startswith("max_")
    }


@contextmanager
def refusing(*kinds: type[Exception]) -> Iterator[None]:
    """Turns transformers' complaint about an option into one line."""
    try:
        yield
    except kinds as error:
        raise InputError(" ".join(str(error).split())) from error
