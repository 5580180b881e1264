"""Methods by name, and their parameters from text."""

import json
from collections.abc import Iterable
from dataclasses import fields, is_dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any

from ..errors import InputError
from . import (
    HTDC,
    ICD,
    M3ID,
    PAI,
    TPCD,
    VCD,
    Blank,
    Blur,
    Combined,
    DeCo,
    Devils,
    DoLa,
    GatedTPCD,
    Negative,
    Plain,
    Pressure,
    Safe,
)
from .code_digest import CODE_KEY, code_digest
from .parameters import Parameters, accepts, hints
from .plan import Method

AnyMethod = Method | GatedTPCD
MethodLike = AnyMethod | str

_KINDS: tuple[type[AnyMethod], ...] = (
    Plain,
    TPCD,
    HTDC,
    VCD,
    ICD,
    GatedTPCD,
    Safe,
    Pressure,
    PAI,
    M3ID,
    Blank,
    Blur,
)
_KINDS += (Devils, DoLa, DeCo, Negative, Combined)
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
    return configured(resolve(_imported(name) if ":" in name else name), settings)


def configured(method: AnyMethod, settings: Iterable[str]) -> AnyMethod:
    """The method with these `key=value` settings applied in order."""
    for setting in settings:
        key, equals, value = setting.partition("=")
        if not equals:
            raise InputError(f"the setting {setting!r} is not of the form key=value")
        method = _with_parameter(method, key.strip().replace("-", "_"), value)
    return method


def describe(method: Parameters) -> dict[str, Any]:
    """The method's name and every parameter, ready for JSON, with a digest of any code of the user's."""
    code: list[object] = [method]

    def plain(value: Any) -> Any:
        if isinstance(value, Parameters):
            return describe(value)
        if isinstance(value, partial):  # Its repr holds an address, which differs in every process.
            return {"function": value.func, "args": value.args, "keywords": value.keywords}
        if callable(value) or is_dataclass(value):
            code.append(value)
        return getattr(value, "__qualname__", None) or repr(value)

    kind = type(method)
    name = method.name if kind in _KINDS else f"{kind.__module__}:{kind.__qualname__}"
    described = {"name": name} | {field.name: getattr(method, field.name) for field in fields(method)}
    described = dict(json.loads(json.dumps(described, default=plain)))
    return described | ({CODE_KEY: digest} if (digest := code_digest(code)) else {})


def _imported(name: str) -> Any:
    module, _, attribute = name.partition(":")
    try:
        found = getattr(import_module(module), attribute)
        return found() if isinstance(found, type) else found
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise InputError(f"cannot load the method {name!r}: {error}") from error


def _with_parameter(method: Any, key: str, text: str) -> Any:
    """Sets one parameter from text. A dotted key such as `tpcd.alpha` sets one of a nested method."""
    key, _, inner = key.partition(".")
    known = hints(type(method))
    if key not in known or (inner and not is_dataclass(getattr(method, key))):
        raise InputError(f"{method.name} has no parameter {key!r}; it has {', '.join(known) or 'none'}")
    if inner:
        return replace(method, **{key: _with_parameter(getattr(method, key), inner, text)})
    if known[key] is Method:
        return replace(method, **{key: parse(text)})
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
