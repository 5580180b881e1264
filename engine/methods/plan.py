"""What every method lowers to. A method is data: the step loop never asks which one it runs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from PIL.Image import Image
from torch import Tensor

from ..errors import InputError
from ..rules import AttentionEdit, Trigger
from .parameters import Count, Parameters, Share, check

_HEAVIEST = 1e30  # scores are float32


@dataclass(frozen=True)
class Variant:
    """How a branch's prompt differs from the request. With a name alone, it is the request as given."""

    name: str
    query: str | Callable[[str], str] | None = None
    """A template in which `{query}` stands for the query, or a function of the query."""
    system: str | None = None
    """Replaces the system message."""
    image: Callable[[Image], Image] | None = None
    """Applied to each original RGB image, before the processor."""
    pixels: Callable[[Tensor], Tensor] | None = None
    """Applied to the request's normalised `pixel_values`, in float32, once the branch is first needed."""
    without_image: bool = False

    @property
    def alters_image(self) -> bool:
        return bool(self.image or self.pixels or self.without_image)

    def rewrite(self, query: str) -> str:
        if callable(self.query):
            return self.query(query)
        return query if self.query is None else self.query.replace("{query}", query)


@dataclass(frozen=True)
class Contrast:
    """A branch and its a in s = z_main + a · (z_main − z_branch)."""

    variant: Variant
    weight: float | Callable[[int], float]
    """A number, or a function of the step, counted from 1. A negative one adds the branch."""

    def at(self, step: int) -> float:
        weight = self.weight(step) if callable(self.weight) else self.weight
        if not abs(weight) <= _HEAVIEST:
            raise InputError(
                f"the weight of {self.variant.name!r} is {weight} at step {step}; the limit is ±{_HEAVIEST:g}"
            )
        return float(weight)


@dataclass(frozen=True)
class Chance:
    """A trigger that ignores the model: it fires, with w = 1, on a random share of the steps."""

    rate: float
    seed: int


class StepLogits(Protocol):
    """What a score function sees of one step. Logits are float32 [vocabulary]."""

    @property
    def main(self) -> Tensor: ...

    @property
    def branches(self) -> Mapping[str, Tensor]:
        """The logits of the plan's `branches`, by name."""

    @property
    def index(self) -> int:
        """The step's number, which counts from 1."""

    def layer(self, layer: int | Sequence[int], norm: bool = True) -> Tensor:
        """Returns the head applied to the output of one of the plan's `layers`, or of each of several."""


AS_GIVEN = Variant("main")


@dataclass(frozen=True)
class Plan:
    """Branches, weights, a mask and a trigger. A step whose trigger does not fire is plain decoding."""

    contrasts: tuple[Contrast, ...] = ()
    main: Variant = AS_GIVEN
    plausible_k: int | None = None
    beta: float = 0.0
    trigger: Trigger | Chance | None = None
    hysteresis: float | None = None
    ride_along: bool = False
    """Run the contrast branches in every pass, although they are behind a trigger."""
    score: Callable[[StepLogits], Tensor] | None = None
    """Returns a step's scores before the mask, in place of the contrasts' rule. It runs in torch."""
    branches: Sequence[Variant] = ()
    """The branches whose logits `score` reads."""
    layers: Sequence[int] = ()
    """The decoder layers whose outputs `score` reads, counted from 0."""
    edit: AttentionEdit | None = None
    """It applies to every branch that has an image."""
    start: int = 1
    """The first step at which the contrasts, the score and the mask apply. An edit applies throughout."""

    def __post_init__(self) -> None:
        check("plausible_k", self.plausible_k, Count | None)
        check("beta", self.beta, Share)
        check("start", self.start, Count)
        check("trigger", self.trigger, Trigger | Chance | None)
        check("edit", self.edit, AttentionEdit | None)
        if self.edit:
            check("an edit's layers", self.edit.layers, Sequence)
            check("an edit's mean_gain", self.edit.mean_gain, float)
            check("an edit's own_gain", self.edit.own_gain, float)
        # A branch of weight 0 can change nothing, so it is never built.
        object.__setattr__(self, "contrasts", tuple(c for c in self.contrasts if c.weight != 0))
        object.__setattr__(self, "branches", tuple(self.branches))
        object.__setattr__(self, "layers", tuple(self.layers))
        if self.contrasts if self.score else self.branches or self.layers:
            raise InputError(
                "a plan takes either contrasts, or a score with the branches and layers that it reads"
            )
        names = [variant.name for variant in self.variants]
        if len(set(names)) < len(names):
            raise InputError(f"the branches {names} repeat a name; give each its own")

    @property
    def variants(self) -> list[Variant]:
        return [self.main, *(contrast.variant for contrast in self.contrasts), *self.branches]

    @property
    def is_plain(self) -> bool:
        """Whether its scores are always the main branch's logits."""
        return not (self.contrasts or self.plausible_k or self.beta or self.trigger or self.score)

    def check_layers(self, depth: int) -> None:
        for layer in (*self.layers, *(self.edit.layers if self.edit else ())):
            if type(layer) is not int or not 0 <= layer < depth:
                raise InputError(f"the plan names the layer {layer!r}; the model's are 0 to {depth - 1}")


@dataclass(frozen=True)
class Context:
    """What a method may know about the model and the request."""

    depth: int
    """The number of decoder layers."""
    candidates: tuple[str, ...] = ()
    fields: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The dataset row's own fields, or those of the task."""
    checkpoint: Callable[[], str | None] = field(default=lambda: None, compare=False)
    """Returns what identifies the model's weights, whatever their name and dtype."""
    eos: frozenset[int] = frozenset()
    """The tokens that end the answer."""


@dataclass(frozen=True)
class Method(Parameters, ABC):
    """Subclass this as a frozen dataclass to define a contrast."""

    @abstractmethod
    def plan(self, context: Context) -> Plan: ...
