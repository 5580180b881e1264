"""Methods by name or from a file, and their parameters from text."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, is_dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path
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
    Brief,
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
from .defaults import DEFAULTS_VERSION, with_defaults
from .method_file import MethodFile
from .parameters import Parameters, accepts, hints
from .plan import Method
from .tuned import Tuned

AnyMethod = Method | GatedTPCD
MethodLike = AnyMethod | str | os.PathLike[str]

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
    Devils,
    DoLa,
    DeCo,
    Negative,
    Brief,
    Combined,
)
METHODS: dict[str, type[AnyMethod]] = {kind.name: kind for kind in _KINDS}


def named(name: str) -> AnyMethod:
    """A built-in method. No file is opened and nothing is imported, so the name may come from anywhere."""
    kinds = METHODS | {Tuned.name: Tuned}
    if not isinstance(name, str) or name.lower() not in kinds:
        raise InputError(
            f"unknown method {name!r:.200}; choose from {', '.join(kinds)}, "
            "or pass a method file (.json) or a Method instance"
        )
    return kinds[name.lower()]()


def resolve(method: MethodLike) -> AnyMethod:
    """A method from itself, its name or its file. Nothing is imported. Give an untrusted name to `named`."""
    if isinstance(method, AnyMethod):
        return method
    if not (isinstance(method, os.PathLike) or (isinstance(method, str) and is_file_name(method))):
        return named(method)
    description = MethodFile.read(Path(method)).method
    try:
        return from_description(description)
    except InputError as error:
        raise InputError(f"{os.fspath(method)}: {error}") from None


def is_file_name(name: str) -> bool:
    return name.lower().endswith(".json")


def parse(name: str, settings: Iterable[str] = (), defaults_version: int = DEFAULTS_VERSION) -> AnyMethod:
    """A method from a command line, with `key=value` settings.

    The name is a built-in one, `module:Name`, a method file, or `module:FILE` for a file that needs a module.
    A file's values are no defaults, so `defaults_version` leaves them alone.
    """
    if not is_file_name(name):
        method = with_defaults(resolve(_imported(name) if ":" in name else name), defaults_version)
        return configured(method, settings)
    module, colon, file = name.partition(":")
    if colon and not os.path.exists(name) and not Path(name).drive:  # noqa: PTH110 (it never raises)
        _imported(f"{module}:__name__")
        name = file
    return configured(resolve(name), settings)


def from_description(description: Mapping[str, Any]) -> AnyMethod:
    """The inverse of `describe`. A parameter that is left out has its default."""
    kind = _described_kind(description.get("name"))
    known = hints(kind)
    parameters: dict[str, Any] = {}
    for key, value in description.items():
        if key in known:
            nested = isinstance(value, Mapping) and "name" in value
            parameters[key] = from_description(value) if nested else _whole(value, known[key])
        elif key not in ("name", CODE_KEY):
            raise _unknown_parameter(kind.name, key, hints(kind))
    try:
        return kind(**parameters)
    except TypeError as error:
        raise InputError(f"cannot make {description['name']}: {error}") from None


def map_methods(method: Any, change: Callable[[Any], Any]) -> Any:
    """Applies `change` to each method that is nested in this one, and then to the result."""
    inner = {
        key: changed
        for key, value in vars(method).items()
        if isinstance(value, Parameters) and (changed := map_methods(value, change)) is not value
    }
    return change(replace(method, **inner) if inner else method)


def untuned(method: AnyMethod, checkpoint: Callable[[], str | None]) -> AnyMethod:
    """The method with what "tuned" stands for in its place. Without one, it returns the same object."""
    found: AnyMethod = map_methods(
        method, lambda one: one.method_for(checkpoint()) if isinstance(one, Tuned) else one
    )
    return found


def configured(method: AnyMethod, settings: Iterable[str]) -> AnyMethod:
    """The method with these `key=value` settings. A nested method is chosen before its own are applied."""
    for setting in sorted(settings, key=lambda text: text.partition("=")[0].count(".")):
        key, equals, value = setting.partition("=")
        if not equals:
            raise InputError(f"the setting {setting!r} is not of the form key=value")
        method = _with_parameter(method, key.strip().replace("-", "_"), value)
    return method


def with_parameters(method: Any, parameters: Mapping[str, Any]) -> Any:
    """The method with these values from JSON. As with `named`, they may come from anywhere.

    A nested method is given as a built-in name, or as an object of parameters with or without a `name`.
    """
    known, changes = {} if isinstance(method, Tuned) else hints(type(method)), {}
    for key, value in parameters.items():
        if key not in known:
            raise _unknown_parameter(method.name, key, known)
        if isinstance(inner := getattr(method, key), Parameters) and isinstance(value, str | Mapping):
            own = {"name": value} if isinstance(value, str) else dict(value)
            changes[key] = with_parameters(named(own.pop("name")) if "name" in own else inner, own)
        else:
            changes[key] = _whole(value, known[key])
    return replace(method, **changes) if changes else method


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
    name = method.name if kind in (*_KINDS, Tuned) else f"{kind.__module__}:{kind.__qualname__}"
    described = {"name": name} | {field.name: getattr(method, field.name) for field in fields(method)}
    described = dict(json.loads(json.dumps(described, default=plain)))
    return described | ({CODE_KEY: digest} if (digest := code_digest(code)) else {})


def _described_kind(name: object) -> type[AnyMethod]:
    """A class of the user's counts only if its module is imported already, so a file cannot run code."""
    if isinstance(name, str) and name.lower() in METHODS:
        return METHODS[name.lower()]
    if not isinstance(name, str) or ":" not in name:
        raise InputError(f"the method's 'name' is {name!r:.200}; choose from {', '.join(METHODS)}")
    module, _, attribute = name.partition(":")
    kind = getattr(sys.modules.get(module), "__dict__", {}).get(attribute)
    if not isinstance(kind, type) or not issubclass(kind, AnyMethod) or issubclass(kind, Tuned):
        raise InputError(
            f"{name!r:.200} is no method class that has been imported, and a file imports nothing; "
            f"if you trust {module!r:.200}, import it first, or write --method MODULE:FILE"
        )
    return kind


def _whole(value: Any, hint: Any) -> Any:
    """Takes 5.0 for 5 where an integer is needed, since JSON has only one kind of number."""
    if accepts(hint, value):
        return value
    if isinstance(value, list):
        return [_whole(item, int) if isinstance(item, float) else item for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _unknown_parameter(name: str, key: str, known: Iterable[str]) -> InputError:
    return InputError(f"{name} has no parameter {key!r:.200}; it has {', '.join(known) or 'none'}")


def _imported(name: str) -> Any:
    module, _, attribute = name.partition(":")
    try:
        found = getattr(import_module(module), attribute)
        return found() if isinstance(found, type) else found
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise InputError(f"cannot load the method {name!r}: {error}") from error


def _with_parameter(method: Any, key: str, text: str) -> Any:
    """Sets one parameter from text. A dotted key such as `tpcd.alpha` sets one of a nested method."""
    if isinstance(method, Tuned):
        return Tuned((*method.settings, f"{key}={text}"))
    key, _, inner = key.partition(".")
    known = hints(type(method))
    if key not in known or (inner and not is_dataclass(getattr(method, key))):
        raise _unknown_parameter(method.name, key, known)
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
