"""The methods' earlier defaults, with which a run that was begun under them goes on."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from .code_digest import CODE_KEY
from .no_image import PAI
from .parameters import Parameters
from .tpcd import TPCD, Safe

DEFAULTS_VERSION = 2
"""Every run stores this number. It rises whenever a method's default changes."""

_FIRST_SAFE = (
    "{query} Go only by what the image clearly shows. If it does not show enough, say so instead of guessing."
)
# Each row is a class, a parameter, its earlier default, and the last version that had that default.
_CHANGED: list[tuple[type[Parameters], str, object, int]] = [
    (TPCD, "beta", 0.0, 1),
    (TPCD, "safe", _FIRST_SAFE, 1),
    (Safe, "template", _FIRST_SAFE, 1),
    (PAI, "boost", 0.0, 1),
]
# A method that was stored without one of these parameters behaved as it now does with this value.
_ADDED = {"beta": 0.0, "boost": 0.0, "layers": None}

AnyParameters = TypeVar("AnyParameters", bound=Parameters)


def with_defaults(method: AnyParameters, version: int) -> AnyParameters:
    """Gives each parameter that is at today's default, in nested methods too, the default of `version`.

    A parameter that a subclass declares again has its own default, and stays.
    """
    declared = method.__dataclass_fields__
    changes: dict[str, Any] = {
        key: earlier
        for key, value in vars(method).items()
        if isinstance(value, Parameters) and (earlier := with_defaults(value, version)) is not value
    }
    for kind, key, earlier_default, last_version in _CHANGED:
        inherited = declared.get(key) is kind.__dataclass_fields__[key]
        if version <= last_version and inherited and getattr(method, key) == declared[key].default:
            changes[key] = earlier_default
    return replace(method, **changes) if changes else method


def completed(stored: Any, current: Any) -> Any:
    """Adds what each method in the `stored` settings lacks beside its counterpart in the `current` ones.

    A newer parameter gets the value that keeps the earlier behaviour. A missing digest of the method's code
    is taken from `current`, since nothing says that the code has changed.
    """
    if isinstance(stored, list) and isinstance(current, list) and len(stored) == len(current):
        return list(map(completed, stored, current))
    if not (isinstance(stored, Mapping) and isinstance(current, Mapping)):
        return stored
    whole = {key: completed(value, current.get(key)) for key, value in stored.items()}
    if "name" in stored and stored["name"] == current.get("name"):
        for key in (key for key in current if key not in stored and key in (*_ADDED, CODE_KEY)):
            whole[key] = _ADDED.get(key, current[key])
    return whole
