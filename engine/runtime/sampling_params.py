"""How a generation picks its tokens and when it stops, built by transformers' own code."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import transformers
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria, StoppingCriteriaList

from .. import internals
from ..errors import InputError
from ..prompts import tokenizer
from .options import GenerationOptions, refusing
from .penalties import Penalties
from .warpers import Processor

# These compute their result from their arguments alone. Any other processor is called exactly once a step.
_STATELESS = {
    getattr(transformers, name, None)
    for name in """EncoderNoRepeatNGramLogitsProcessor EncoderRepetitionPenaltyLogitsProcessor
    EpsilonLogitsWarper EtaLogitsWarper ExponentialDecayLengthPenalty ForcedBOSTokenLogitsProcessor
    ForcedEOSTokenLogitsProcessor InfNanRemoveLogitsProcessor LogitNormalization MinLengthLogitsProcessor
    MinNewTokensLengthLogitsProcessor MinPLogitsWarper NoBadWordsLogitsProcessor NoRepeatNGramLogitsProcessor
    RepetitionPenaltyLogitsProcessor SequenceBiasLogitsProcessor SuppressTokensAtBeginLogitsProcessor
    SuppressTokensLogitsProcessor TemperatureLogitsWarper TopHLogitsWarper TopKLogitsWarper TopPLogitsWarper
    TypicalLogitsWarper""".split()  # noqa: SIM905
} | {Penalties}


def is_stateless(processor: Processor) -> bool:
    return type(processor) in _STATELESS


@dataclass(frozen=True)
class SamplingParams:
    max_new_tokens: int
    processors: Sequence[Processor]
    warpers: Sequence[Processor]
    generators: Sequence[torch.Generator | None]
    """One for each row, if sampling. None is torch's global generator."""
    eos: frozenset[int]
    criteria: Callable[[Tensor, Any], Tensor] | None
    """The stopping criteria other than `eos` and the length, which are checked without reading the device."""
    logprobs: int | None
    greedy: bool
    stateful: bool
    """Whether a processor may keep state."""
    dense: bool
    """Whether they need whole rows of scores."""

    @classmethod
    def of(
        cls,
        options: GenerationOptions,
        ids: Tensor,
        mask: Tensor,
        seeds: Sequence[int | None],
        copy_processors: bool,
    ) -> Self:
        """Builds them for rows with these prompts. `copy_processors` is for shared options."""
        config, length, model = copy.copy(options.config), ids.shape[1], options.model
        own = [
            _private(p, options) if copy_processors else p
            for p in options.callbacks.get("logits_processor", ())
        ]

        if options.penalties:
            own.insert(0, replace(options.penalties, prompt_length=length))
        allowed = options.callbacks.get("prefix_allowed_tokens_fn")

        def build(config: Any) -> list[Processor]:
            return internals.logits_processors(
                model, config, ids, mask, logits_processor=own, prefix_allowed_tokens_fn=allowed
            )

        with refusing(ValueError):
            internals.prepare_length(model, config, ids, options.default_lengths)
            unwarped = copy.copy(config)
            unwarped.do_sample, unwarped.watermarking_config, unwarped.renormalize_logits = False, None, False
            processors = build(unwarped)
            warpers = build(config)[len(processors) :]
            with tokenizer.LOCK:  # stop strings are encoded
                given = options.callbacks.get("stopping_criteria", [])
                criteria = internals.stopping_criteria(model, config, given, options.tokenizer)
        eos = (c.eos_token_id.flatten().tolist() for c in criteria if type(c) is EosTokenCriteria)
        others = (c for c in criteria if type(c) not in (EosTokenCriteria, MaxLengthCriteria))
        generators = [
            None if seed is None else torch.Generator(ids.device).manual_seed(seed)
            for seed in (seeds if config.do_sample else ())
        ]
        return cls(
            max(criteria.max_length - length, 1),
            processors,
            warpers,
            generators,
            eos=frozenset(token for tokens in eos for token in tokens),
            criteria=StoppingCriteriaList(others) or None,
            logprobs=options.logprobs,
            greedy=not generators,
            stateful=not all(map(is_stateless, processors)),
            dense=bool(processors or warpers or generators or options.keeps_scores or options.keeps_logits),
        )


def _private(processor: Processor, options: GenerationOptions) -> Processor:
    """Returns a copy of a processor that may keep state, since one answer must not advance another's."""
    if is_stateless(processor):
        return processor
    try:
        return copy.deepcopy(processor, {id(heavy): heavy for heavy in (options.model, options.tokenizer)})
    except Exception as error:
        raise InputError(
            f"logits_processor: a {type(processor).__name__} may keep state and cannot be copied, so it "
            "can serve only one answer; give each request its own in Task(options=...), and use no gate"
        ) from error
