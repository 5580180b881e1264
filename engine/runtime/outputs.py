"""The return value of `generate`, shaped as transformers shapes it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.generation.utils import GenerateDecoderOnlyOutput

from .gate import GatedGeneration
from .generation import Generation
from .options import GenerationOptions
from .reply import Reply


@dataclass
class GenerateOutput(GenerateDecoderOnlyOutput):
    replies: list[Reply] | None = None


def generate_output(
    ids: Tensor, jobs: Sequence[Generation | GatedGeneration], options: GenerationOptions
) -> Any:
    replies = [reply for job in jobs for reply in job.result()]
    steps = max(len(reply.token_ids) for reply in replies)
    padded = [reply.token_ids + [options.pad] * (steps - len(reply.token_ids)) for reply in replies]
    sequences: Any = torch.cat([ids, ids.new_tensor(padded)], dim=1)
    if not options.config.return_dict_in_generate:
        return sequences
    generations = [job.chosen if isinstance(job, GatedGeneration) else job for job in jobs]
    return GenerateOutput(
        sequences=sequences,
        scores=_by_step([generation.scores for generation in generations], steps, ids.device),
        logits=_by_step([generation.logits for generation in generations], steps, ids.device),
        replies=replies,
    )


def _by_step(kept: Sequence[Sequence[Tensor]], steps: int, device: torch.device) -> Any:
    """Returns a [rows, vocabulary] tensor for each step, with zeros for rows that had finished."""
    if not kept[0]:
        return None
    return tuple(
        torch.cat([own[step] if step < len(own) else torch.zeros_like(own[0]) for own in kept]).to(device)
        for step in range(steps)
    )
