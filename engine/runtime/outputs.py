"""The return value of `generate`, shaped as transformers shapes it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.generation.utils import GenerateBeamDecoderOnlyOutput, GenerateDecoderOnlyOutput

from .beam_search import BeamSearch
from .gate import GatedGeneration
from .generation import Generation
from .options import GenerationOptions
from .reply import Reply


@dataclass
class GenerateOutput(GenerateDecoderOnlyOutput):
    replies: list[Reply] | None = None


@dataclass
class BeamOutput(GenerateBeamDecoderOnlyOutput):
    replies: list[Reply] | None = None


def generate_output(
    ids: Tensor, jobs: Sequence[Generation | GatedGeneration], options: GenerationOptions
) -> Any:
    replies = [reply for job in jobs for reply in job.result()]
    sequences: Any = torch.cat(
        [ids, ids.new_tensor(_padded([r.token_ids for r in replies], options.pad))], dim=1
    )
    if not options.config.return_dict_in_generate:
        return sequences
    generations = [job.chosen if isinstance(job, GatedGeneration) else job for job in jobs]
    scores, logits = (
        _by_step([getattr(g, kept) for g in generations], ids.device) for kept in ("scores", "logits")
    )
    searches = [job for job in jobs if isinstance(job, BeamSearch)]
    if not searches:
        return GenerateOutput(sequences=sequences, scores=scores, logits=logits, replies=replies)
    beams = [
        (at * options.config.num_beams, beam)
        for at, job in enumerate(searches)
        for beam in job.finished_beams
    ]
    indices: Any = ids.new_tensor(
        _padded([[first + at for at in beam.ancestry] for first, beam in beams], -1)
    ).int()
    totals: Any = scores and torch.tensor([beam.score for _, beam in beams], device=ids.device)
    return BeamOutput(sequences, totals, scores, logits, indices, replies=replies)


def _padded(rows: Sequence[list[int]], pad: int) -> list[list[int]]:
    length = max(map(len, rows))
    return [row + [pad] * (length - len(row)) for row in rows]


def _by_step(kept: Sequence[Sequence[Tensor]], device: torch.device) -> Any:
    """Returns a [rows, vocabulary] tensor for each step, with zeros for rows that had finished."""
    if not kept[0]:
        return None
    return tuple(
        torch.cat([own[step] if step < len(own) else torch.zeros_like(own[0]) for own in kept]).to(device)
        for step in range(max(map(len, kept)))
    )
