"""A digest of the user's code behind a method, so that a stored run can tell when it has been edited."""

import ast
import hashlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.util import decode_source
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

CODE_KEY = "code_sha256"
"""The key of the digest in a method's description."""

_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}

Definition = ModuleType | type | FunctionType


def code_digest(values: Iterable[object]) -> str | None:
    """Digests the source files that define these functions, classes or instances, and their base classes.

    The files that those import from their own project count too. contrafuse and the standard library never
    count, so the result is None for a built-in method. Line endings and the files' location do not matter.
    Where there is no source file, as in a notebook, the bytecode stands in for it.
    """
    sources: dict[Path, str] = {}
    compiled: dict[Definition, str] = {}
    pending = list(map(_definition, values))
    while pending:
        definition = pending.pop()
        if definition in compiled or not _is_users(_module_name(definition)):
            continue
        if isinstance(definition, type):
            pending += definition.__bases__
        module = _module_attributes(definition)
        if (file := Path(module.get("__file__") or "")).suffix == ".py" and file.is_file():
            _read_with_imports(file, (module.get("__package__") or "").split("."), sources)
        else:
            compiled[definition], named = _compiled(definition)
            # Instances are left out, since a notebook's variables come and go.
            pending += (value for value in named if isinstance(value, Definition) and not _is_library(value))
    texts = sorted({*sources.values(), *compiled.values()})
    return hashlib.sha256(repr(texts).encode()).hexdigest()[:16] if texts else None


def _definition(value: object) -> Definition:
    """The class or function that holds the value's code."""
    if inspect.ismethod(value):
        value = value.__self__
    if callable(value) and not isinstance(value, type):
        value = inspect.unwrap(value)  # A decorator such as `functools.cache` wraps the user's function.
    return value if isinstance(value, Definition) else type(value)


def _module_name(definition: Definition) -> str:
    return str(definition.__name__ if isinstance(definition, ModuleType) else definition.__module__)


def _module_attributes(definition: Definition) -> dict[str, str | None]:
    return getattr(sys.modules.get(_module_name(definition)), "__dict__", {})


def _is_users(module_name: str) -> bool:
    package = module_name.partition(".")[0]
    return package != "contrafuse" and package not in sys.stdlib_module_names


def _is_library(definition: Definition) -> bool:
    return not _LIBRARY_FOLDERS.isdisjoint(Path(_module_attributes(definition).get("__file__") or "").parts)


def _read_with_imports(file: Path, package: list[str], sources: dict[Path, str]) -> None:
    """Adds the file's text and, unless it is installed among the libraries, that of the files it imports.

    The imports are read from the text, so the result does not depend on what the process has loaded.
    """
    root = file.absolute().parent
    for _ in filter(None, package):
        root = root.parent
    pending = [file.absolute()]
    while pending:
        if (file := pending.pop()) in sources:
            continue
        sources[file] = decode_source(file.read_bytes())
        if root.name not in _LIBRARY_FOLDERS:
            for path in _imported_paths(sources[file], file, root):
                inits = [folder / "__init__.py" for folder in (path, *path.parents) if root in folder.parents]
                pending += filter(Path.is_file, [*inits, path.parent / f"{path.name}.py"])


def _imported_paths(source: str, file: Path, root: Path) -> Iterator[Path]:
    """Where each module that the source imports would lie under `root`, without a suffix."""
    with suppress(SyntaxError):  # A file that is never really imported may be broken.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (root.joinpath(*a.name.split(".")) for a in node.names if _is_users(a.name))
            elif isinstance(node, ast.ImportFrom) and (node.level or _is_users(node.module or "")):
                start = file.parents[node.level - 1] if node.level else root
                module = start.joinpath(*(node.module or "").split("."))
                yield from (module, *(module / alias.name for alias in node.names))


def _compiled(definition: Definition) -> tuple[str, list[object]]:
    """A class's or a function's bytecode and constants as text, and the global values that it names."""
    globals_used: list[object] = []

    def spelled(value: object, scope: dict[str, object] | None = None) -> object:
        if isinstance(value, property | staticmethod | classmethod):
            return spelled(value.fget if isinstance(value, property) else value.__func__)
        if isinstance(value, FunctionType):
            return spelled(value.__code__, value.__globals__), _constant(value.__defaults__)
        if isinstance(value, CodeType) and scope is not None:
            named = tuple(map(scope.get, value.co_names))
            globals_used.extend(named)
            constants = [spelled(constant, scope) for constant in value.co_consts]
            return value.co_code, value.co_names, constants, _constant(named)
        return _constant(value)

    members = vars(definition) if isinstance(definition, type) else {"": definition}
    # Python's own attributes hold line numbers and addresses, and some appear only once the class is used.
    code = [(name, spelled(v)) for name, v in members.items() if callable(v) or not name.startswith("__")]
    return repr(code), globals_used


def _constant(value: object) -> object:
    """The value if its repr is the same in every process, and otherwise None."""
    if isinstance(value, frozenset):
        return sorted(repr(_constant(member)) for member in value)
    if isinstance(value, tuple):
        return list(map(_constant, value))
    return value if isinstance(value, str | bytes | int | float) else None
