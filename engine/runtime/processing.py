"""The general way to a token, in torch: logits processors, then warpers, then the draw or the best score."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .penalties import Penalties
from .sampling_params import SamplingParams, is_stateless
from .warpers import Draw, Processor, Warped, warp

BANNED = torch.finfo(torch.float32).min


def pick_tokens(
    params: SamplingParams,
    ids: Tensor,
    logits: Tensor,
    contrasted: Tensor | None,
    unmasked: Tensor | None,
    hysteresis: Sequence[float | None],
) -> tuple[Tensor, Tensor, Warped]:
    """Returns the tokens, the plain tokens, and the scores that the tokens were picked from.

    The tensors are float32 [rows, vocabulary]. `contrasted` is None where no rule applies, and `unmasked` is
    the same before the mask. Nothing here waits for the device.
    """
    scores, plain = process(params, ids, logits, contrasted, unmasked)
    plain_tokens, warped = plain.argmax(1), warp(params.warpers, ids, scores)
    if not params.greedy:
        return Draw(logits, params.generators).pick(warped), plain_tokens, warped
    scores = warped.widened(logits.shape[1])
    if scores is plain:
        return plain_tokens, plain_tokens, warped
    best, tokens = scores.max(1)
    for row, margin in enumerate(hysteresis):
        if margin is not None:
            kept = plain_tokens[row, None]
            tokens[row, None] = torch.where(
                best[row] - scores[row].gather(0, kept) <= margin, kept, tokens[row]
            )
    return tokens, plain_tokens, warped


def process(
    params: SamplingParams, ids: Tensor, logits: Tensor, contrasted: Tensor | None, unmasked: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns the scores and the main logits after the processors. A row with no token left is plain."""
    if contrasted is None:
        return (plain := _process(params.processors, ids, logits)), plain
    if not params.processors:
        return contrasted, logits
    if params.stateful:
        scores, plain = _process_once(params.processors, ids, logits, unmasked)
    else:
        scores, plain = (_process(params.processors, ids, each) for each in (contrasted, logits))
    # This also masks again what a processor has turned from −inf back into a number.
    scores = scores.masked_fill(contrasted == -math.inf, -math.inf)
    applies = scores.amax(1, keepdim=True) > BANNED
    if any(isinstance(own, Penalties) and own.logit_bias for own in params.processors):
        # Clients ban and force tokens with a bias, which the mask must not undo.
        applies &= contrasted.gather(1, plain.argmax(1, keepdim=True)) > -math.inf
    return torch.where(applies, scores, plain), plain


def _process(processors: Sequence[Processor], ids: Tensor, scores: Tensor) -> Tensor:
    scores = scores.clone() if processors else scores  # a processor may write in place
    for processor in processors:
        scores = processor(ids, scores)
    return scores


def _process_once(
    processors: Sequence[Processor], ids: Tensor, logits: Tensor, unmasked: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns the processed scores and main logits, with one call of each processor that may keep state.

    Such a processor sees the scores, and only its bans carry over to the main logits.
    """
    if unmasked is None:
        return (processed := _process(processors, ids, logits)), processed
    scores, plain = unmasked.clone(), logits.clone()
    for processor in processors:
        if is_stateless(processor):
            scores, plain = processor(ids, scores), processor(ids, plain)
        else:
            scores = processor(ids, scores)
            plain = plain.masked_fill(scores <= BANNED, -math.inf)
    return scores, torch.where((unmasked == logits).all(1, keepdim=True), scores, plain)
