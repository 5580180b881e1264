"""The arguments of `model.generate`, read by transformers' own code. Each takes effect or is refused."""

import copy
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import EosTokenCriteria, GenerationConfig, MaxLengthCriteria, StoppingCriteriaList

from ..errors import InputError
from ..methods.parameters import Count, Seed, check
from ..prompts.batch import TOKEN_INPUTS
from ..workers.shell import Shell
from .batch import Controls
from .picker import Policy
from .reply import Step

_SUPPORTED = frozenset(
    """max_length max_new_tokens min_length min_new_tokens max_time stop_strings do_sample temperature top_k
    top_p min_p top_h typical_p epsilon_cutoff eta_cutoff repetition_penalty encoder_repetition_penalty
    no_repeat_ngram_size encoder_no_repeat_ngram_size bad_words_ids renormalize_logits forced_bos_token_id
    forced_eos_token_id remove_invalid_values exponential_decay_length_penalty suppress_tokens
    begin_suppress_tokens sequence_bias watermarking_config num_return_sequences output_scores output_logits
    return_dict_in_generate pad_token_id bos_token_id eos_token_id disable_compile""".split()  # noqa: SIM905
)
# Refused even where they come from the model's own config, since they would change the result.
_OTHER_SEARCHES = (
    *("num_beams", "penalty_alpha", "dola_layers", "constraints", "force_words_ids", "guidance_scale"),
    *("token_healing", "output_attentions", "output_hidden_states"),
)
_FIELDS = [name for name in vars(GenerationConfig()) if not name.startswith(("_", "transformers_"))]
_NEUTRAL = {**GenerationConfig._get_default_generation_params(), "guidance_scale": 1}
_SPREAD = 0x9E3779B97F4A7C15  # so that the copies of neighbouring seeds do not meet
_CALLBACKS = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "streamer")
_IMAGE_INPUT = re.compile("pixel|image|vision|aspect_ratio|spatial|video")


