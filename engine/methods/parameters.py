"""Named, frozen settings whose annotations say what each field accepts."""

import math
import sys
from dataclasses import dataclass, fields
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, Literal, Union, get_args, get_origin, get_type_hints

import numpy as np

from ..errors import InputError


@dataclass(frozen=True)
class Range:
    low: float = -math.inf
    high: float = math.inf

    def __contains__(self, value: float) -> bool:
        return self.low <= value <= self.high

    def __str__(self) -> str:
        if self.high < math.inf:
            return f"from {self.low} to {self.high}"
        return f"of at least {self.low}"


Weight = Annotated[float, Range(0)]
Share = Annotated[float, Range(0, 1)]
Count = Annotated[int, Range(1)]
Seed = Annotated[int, Range(0, 2**63 - 1)]


@dataclass(frozen=True)
class Parameters:
    name: ClassVar[str] = "custom"

    def __post_init__(self) -> None:
        for key, hint in hints(type(self)).items():
            object.__setattr__(self, key, _builtin(getattr(self, key)))
            check(f"{self.name}: {key}", getattr(self, key), hint)


def _builtin(value: object) -> object:
    """Converts NumPy numbers, which torch's seeds and JSON refuse, and lists, which cannot be hashed."""
    if isinstance(value, list) or type(value) is tuple:
        return tuple(map(_builtin, value))
    return value.item() if isinstance(value, np.generic) else value


def hints(kind: Any) -> dict[str, Any]:
    declared = get_type_hints(kind, include_extras=True)
    return {field.name: declared[field.name] for field in fields(kind)}


def check(what: str, value: object, hint: Any) -> None:
    if not accepts(hint, value):
        raise InputError(f"{what} must be {_describe(hint)}, not {value!r}")


def accepts(hint: Any, value: Any) -> bool:
    origin, args = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return any(accepts(arg, value) for arg in args)
    if origin is Annotated:
        return accepts(args[0], value) and all(value in limits for limits in _ranges(args))
    if origin is Literal:
        return value in args
    if hint in (int, float):
        number = isinstance(value, Integral if hint is int else Real) and not isinstance(value, bool)
        return number and abs(value) <= sys.float_info.max
    if origin in (tuple, list):
        return isinstance(value, tuple | list) and (
            hint != tuple[int, ...] or all(type(x) is int for x in value)
        )
    return hint is Any or not isinstance(origin or hint, type) or isinstance(value, origin or hint)


def _ranges(annotations: tuple[Any, ...]) -> list[Range]:
    return [annotation for annotation in annotations if isinstance(annotation, Range)]


def _describe(hint: Any) -> str:
    origin, args = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return " or ".join(map(_describe, args))
    if origin is Annotated:
        return " ".join([_describe(args[0]), *map(str, _ranges(args))])
    if origin is Literal:
        return "one of " + ", ".join(map(repr, args))
    words = {int: "an integer", float: "a finite number", str: "text", NoneType: "None"}
    words[tuple] = "a list in brackets"
    return words.get(origin or hint) or f"a {(origin or hint).__name__}"
