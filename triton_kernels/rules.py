"""What a decoding step takes and returns, for every backend. Needs torch only.

A step decides one token for each `Row`. With float32 logits z:

    s = z_main + w · Σ_b a_b · (z_main − z_b)      on plausible tokens; −inf elsewhere

w is 1 for a row without a trigger. A row whose trigger does not fire is plain: s = z_main, unmasked.
Where z_main is −inf so is s, and a lone plausible token scores z_main. Ties go to the lower token id.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Self

import torch
from torch import Tensor

_FLOAT32 = torch.finfo(torch.float32)


@dataclass(frozen=True)
class Hesitation:
    """HTDC's trigger. `layers` indexes the first axis of `Lens.states`, shallowest first; at least three."""

    layers: tuple[int, ...]
    keyword_k: int = 20
    keyword_temperature: float = 1.0
    momentum: float = 0.7
    update_floor: float = 0.01
    spike_weight: float = 0.5
    spike_threshold: float = 0.5
    trigger_center: float = 1.1
    trigger_temperature: float = 0.1
    min_weight: float = 0.5


@dataclass(frozen=True)
class Margin:
    """Fires, with w = 1, where the two largest logits are less than `below` apart."""

    below: float


@dataclass(frozen=True)
class Confidence:
    """Fires, with w = 1, where the largest probability is less than `below`."""

    below: float


Trigger = Hesitation | Margin | Confidence


@dataclass(frozen=True)
class Row:
    """One decision and its parameters."""

    main: int
    """Its row of the main logits, and of `Lens.states`."""
    contrasts: tuple[tuple[int, float], ...] = ()
    """For each contrast branch, its row of the other logits and its weight a ≥ 0. Weight 0 is not read."""
    plausible_k: int | None = None
    beta: float = 0.0
    hysteresis: float | None = None
    """The plain token stays unless the winner's score exceeds its score by more than this."""
    trigger: Trigger | None = None


@dataclass(frozen=True)
class Lens:
    """What reads keyword logits out of intermediate layers: head(norm(states))[keywords]."""

    states: Tensor
    """[layers, rows, hidden]: each layer's output at the last position."""
    head: Tensor | None
    """[vocabulary, hidden]. None if `states` are logits already, [layers, rows, vocabulary]."""
    head_bias: Tensor | None = None
    norm_weight: Tensor | None = None
    """[hidden]: the final RMS norm. None if `states` are normalised already."""
    norm_eps: float = 1e-6


class Decision(NamedTuple):
    """One row of a step's float32 [rows, 7] record, in column order."""

    token: int
    plain_token: int
    signal: float
    """What the trigger measured: the hesitation, the margin or the largest probability. 0 without one."""
    weight: float
    """w: 1 without a trigger, and 0 where a margin or confidence trigger did not fire."""
    triggered: bool
    """The rule applies: the trigger fired, or there is none."""
    contested: bool
    """The rule applies and several tokens are plausible, so contrast branches can change the step."""
    invalid: bool
    """A logit that the row names is NaN or +inf; the other fields then mean nothing."""

    @classmethod
    def read(cls, record: Tensor) -> list[Self]:
        """Copies a record to the host."""
        return [
            cls(int(token), int(plain), signal, weight, bool(triggered), bool(contested), bool(invalid))
            for token, plain, signal, weight, triggered, contested, invalid in record.tolist()
        ]


class Column(IntEnum):
    """The scalar columns of `Rules.table`. Then come (row, a) for each contrast, then the lens layers."""

    MAIN = 0
    PLAUSIBLE_K = 1  # 0: no top-K mask
    LOG_BETA = 2
    HYSTERESIS = 3  # negative: none
    CONTRASTS = 4
    MARGIN_BELOW = 5  # negative: no margin trigger
    CONFIDENCE_BELOW = 6  # negative: no confidence trigger
    LAYERS = 7  # 0: no hesitation trigger
    KEYWORD_K = 8
    KEYWORD_TEMPERATURE = 9
    MOMENTUM = 10
    UPDATE_FLOOR = 11
    SPIKE_WEIGHT = 12
    SPIKE_THRESHOLD = 13
    TRIGGER_CENTER = 14
    TRIGGER_TEMPERATURE = 15
    MIN_WEIGHT = 16


class Extent(NamedTuple):
    """The largest sizes in a set of rows. Kernels are specialised on these, and on no other parameter."""

    rows: int
    contrasts: int
    plausible_k: int
    layers: int
    keywords: int
    margin: bool
    confidence: bool

    @classmethod
    def of(cls, rows: Sequence[Row]) -> Self:
        if not rows:
            raise ValueError("rules need at least one row")
        triggers = [row.trigger for row in rows if isinstance(row.trigger, Hesitation)]
        return cls(
            len(rows),
            max(len(row.contrasts) for row in rows),
            max(row.plausible_k or 0 for row in rows),
            max((len(trigger.layers) for trigger in triggers), default=0),
            max((trigger.keyword_k for trigger in triggers), default=0),
            any(isinstance(row.trigger, Margin) for row in rows),
            any(isinstance(row.trigger, Confidence) for row in rows),
        )


