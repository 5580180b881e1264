"""Compares a backend's decoder ops with their torch definitions, launch by launch and on the same inputs.

Two correct decoders drift apart from layer to layer, so their logits say little. One op's outputs do not.
"""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from . import torch_backend
from .contract import Backend, Launch

_PEAK = 2
"""A row's largest error, against its largest value, may be this many times the tolerance."""
_NEGLIGIBLE = 2**-14
"""Below this, float16 loses digits, so errors are not measured against anything smaller."""


class MismatchError(Exception):
    """A backend gave a wrong result."""


class Audit:
    """Wraps every op of `Backend` but the step. An op takes its input first and its main output last."""

    def __init__(self, weights: object, dtype: torch.dtype) -> None:
        """The tensors within `weights` are only read, so they are neither copied nor compared."""
        self._weights = {id(tensor) for tensor in tensors_in(weights)}
        # float32 gets float16's precision, which is that of the TF32 matmuls that many programs turn on.
        self._epsilon = torch.finfo(torch.bfloat16 if dtype == torch.bfloat16 else torch.float16).eps
        self.tolerance = 4 * self._epsilon
        """The op tests allow each of the two sides one epsilon over a whole tensor. One row can be worse."""
        self.conclusive = True
        """False once a definition has itself given NaN or infinity, against which nothing can be judged."""

    def wrap(self, backend: Backend) -> Backend:
        """Returns a backend with the same results, whose launches raise MismatchError if they are wrong."""
        ops: dict[str, Any] = {
            name: partial(self._bind, name, op)
            for name, op in vars(backend).items()
            if callable(op) and name != "step"
        }
        return replace(
            backend, **ops, graphs=False, invariant=backend.invariant and self.wrap(backend.invariant)
        )

    def _bind(self, name: str, op: Callable[..., Launch], *arguments: Any) -> Launch:
        return partial(self._launch, name, op(*arguments), arguments)

    def _launch(self, name: str, launch: Launch, arguments: tuple[Any, ...]) -> None:
        define = getattr(torch_backend.BACKEND, name)
        spare, expected = self._copy(arguments), self._copy(arguments)
        define(*expected)()
        launch()
        if not expected[-1].isfinite().all():
            self.conclusive = False
        elif (error := self._error(arguments, expected)) > self.tolerance:
            # Weights can amplify a rounding without limit, as large q and k biases do in a softmax. So an
            # error also passes if a few roundings of the input move the definition as far.
            given = spare[0]
            noise = torch.empty_like(given).normal_(generator=torch.Generator(given.device).manual_seed(0))
            given.addcmul_(given, noise, value=self._epsilon)
            define(*spare)()
            if error > self._error(spare, expected):
                tokens = f"{len(given)} token{'s' * (len(given) > 1)}"
                raise MismatchError(f"{name} on {tokens} differs from its definition by {error:.1%}")

    def _copy(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        copies = {id(x): x if id(x) in self._weights else x.clone() for x in tensors_in(arguments)}
        return copy.deepcopy(arguments, copies)

    def _error(self, actual: tuple[Any, ...], expected: tuple[Any, ...]) -> float:
        """Leaves out the input, which an op may overwrite."""
        pairs = zip(tensors_in(actual[1:]), tensors_in(expected[1:]), strict=True)
        return max(relative_error(ours, theirs) for ours, theirs in pairs if ours is not theirs)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Returns the error of the worst row, so that one token's outliers cannot hide another token's fault.

    Rows that are equal may hold anything, as unused KV slots do.
    """
    rows = ((actual != expected) & ~(actual.isnan() & expected.isnan())).any(-1)
    if not rows.any():
        return 0.0
    both = torch.stack([actual[rows].float(), expected[rows].float()])
    both[0] -= both[1]
    rms, peak = both.square().mean(-1).sqrt(), both.abs().amax(-1)
    errors = torch.maximum(rms[0] / (rms[1] + _NEGLIGIBLE), peak[0] / (peak[1] + _NEGLIGIBLE) / _PEAK)
    worst = float(errors.max())
    return math.inf if math.isnan(worst) else worst


def tensors_in(value: object) -> Iterator[Tensor]:
    """Gives the tensors within nested sequences, mappings and dataclasses."""
    for leaf in tree_leaves(value):
        if isinstance(leaf, Tensor):
            yield leaf
        elif is_dataclass(leaf):
            yield from tensors_in(vars(leaf))
