"""Gaussian noise on normalised pixels."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Noise:
    """signal · pixels + sigma · ε, unclamped. ε is drawn on the CPU, so it is the same on every device."""

    signal: float
    sigma: float
    seed: int

    def __call__(self, pixels: Tensor) -> Tensor:
        noise = torch.randn(
            pixels.shape, dtype=torch.float32, generator=torch.Generator().manual_seed(self.seed)
        )
        return self.signal * pixels + self.sigma * noise.to(pixels.device)
