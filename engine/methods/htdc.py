"""HTDC: where the last layers hesitate, contrast with a noised image and with an emptied query."""

import math
import re
from dataclasses import dataclass, fields
from functools import partial
from typing import Annotated, Literal

from ..errors import InputError
from ..rules import Hesitation, Margin, Trigger
from .noise import Noise
from .parameters import Count, Range, Seed, Share, Weight
from .plan import Chance, Context, Contrast, Method, Plan, Variant

_Temperature = Annotated[float, Range(1e-30)]  # The kernels divide by it in float32.


@dataclass(frozen=True)
class HTDC(Method):
    name = "htdc"
    lambda_v: Weight = 0.5
    lambda_x: Weight = 0.5
    plausible_k: Count | None = 200
    hysteresis: Weight = 0.1
    noise_sigma: Weight = 0.8
    noise_seed: Seed = 0
    null_query: str | None = None
    """None keeps only the query's answer format."""

    layers: Annotated[int, Range(2)] | tuple[int, ...] = 8
    """How many layer-to-layer updates to watch at the end of the decoder, or which layers' outputs."""
    keyword_k: Annotated[int, Range(1, 256)] = Hesitation.keyword_k
    keyword_temperature: _Temperature = Hesitation.keyword_temperature
    momentum: Share = Hesitation.momentum
    update_floor: Weight = Hesitation.update_floor
    spike_weight: Weight = Hesitation.spike_weight
    spike_threshold: Weight = Hesitation.spike_threshold
    trigger_center: float = Hesitation.trigger_center
    trigger_temperature: _Temperature = Hesitation.trigger_temperature
    min_weight: Share = Hesitation.min_weight

    trigger: Literal["hesitation", "margin", "random", "always"] = "hesitation"
    margin: Weight = 0.1
    random_rate: Share = 0.053
    random_seed: Seed = 0
    ride_along: bool = False
    beta: Share = 0.0

    @property
    def threshold(self) -> float:
        """The hesitation above which a step triggers."""
        if self.min_weight in (0, 1):
            return math.inf if self.min_weight else -math.inf
        return self.trigger_center + self.trigger_temperature * math.log(
            self.min_weight / (1 - self.min_weight)
        )

    def plan(self, context: Context) -> Plan:
        noised = Variant("noised", pixels=Noise(1.0, self.noise_sigma, self.noise_seed))
        format_only = partial(answer_format, candidates=context.candidates)
        null = Variant("null_query", query=format_only if self.null_query is None else self.null_query)
        return Plan(
            (Contrast(noised, self.lambda_v), Contrast(null, self.lambda_x)),
            plausible_k=self.plausible_k,
            beta=self.beta,
            trigger=self._trigger(context.depth),
            hysteresis=self.hysteresis,
            ride_along=self.ride_along,
        )

    def _trigger(self, depth: int) -> Trigger | Chance | None:
        if self.trigger == "hesitation":
            shared = {f.name: getattr(self, f.name) for f in fields(Hesitation) if f.name != "layers"}
            return Hesitation(self._watched(depth), **shared)
        if self.trigger == "margin":
            return Margin(self.margin)
        return Chance(self.random_rate, self.random_seed) if self.trigger == "random" else None

    def _watched(self, depth: int) -> tuple[int, ...]:
        if depth < 3:
            raise InputError(f"htdc needs a model with at least 3 decoder layers; this one has {depth}")
        if not isinstance(self.layers, tuple):
            return tuple(range(depth))[-self.layers - 1 :]
        watched = tuple(layer % depth for layer in self.layers if -depth <= layer < depth)
        if len(watched) < max(3, len(self.layers)) or list(watched) != sorted(set(watched)):
            raise InputError(
                f"htdc: layers must list at least 3 of the model's {depth} layers in rising order, "
                f"not {list(self.layers)}"
            )
        return watched


_OPTION = re.compile(r"(?:[A-Za-z][.)]|\([A-Za-z]\))\s+\S")
_FORMAT = re.compile(r"(?:please,?\s+)?(?:answer|reply|respond|return)\b", re.IGNORECASE)
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+")


def answer_format(query: str, candidates: tuple[str, ...] = ()) -> str:
    """The query without its question: option lines, and sentences that say how to answer."""
    lines = []
    for line in map(str.strip, query.splitlines()):
        sentences = [s for s in _SENTENCE_END.split(line) if _FORMAT.match(s) and not s.endswith("?")]
        lines.append(line if _OPTION.match(line) else " ".join(sentences))
    kept = "\n".join(filter(None, lines))
    return kept or (f"Answer with one of: {', '.join(candidates)}" if candidates else "Respond.")
