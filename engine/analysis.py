"""Looking at hesitation: its spread over a user's own requests, and what lies behind one step's."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from .errors import InputError, NotFiniteError
from .methods.htdc import HTDC
from .methods.plan import Context
from .ops.torch_step import keyword_probabilities
from .prompts.prompt import Prompt
from .rules import Hesitation, Row, Rules
from .runtime.job import Branch, Job
from .runtime.limits import ModelLimits
from .runtime.reply import Choice, Reply
from .runtime.step_stage import trigger_for_lens
from .workers.forward_batch import Output
from .workers.worker import Capabilities, Usage


@dataclass(frozen=True)
class Calibration:
    method: HTDC
    """The method that was calibrated, with the new `trigger_center`."""
    rate: float
    """The share of the measured steps on which it triggers."""
    steps: int

    @property
    def trigger_center(self) -> float:
        return self.method.trigger_center


@dataclass(frozen=True)
class LayerLens:
    keywords: list[int]
    """Token ids, likeliest first."""
    layers: list[int]
    probabilities: list[list[float]]
    """For each layer, over the keywords."""


def require_hesitation(method: object) -> HTDC:
    if not isinstance(method, HTDC) or method.trigger != "hesitation":
        raise InputError("this looks at hesitation, so it needs the method htdc with its default trigger")
    return method


def observer(method: HTDC) -> HTDC:
    """Measures hesitation, but runs no probe and changes no token."""
    if not 0 < method.min_weight < 1:
        raise InputError(
            f"with min_weight={method.min_weight} no trigger_center matters; use one inside (0, 1)"
        )
    return replace(method, lambda_v=0.0, lambda_x=0.0, plausible_k=None)


def calibration(method: HTDC, results: Iterable[Reply | Choice], rate: float) -> Calibration:
    steps = (step for result in results for step in (result.steps if isinstance(result, Reply) else [result]))
    values = np.array([step.hesitation for step in steps], dtype=float)
    if not len(values):
        raise InputError("there are no requests to calibrate on")
    # Midway between neighbours, so that rounding moves no measured step across; ties rule out some rates.
    distinct, counts = np.unique(values, return_counts=True)
    cuts = (np.r_[distinct[0] - 0.1, distinct] + np.r_[distinct, distinct[-1] + 0.1]) / 2
    rates = 1 - np.r_[0, counts.cumsum()] / len(values)
    best = np.abs(rates - rate).argmin()
    offset = method.threshold - method.trigger_center
    return Calibration(
        replace(method, trigger_center=float(cuts[best] - offset)), float(rates[best]), len(values)
    )


class LensJob(Job):
    """Reads the lens at the step that follows a prompt and some tokens."""

    def __init__(self, prompt: Prompt, tokens: Sequence[int], method: HTDC, limits: ModelLimits) -> None:
        trigger = method.plan(Context(limits.depth)).trigger
        assert isinstance(trigger, Hesitation)
        limits.check(prompt, tokens)
        self._trigger, ids = trigger, [*prompt.ids, *map(int, tokens)]
        super().__init__([Branch(prompt, ids, len(ids), Usage(), layers=trigger.layers)], len(ids))

    def due(self, worker: Capabilities) -> list[Branch]:
        return self.branches

    def update(self, output: Output) -> None:
        assert output.lens
        row = self.branches[0].row
        logits = output.logits[row, None].float()
        if not (logits < math.inf).all():
            raise NotFiniteError("logits")
        rules = Rules([Row(row, trigger=trigger_for_lens(self._trigger, output.layers))], logits.device)
        keywords, probabilities = keyword_probabilities(logits, rules, output.lens)
        self._lens = LayerLens(keywords[0].tolist(), list(self._trigger.layers), probabilities[0].tolist())
        self.finished = True

    def result(self) -> LayerLens:
        return self._lens
