"""Methods by name, and their parameters from text."""

import json
from collections.abc import Iterable
from dataclasses import fields, is_dataclass, replace
from importlib import import_module
from typing import Any

from ..errors import InputError
from . import HTDC, ICD, M3ID, PAI, TPCD, VCD, Blank, Blur, GatedTPCD, Plain, Pressure, Safe
from .parameters import Parameters, accepts, hints
from .plan import Method

AnyMethod = Method | GatedTPCD
MethodLike = AnyMethod | str

_KINDS = (Plain, TPCD, HTDC, VCD, ICD, GatedTPCD, Safe, Pressure, PAI, M3ID, Blank, Blur)
METHODS: dict[str, type[AnyMethod]] = {kind.name: kind for kind in _KINDS}


def resolve(method: MethodLike) -> AnyMethod:
    """A method from itself or its name. Nothing is imported, so the name may come from anywhere."""
    if isinstance(method, AnyMethod):
        return method
    if not isinstance(method, str) or method.lower() not in METHODS:
        raise InputError(
            f"unknown method {method!r}; choose from {', '.join(METHODS)}, or pass a Method instance"
        )
    return METHODS[method.lower()]()


def parse(name: str, settings: Iterable[str] = ()) -> AnyMethod:
    """A method from a command line: a name or `module:Name`, and `key=value` settings."""
    method = resolve(_imported(name) if ":" in name else name)
    for setting in settings:
        key, equals, value = setting.partition("=")
        if not equals:
            raise InputError(f"the setting {setting!r} is not of the form key=value")
        method = _with(method, key.strip().replace("-", "_"), value)
    return method


def describe(method: Parameters) -> dict[str, Any]:
    """Its name and every parameter, ready for JSON."""

    def plain(value: Any) -> Any:
        if isinstance(value, Parameters):
            return describe(value)
        return getattr(value, "__qualname__", None) or repr(value)

    kind = type(method)
    name = method.name if kind in _KINDS else f"{kind.__module__}:{kind.__qualname__}"
    described = {"name": name} | {field.name: getattr(method, field.name) for field in fields(method)}
    return dict(json.loads(json.dumps(described, default=plain)))


def _imported(name: str) -> Any:
    module, _, attribute = name.partition(":")
    try:
        found = getattr(import_module(module), attribute)
        return found() if isinstance(found, type) else found
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise InputError(f"cannot load the method {name!r}: {error}") from error


def _with(method: Any, key: str, text: str) -> Any:
    """`tpcd.alpha` reaches into a method that holds another."""
    key, _, inner = key.partition(".")
    known = hints(type(method))
    if key not in known or (inner and not is_dataclass(getattr(method, key))):
        raise InputError(f"{method.name} has no parameter {key!r}; it has {', '.join(known) or 'none'}")
    if inner:
        return replace(method, **{key: _with(getattr(method, key), inner, text)})
    value = literal(text)
    # Where text is expected, "42" and "true" stay text.
    return replace(
        method, **{key: text if accepts(known[key], text) and not accepts(known[key], value) else value}
    )


def literal(text: str) -> Any:
    """A JSON value, Python's spelling of a constant, a number such as `.5`, or else the text itself."""
    constants = {"none": None, "true": True, "false": False}
    if text.lower() in constants:
        return constants[text.lower()]
    for read in (json.loads, float):
        try:
            value = read(text)
        except (ValueError, RecursionError):
            continue
        return text if isinstance(value, str) else tuple(value) if isinstance(value, list) else value
    return text
