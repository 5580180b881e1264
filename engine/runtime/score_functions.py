"""Runs the plans' own score functions, for the steps that they can change."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..errors import InputError, NotFiniteError
from ..workers.forward_batch import Head
from .request import Request


@dataclass(frozen=True)
class _StepLogits:
    main: Tensor
    branches: Mapping[str, Tensor]
    index: int
    _layers: Sequence[int]
    _logits: Callable[[bool], Tensor]

    def layer(self, layer: int | Sequence[int], norm: bool = True) -> Tensor:
        wanted = [layer] if isinstance(layer, int) else list(layer)
        if not set(wanted) <= set(self._layers):
            raise InputError(
                f"score reads layer {layer}, but its plan lists {list(self._layers)}; add it to layers"
            )
        logits, rows = self._logits(norm), [self._layers.index(one) for one in wanted]
        return logits[rows[0]] if isinstance(layer, int) else logits[rows]


class ScoreFunctions:
    """Serves the requests of one pass. The head is read once for all their layers, and only if one asks."""

    def __init__(self, requests: Sequence[Request], head: Head | None) -> None:
        self._head = head
        self._states = {r: r.scores.states for r in requests if r.scores.states is not None}
        self._projected: dict[bool, dict[Request, Tensor]] = {}

    def apply(self, request: Request) -> None:
        """Replaces the request's scores by its function's, under the mask that the fused step has found."""
        assert request.plan.score
        scores, layers = request.scores, request.plan.layers
        # They are copies, so that a function which works in place spoils nothing.
        rows = {name: row.to(torch.float32, copy=True) for name, row in request.model_logits().items()}
        main = rows.pop(request.names[request.main])
        own = request.plan.score(
            _StepLogits(main, rows, len(request.steps) + 1, layers, partial(self._layer_logits, request))
        )
        if not isinstance(own, Tensor) or own.shape != main.shape or not own.is_floating_point():
            found = f"{own.dtype} {list(own.shape)}" if isinstance(own, Tensor) else type(own).__name__
            raise InputError(f"score must return a float tensor of shape [{len(main)}], not {found}")
        own, plain = own.to(main), scores.logits[request.main].float()
        if request.grammar:
            own = own.masked_fill(plain == -math.inf, -math.inf)
        masked = (
            own if scores.contrasted is None else own.masked_fill(scores.contrasted == -math.inf, -math.inf)
        )
        best = float(masked.max())
        if not best < math.inf:
            raise NotFiniteError("scores that the method's function returns")
        if best > -math.inf:
            # The function's own −inf is part of the mask, and must not pass for a processor's ban.
            scores.contrasted, scores.unmasked = masked, torch.where(own == -math.inf, plain, own)
        else:  # no token is left, so the step is plain
            scores.contrasted = None

    def _layer_logits(self, request: Request, norm: bool) -> Tensor:
        if norm not in self._projected:
            assert self._head
            logits = self._head(torch.cat(list(self._states.values())), norm)
            parts = logits.split([len(states) for states in self._states.values()])
            self._projected[norm] = dict(zip(self._states, parts, strict=True))
        return self._projected[norm][request]
