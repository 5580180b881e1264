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
