"""The decoding step in plain torch: its definition, the portable backend and the others' oracle.

It reads nothing on the host and no shape depends on data, so it can be compiled and captured.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from ..rules import Column, Lens, Rules
from .contract import Norm
from .torch_decoder import normalize


def step(
    main: Tensor, others: Tensor, rules: Rules, lens: Lens | None, scores: Tensor | None, record: Tensor
) -> None:
    table, extent = rules.table, rules.extent
    z = main[table[:, Column.MAIN].long()].float()
    plain = z.argmax(1, keepdim=True)
    invalid = ~(z < math.inf).all(1)

    signal, weight, triggered = _trigger(z, rules, lens)

    plausible = (z > -math.inf) & (z >= z.gather(1, plain) + table[:, Column.LOG_BETA, None])
    if extent.plausible_k:
        k = table[:, Column.PLAUSIBLE_K, None]
        ranked, kept = _top(z, k, extent.plausible_k)
        plausible &= torch.zeros_like(plausible).scatter(1, ranked, kept) | (k == 0)
    contested = triggered & (plausible.sum(1) > 1)

    s = z
    for branch in range(extent.contrasts):
        row, a = table[:, len(Column) + 2 * branch], table[:, len(Column) + 2 * branch + 1]
        present = branch < table[:, Column.CONTRASTS]
        other = others[row.long()].float()
        invalid |= present & ~(other < math.inf).all(1)
        s = torch.where((present & contested)[:, None], s + (weight * a)[:, None] * (z - other), s)
    s = torch.where(plausible | ~triggered[:, None], s, -math.inf)

    winner = s.argmax(1, keepdim=True)
    best, held = s.gather(1, winner), s.gather(1, plain)
    lead = torch.where(best == held, 0.0, best - held)  # both are +inf where a contrast branch has −inf
    stays = lead <= table[:, Column.HYSTERESIS, None]
    token = torch.where(stays, plain, winner)
    fields = (token[:, 0], plain[:, 0], signal, weight, triggered, contested, invalid)
    record.copy_(torch.stack([field.float() for field in fields], dim=1))
    if scores is not None:
        scores.copy_(s)


def _trigger(z: Tensor, rules: Rules, lens: Lens | None) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's signal, its weight w, and whether it fired."""
    table, extent = rules.table, rules.extent
    signal, fired = torch.zeros_like(z[:, 0]), torch.ones_like(z[:, 0], dtype=torch.bool)
    measured = []
    if extent.margin:
        first, second = F.pad(z, (0, 1), value=-math.inf).topk(2).values.unbind(1)
        measured.append((first - second, table[:, Column.MARGIN_BELOW]))
    if extent.confidence:
        measured.append((z.softmax(1).amax(1), table[:, Column.CONFIDENCE_BELOW]))
    for value, below in measured:
        signal = torch.where(below >= 0, value, signal)
        fired = torch.where(below >= 0, value < below, fired)
    weight = fired.float()
    if extent.layers:
        assert lens is not None
        hesitant = table[:, Column.LAYERS] > 0
        signal = torch.where(hesitant, _hesitation(z, rules, lens), signal)
        gate = (signal - table[:, Column.TRIGGER_CENTER]) / table[:, Column.TRIGGER_TEMPERATURE]
        weight = torch.where(hesitant, gate.sigmoid(), weight)
        fired = torch.where(hesitant, weight > table[:, Column.MIN_WEIGHT], fired)
    return signal, weight, fired


def _top(z: Tensor, k: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """The ids of each row's `most` largest logits in order, and which of them are among its first k."""
    # `topk` breaks ties as it likes, so rank keys that hold the value above the reversed id.
    bits = torch.where(z == 0, 0, z.view(torch.int32)).long()  # −0 ties with +0
    ids = torch.arange(z.shape[1], device=z.device)
    keys = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits) * 2**32 - ids
    ranked = keys.topk(min(most, z.shape[1])).indices
    return ranked, ids[: ranked.shape[1]] < k


def keyword_probabilities(z: Tensor, rules: Rules, lens: Lens) -> tuple[Tensor, Tensor]:
    """Each row's keywords [rows, keywords], and their probabilities q [rows, layers, keywords]."""
    table = rules.table
    keywords, kept = _top(z, table[:, Column.KEYWORD_K, None], rules.extent.keywords)
    states = lens.states[table[:, rules.layers_at :].long(), table[:, Column.MAIN, None].long()].float()
    if lens.head is None:
        logits = states.gather(2, keywords[:, None].expand(-1, states.shape[1], -1))
    else:
        if lens.norm_weight is not None:
            states = normalize(states, Norm(lens.norm_weight, lens.norm_eps))
        logits = states @ lens.head[keywords].float().mT
        if lens.head_scale is not None:
            logits = logits * lens.head_scale[keywords].float()[:, None]
        if lens.head_bias is not None:
            logits = logits + lens.head_bias[keywords].float()[:, None]
    logits = logits / table[:, Column.KEYWORD_TEMPERATURE, None, None]
    return keywords, torch.where(kept[:, None], logits, -math.inf).softmax(2)


def _hesitation(z: Tensor, rules: Rules, lens: Lens) -> Tensor:
    table, updates = rules.table, keyword_probabilities(z, rules, lens)[1].diff(dim=1)
    mu, floor = table[:, Column.MOMENTUM, None], table[:, Column.UPDATE_FLOOR]
    momentum, total = updates[:, 0], torch.zeros_like(floor)
    for j in range(1, updates.shape[1]):
        update = updates[:, j]
        momentum = mu * momentum + (1 - mu) * update
        moving = (update.norm(dim=1) > floor) & (momentum.norm(dim=1) > floor)
        e = torch.where(moving, 1 - F.cosine_similarity(update, momentum, eps=1e-30), 0.0)
        spike = table[:, Column.SPIKE_WEIGHT] * (e > table[:, Column.SPIKE_THRESHOLD])
        total = total + torch.where(j + 1 < table[:, Column.LAYERS], e + spike, 0.0)
    return total / (table[:, Column.LAYERS] - 2)
