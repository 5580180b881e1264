"""The methods' equations on float32 tensors.

A function that decides something takes a list of `distances`, unless that is None, and appends how far
each decision was from going the other way.
"""

import math
from typing import Any

import torch
from torch import Tensor

Method = Any
"""One of the engine's method dataclasses, used as a bag of parameters."""


def blocks(method: Method, depth: int) -> list[int]:
    """The blocks that an edit or a layer method works on, in a model that has `depth` of them."""
    if method.layers is not None:
        return sorted({range(depth)[block] for block in method.layers})

    def scaled(block: int) -> int:
        return round(block * depth / 32)

    defaults = {
        "devils": range(scaled(5), scaled(18)),
        "pai": range(2, depth),
        "dola": range(depth // 2 - 1, depth - 1, 2),
        "deco": range(min(scaled(19), depth - 1), min(scaled(27) + 1, depth)),
    }
    return list(defaults[method.name])


def diffusion_scales(noise_step: int) -> tuple[float, float]:
    """The factors of the pixels and of the noise at a step of VCD's schedule."""
    betas = 1e-5 + (0.005 - 1e-5) * torch.linspace(-6, 6, 1000, dtype=torch.float64).sigmoid()
    kept = float((1 - betas[: noise_step + 1]).prod())
    return math.sqrt(kept), math.sqrt(1 - kept)


def add_noise(pixels: Tensor, method: Method) -> Tensor:
    signal, sigma = diffusion_scales(method.noise_step) if method.name == "vcd" else (1, method.noise_sigma)
    generator = torch.Generator().manual_seed(method.noise_seed)
    noise = torch.randn(pixels.shape, generator=generator, dtype=torch.float32, device="cpu")
    return signal * pixels.float() + sigma * noise.to(pixels.device)


def contrast(main: Tensor, others: list[tuple[float, Tensor]]) -> Tensor:
    scores = main
    for weight, other in others:
        scores = scores + weight * (main - other)
    # −inf minus −inf is NaN, and an impossible token has to stay impossible.
    return torch.where(main == -math.inf, main, scores)


def rank_gap(values: Tensor, rank: int) -> float:
    """By how much the `rank`-th largest value leads the next."""
    if rank >= len(values):
        return math.inf
    above, below = values.topk(rank + 1).values[-2:].tolist()
    return math.inf if below == -math.inf else float(above - below)


def largest(logits: Tensor, count: int, distances: list[float] | None) -> Tensor:
    """A mask of exactly the `count` largest logits. Ties go to the lower id, unlike in `topk`."""
    if distances is not None:
        distances.append(rank_gap(logits, count))
    cut = logits.topk(min(count, len(logits))).values[-1]
    above, tied = logits > cut, logits == cut
    return above | (tied & (tied.cumsum(0) <= count - above.sum()))


def near_the_top(logits: Tensor, beta: float, distances: list[float] | None) -> Tensor:
    """A mask of the tokens that are at least `beta` times as likely as the likeliest."""
    cut = logits.max() + (math.log(beta) if beta else -math.inf)
    if distances is not None and beta:
        distances.append(float((logits.sort().values[:-1] - cut).abs().min()))
    return logits >= cut


def nucleus(logits: Tensor, top_k: int, top_p: float, distances: list[float] | None) -> Tensor:
    """A mask of the shortest prefix of the `top_k` likeliest tokens whose mass reaches `top_p`, or of all."""
    masses = logits.softmax(-1).topk(min(top_k, len(logits))).values.cumsum(0)[:-1]
    if distances is not None:
        distances += (masses - top_p).abs().tolist()
    return largest(logits, 1 + int((masses < top_p).sum()), distances)


def dola(main: Tensor, early: Tensor, distances: list[float] | None) -> Tensor:
    """DoLa's scores before the mask. `early` has the logits of each candidate block."""
    log_p, log_q = main.log_softmax(-1), early.log_softmax(-1)
    mixture = (main.softmax(-1) + early.softmax(-1)) / 2
    log_mixture = mixture.clamp(min=torch.finfo(torch.float32).tiny).log()
    divergences = (mixture * ((log_mixture - log_p) + (log_mixture - log_q))).sum(-1)
    if distances is not None:
        distances.append(rank_gap(divergences, 1))
    return log_p - log_q[divergences.argmax()]


def deco(main: Tensor, early: Tensor, kept: Tensor, alpha: float, distances: list[float] | None) -> Tensor:
    """DeCo's scores before the mask `kept`. `early` has the logits of each candidate block."""
    log_confidences = early.log_softmax(-1)[:, kept.nonzero()[:, 0]].amax(-1)
    if distances is not None:
        distances.append(rank_gap(log_confidences, 1))
    block = log_confidences.argmax()
    return main + alpha * log_confidences[block].exp() * early[block]


def hesitation(lens_logits: Tensor, method: Method, distances: list[float] | None) -> float:
    """HTDC's hesitation from the keywords' logits at each layer, [n + 1, keywords]."""
    updates = (lens_logits / method.keyword_temperature).softmax(-1).diff(dim=0)
    running = [updates[0]]
    for update in updates[1:]:
        running.append(method.momentum * running[-1] + (1 - method.momentum) * update)
    updates, momenta = updates[1:], torch.stack(running[1:])

    update_norms, momentum_norms = updates.norm(dim=-1), momenta.norm(dim=-1)
    smaller = torch.minimum(update_norms, momentum_norms)
    cosines = (updates * momenta).sum(-1) / (update_norms * momentum_norms)
    errors = torch.where(smaller > method.update_floor, 1 - cosines, 0.0)
    if distances is not None:
        distances += (smaller - method.update_floor).abs().tolist()
        distances += (errors[smaller > method.update_floor] - method.spike_threshold).abs().tolist()
    return float(errors.mean() + method.spike_weight * (errors > method.spike_threshold).float().mean())
