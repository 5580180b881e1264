"""Rows packed into the device table that every backend's step reads."""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple, Self

import torch

from .rows import Confidence, Hesitation, Margin, Row

_FLOAT32 = torch.finfo(torch.float32)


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
        require("a contrast's weight", weight, -_FLOAT32.max, _FLOAT32.max)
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
