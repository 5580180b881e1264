"""VCD: contrast with the image after some steps of forward diffusion."""

import math
from dataclasses import dataclass
from typing import Annotated

from .noise import Noise
from .parameters import Range, Seed, Share, Weight
from .plan import Context, Contrast, Method, Plan, Variant


@dataclass(frozen=True)
class VCD(Method):
    name = "vcd"
    alpha: Weight = 1.0
    beta: Share = 0.1
    noise_step: Annotated[int, Range(0, 999)] = 500
    noise_seed: Seed = 0

    def plan(self, context: Context) -> Plan:
        kept = math.prod(1 - _variance(step) for step in range(self.noise_step + 1))
        noised = Variant("noised", pixels=Noise(math.sqrt(kept), math.sqrt(1 - kept), self.noise_seed))
        return Plan((Contrast(noised, self.alpha),), beta=self.beta)


def _variance(step: int) -> float:
    """The authors' schedule: a sigmoid over 1,000 evenly spaced points in [−6, 6]."""
    return 1e-5 + (0.005 - 1e-5) / (1 + math.exp(6 - 12 * step / 999))