class Options:
    def __init__(self, model: Any, shell: Shell, tokenizer: Any, arguments: Mapping[str, Any]) -> None:
        arguments = dict(arguments)
        self._model, self.device = model, shell.device
        self._tokenizer = arguments.pop("tokenizer", None) or tokenizer
        self._on_step: Callable[[Step], object] | None = arguments.pop("on_step", None)
        self.callbacks = {name: value for name in _CALLBACKS if (value := arguments.pop(name, None))}
        """The caller's own code. It expects to see the whole batch at every step."""
        base = arguments.pop("generation_config", None)
        arguments["synced_gpus"] = arguments.get("synced_gpus") or None
        for name in ("max_new_tokens", "max_length", "num_return_sequences"):
            check(name, arguments.get(name), Count | None)
        self._by_default = {
            f"has_default_{name}": all(
                value is None
                for value in (
                    arguments.get(name),
                    getattr(base, name, None),
                    getattr(model.generation_config, name),
                )
            )
            for name in ("max_length", "min_length")
        }
        try:
            self.config, rest = model._prepare_generation_config(base, **arguments)
        except (ValueError, TypeError) as error:
            raise InputError(" ".join(str(error).split())) from error
        settings = {name: getattr(self.config, name, None) for name in _OTHER_SEARCHES}
        passed = {
            name: value
            for name in _FIELDS
            if (value := getattr(base, name, None)) != getattr(model.generation_config, name, None)
        }
        passed |= {name: value for name, value in arguments.items() if name not in rest}
        settings |= {name: value for name, value in passed.items() if name not in _SUPPORTED}
        for name, value in settings.items():
            if value != _NEUTRAL.get(name) and (value or name == "use_cache") and value is not None:
                raise InputError(
                    f"{name}={value!r} is not supported: contrafuse decodes greedily or by sampling"
                )
        self.inputs = {name: value for name, value in rest.items() if value is not None}
        """What is left for the model itself."""
        for name in self.inputs:
            pictorial = _IMAGE_INPUT.search(name) and (name in shell.arguments or "video" in name)
            if not pictorial and name not in ("input_ids", "attention_mask", "labels", *TOKEN_INPUTS):
                raise InputError(
                    f"{name} is not an option that contrafuse supports; check its spelling, or drop it"
                )
        model._prepare_special_tokens(self.config, True, device=self.device)
        if isinstance(ids := self.inputs.get("input_ids"), Tensor) and "attention_mask" not in self.inputs:
            mask = model._prepare_attention_mask_for_generation(ids.to(self.device), self.config, {})
            self.inputs["attention_mask"] = mask

    def require_chat(self, lone: bool) -> None:
        """Refuses what makes sense for tokens only."""
        if stray := [
            *self.inputs,
            *(["num_return_sequences"] if self.config.num_return_sequences > 1 else []),
        ]:
            raise InputError(f"{stray[0]} is an argument of generate only")
        if "streamer" in self.callbacks and not lone:
            raise InputError("streamer takes one conversation at a time, not a list")
        if self.config.return_dict_in_generate:
            raise InputError("return_dict_in_generate is an argument of generate only")

    def seed(self, seed: int | None, lone: bool) -> int | None:
        """A request's own. None leaves a lone request to torch's global generator, as transformers does."""
        return (
            seed if seed is not None or lone or not self.config.do_sample else int(torch.randint(2**62, ()))
        )

    def seeds(self, seed: int | None, rows: int) -> list[int | None]:
        """For the rows of `generate`, in which each prompt stands `num_return_sequences` times."""
        check("seed", seed, Seed | None)
        own = [self.seed(seed, rows == 1) for _ in range(rows)]
        return [
            None if s is None else s ^ (row % self.config.num_return_sequences * _SPREAD) % 2**63
            for row, s in enumerate(own)
        ]

    def announce(self, ids: Tensor) -> None:
        """A streamer's first call is the prompt."""
        if "streamer" in self.callbacks:
            self.callbacks["streamer"].put(ids.cpu())

    def controls(self, ids: Tensor, mask: Tensor, seeds: Sequence[int | None]) -> tuple[Controls, int]:
        """For a batch with these prompts; and how many tokens it may generate."""
        config, length = copy.copy(self.config), ids.shape[1]
        try:
            self._model._prepare_generated_length(
                config,
                model_input_name="input_ids",
                input_ids_length=length,
                inputs_tensor=ids,
                **self._by_default,
            )
            self._model._validate_generated_length(config, length, self._by_default["has_default_max_length"])
            policy = self._policy(config, ids, mask, seeds)
            criteria = self._model._get_stopping_criteria(
                config, self.callbacks.get("stopping_criteria", []), self._tokenizer
            )
        except ValueError as error:
            raise InputError(" ".join(str(error).split())) from error
        # The loop checks these two on the host, which spares a device read.
        eos = [
            token
            for c in criteria
            if type(c) is EosTokenCriteria
            for token in c.eos_token_id.flatten().tolist()
        ]
        others = StoppingCriteriaList(
            c for c in criteria if type(c) not in (EosTokenCriteria, MaxLengthCriteria)
        )
        controls = Controls(
            policy,
            eos=frozenset(eos),
            pad=self.pad,
            criteria=others or None,
            streamer=self.callbacks.get("streamer"),
            on_step=self._on_step,
            keeps_scores=bool(config.return_dict_in_generate and config.output_scores),
            keeps_logits=bool(config.return_dict_in_generate and config.output_logits),
        )
        return controls, max(criteria.max_length - length, 1)

    @property
    def pad(self) -> int:
        return 0 if self.config._pad_token_tensor is None else int(self.config._pad_token_tensor)

    def _policy(self, config: Any, ids: Tensor, mask: Tensor, seeds: Sequence[int | None]) -> Policy:
        def build(config: Any) -> list[Any]:
            processors = self._model._get_logits_processor(
                config,
                input_ids_seq_length=ids.shape[1],
                encoder_input_ids=ids,
                prefix_allowed_tokens_fn=self.callbacks.get("prefix_allowed_tokens_fn"),
                logits_processor=self.callbacks.get("logits_processor"),
                device=ids.device,
                model_kwargs={"attention_mask": None if mask.all() else mask},
            )
            return list(processors)

        unwarped = copy.copy(config)
        unwarped.do_sample, unwarped.watermarking_config, unwarped.renormalize_logits = False, None, False
        processors = build(unwarped)
        generators = [
            None if seed is None else torch.Generator(ids.device).manual_seed(seed)
            for seed in (seeds if config.do_sample else ())
        ]
        return Policy(processors, build(config)[len(processors) :], generators)


@contextmanager
def ending(streamer: Any) -> Iterator[None]:
    """Ends a streamer whatever happens, so that a thread which reads it is not left waiting."""
    try:
        yield
    finally:
        if streamer is not None:
            streamer.end()
