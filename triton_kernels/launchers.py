"""The fused step as plain calls, for a decoding loop of one's own.

Each call allocates its outputs, reads nothing on the host, and can be captured in a CUDA graph once the same
call has run outside it.
"""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from contrafuse.rules import Decision, Hesitation, Lens, Row, Rules

from .fused_step.binding import bind_step as bind_step

_captured: set[Rules] = set()
"""Graphs read these tables at every replay, so they must outlive the cache."""


def step(
    main: Tensor, others: Tensor, rows: Sequence[Row], lens: Lens | None = None, scores: Tensor | None = None
) -> Tensor:
    """The float32 record [rows, 7] for `Decision.read`, from logits [·, vocabulary]. Fills any `scores`."""
    rules = _rules(tuple(rows), main.device)
    if main.is_cuda and torch.cuda.is_current_stream_capturing():
        _captured.add(rules)
    record = main.new_empty(len(rows), len(Decision._fields), dtype=torch.float32)
    bind_step(main, others, rules, lens, scores, record)()
    return record


def contrast(
    main: Tensor,
    others: Tensor,
    weights: float | Sequence[float] = 1.0,
    *,
    plausible_k: int | None = None,
    beta: float = 0.0,
    pick: bool = False,
) -> Tensor:
    """main + Σ_b weights[b] · (main − others[b]) on plausible tokens, and −inf elsewhere.

    main is [batch, vocabulary]. others has that shape too for a single weight, and is [branches, batch,
    vocabulary] for a sequence. Returns float32 scores [batch, vocabulary], or with `pick` their argmax
    [batch] without writing them. A row with a NaN or +inf logit gets NaN scores, or the pick −1.
    """
    shape = (len(weights), *main.shape) if isinstance(weights, Sequence) else tuple(main.shape)
    if others.shape != shape:
        raise ValueError(f"others has shape {list(others.shape)}; main and weights call for {list(shape)}")
    each, batch = weights if isinstance(weights, Sequence) else [weights], len(main)
    rows = [
        Row(row, tuple((branch * batch + row, a) for branch, a in enumerate(each)), plausible_k, beta)
        for row in range(batch)
    ]
    scores = None if pick else main.new_empty(main.shape, dtype=torch.float32)
    record = step(main, others.flatten(0, -2), rows, scores=scores)
    invalid = _field(record, "invalid").bool()
    if scores is None:
        return _field(record, "token").long().masked_fill_(invalid, -1)
    return scores.masked_fill_(invalid[:, None], torch.nan)


def hesitation(logits: Tensor, lens: Lens, trigger: Hesitation | None = None) -> Tensor:
    """HTDC's hesitation [batch] from final logits [batch, vocabulary]; NaN where one is NaN or +inf.

    Without a `trigger` it watches every layer of `lens.states`, with the default parameters.
    """
    trigger = trigger or Hesitation(tuple(range(len(lens.states))))
    record = step(logits, logits, [Row(row, trigger=trigger) for row in range(len(logits))], lens)
    return _field(record, "signal").masked_fill(_field(record, "invalid").bool(), torch.nan)


@lru_cache(maxsize=1024)
def _rules(rows: tuple[Row, ...], device: torch.device) -> Rules:
    """Cached because a capture cannot copy a new table from the host."""
    return Rules(rows, device)


def _field(record: Tensor, name: str) -> Tensor:
    return record[:, Decision._fields.index(name)]