class Reach(NamedTuple):
    """How many main rows, other rows and lens layers some rows need, or some tensors have."""

    main: int
    others: int
    layers: int

    @classmethod
    def of(cls, rows: Sequence[Row]) -> Self:
        mains = [row.main for row in rows]
        others = [index for row in rows for index, weight in row.contrasts if weight]
        layers = [at for row in rows if isinstance(row.trigger, Hesitation) for at in row.trigger.layers]
        if (least := min(mains + others + layers)) < 0:
            raise ValueError(f"a row names the index {least}; rows and layers count from 0")
        return cls(max(mains) + 1, max(others, default=-1) + 1, max(layers, default=-1) + 1)


class Rules:
    """Rows packed into one float32 device table, which `load` rewrites in place under a CUDA graph."""

    def __init__(self, rows: Sequence[Row], device: torch.device | str) -> None:
        self.extent = Extent.of(rows)
        self.layers_at = len(Column) + 2 * self.extent.contrasts
        width = self.layers_at + self.extent.layers
        self._packed = torch.empty(4 + len(rows) * width, dtype=torch.float32, device=device)
        self.table = self._packed[4:].view(len(rows), width)
        self.reach = Reach(0, 0, 0)
        self.device_reach = self._packed[:3]
        """`reach` again, for a replayed graph, which runs no check on the host."""
        self.rows: tuple[Row, ...] = ()
        self.load(rows)

    def load(self, rows: Sequence[Row]) -> None:
        """Replaces the rows with as many others, none of them larger than `extent`."""
        if tuple(rows) == self.rows:
            return
        extent = Extent.of(rows)
        if extent.rows != self.extent.rows or any(a > b for a, b in zip(extent, self.extent, strict=True)):
            raise ValueError(f"rows of {extent} do not fit rules of {self.extent}; make new Rules")
        for row in rows:
            _check_parameters(row)
        reach = Reach.of(rows)
        if self.table.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "rules cannot be loaded during CUDA graph capture; make the same call before it"
            )
        values = [*reach, 0, *(value for row in rows for value in self._pack(row))]
        self._packed.copy_(torch.tensor(values, dtype=torch.float32), non_blocking=True)
        self.rows, self.reach = tuple(rows), reach

    def _pack(self, row: Row) -> list[float]:
        trigger = row.trigger if isinstance(row.trigger, Hesitation) else Hesitation(layers=(), keyword_k=0)
        contrasts = [value for pair in row.contrasts if pair[1] for value in pair]
        values = [
            row.main,
            row.plausible_k or 0,
            math.log(row.beta) if row.beta else -math.inf,
            -1.0 if row.hysteresis is None else row.hysteresis,
            len(contrasts) // 2,
            row.trigger.below if isinstance(row.trigger, Margin) else -1.0,
            row.trigger.below if isinstance(row.trigger, Confidence) else -1.0,
            len(trigger.layers),
            *(getattr(trigger, column.name.lower()) for column in list(Column)[Column.KEYWORD_K :]),
            *contrasts,
        ]
        values += [0] * (self.layers_at - len(values))
        return [*values, *trigger.layers, *[0] * (self.extent.layers - len(trigger.layers))]


def _check_parameters(row: Row) -> None:
    def require(name: str, value: float, low: float, high: float = math.inf) -> None:
        if not low <= value <= high:
            raise ValueError(f"{name} is {value}; it must be from {low:g} to {high:g}")

    for _, weight in row.contrasts:
        require("a contrast's weight", weight, 0, _FLOAT32.max)
    require("beta", row.beta, 0, 1)
    if row.plausible_k is not None:
        require("plausible_k", row.plausible_k, 1)
    if row.hysteresis is not None:
        require("hysteresis", row.hysteresis, 0)
    trigger = row.trigger
    if isinstance(trigger, Hesitation):
        require("the number of lens layers", len(trigger.layers), 3)
        require("keyword_k", trigger.keyword_k, 1)
        for name in ("keyword_temperature", "trigger_temperature"):
            require(name, getattr(trigger, name), _FLOAT32.tiny)
        for name in ("momentum", "min_weight"):
            require(name, getattr(trigger, name), 0, 1)
        for name in ("update_floor", "spike_weight", "spike_threshold"):
            require(name, getattr(trigger, name), 0)
        require("trigger_center", trigger.trigger_center, -math.inf)
    elif trigger is not None:
        require("a trigger's `below`", trigger.below, 0)
