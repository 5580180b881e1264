"""A resumable run: compare the input with what is saved, answer the rest, and save each row at once."""

import hashlib
import json
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from ..engine import Engine, Task
from ..errors import InputError
from ..methods.code_digest import CODE_KEY
from ..methods.defaults import DEFAULTS_VERSION, completed, with_defaults
from ..methods.registry import METHODS, resolve
from ..methods.tuned import Tuned
from . import spreadsheet
from .answers import Answer, Answerer, Answering, Group, result_of
from .grouping import by_image
from .images import Digests, sources
from .progress import progress
from .requests import Item, Reading
from .results import KEY, Manifest, Saved, Summary, read_results
from .store import Store, stored_manifest

Pair = Item | tuple[Mapping[str, Any], Task]
Items = Sequence[Pair] | Callable[[], Iterable[Pair]]
"""They are read more than once, so a stream is given as a function that starts it."""

_WAY_OUT = "go back to what it was made with, name another output, or delete it to start again"
_IMAGES = "image_sha256"
# A setting may change to name what it had resolved to. That is the way to resume after the model's branch has
# moved on, or on a device with another default dtype.
_PINS = {"revision": "commit", "dtype": "dtype"}


def run(
    engine: Engine | Callable[[], Engine],
    items: Items,
    settings: Mapping[str, Any],
    output: Path,
    *,
    options: Mapping[str, Any] | None = None,
    retry_errors: bool = False,
    label: str | None = "Answering",
) -> Summary:
    """Writes each item's fields and its `contrafuse` object to `output`, as JSON lines or CSV, in order.

    Run again, it does only what is missing. It raises `InputError` if the settings, the options, the fields,
    an answered row's image files or the weights differ from the saved run's, or if another run holds the
    file. A row that fails gets an `error`, and the rest go on. `read_results` and `Manifest.read` read the
    run back.

    engine: or a function that loads one, which is called only if a row is left to answer.
    items: (fields, task) pairs. Each task has its own method and seed; see `row_seed`. A method given by
        name has the defaults with which the run was begun. A few thousand tasks are in memory at once, so
        give images as paths.
    settings: whatever decides the answers and is not in the fields, as JSON: the model, its `revision`,
        `describe(method)`, the seed.
    options: those of `Engine.stream`, such as `max_new_tokens`. They are stored with the settings.
    retry_errors: answer failed rows again. Their fields may have been corrected.
    label: of the progress display; None for silence.
    """

    def answerer(groups: Iterable[Group]) -> Generator[Answer, None, None]:
        loaded = engine() if callable(engine) else engine
        return Answering(loaded, options or {}, settings.get("revision"))(groups)

    stored = {**settings, **(options or {})}
    return run_with(answerer, items, stored, output, retry_errors=retry_errors, label=label)


def run_with(
    answerer: Answerer,
    items: Items,
    settings: Mapping[str, Any],
    output: Path,
    *,
    retry_errors: bool = False,
    label: str | None = "Answering",
) -> Summary:
    """`run`, with something else than one engine in this process to do the answering."""
    with Store.locked(output) as store:
        spreadsheet.require_untouched(output)
        session = _Run(store, items, output, retry_errors)
        session.open(json.loads(json.dumps(settings)))
        with spreadsheet.exported(output):
            session.complete(answerer, label)
            store.finish()
        return Summary.of(read_results(output))


def defaults_version(output: Path) -> int:
    """The version of the methods' defaults for a run into `output`: a run that resumes keeps its own."""
    manifest = stored_manifest(output)
    return manifest.defaults_version if manifest and manifest.loaded else DEFAULTS_VERSION


class _PendingRow(NamedTuple):
    """A row that is being answered."""

    fields: str
    """The fields are kept as JSON text, which takes the least memory."""
    line: int | None
    images: list[str | None]
    """Digests taken before the engine reads the files, so that a change in between cannot pass unnoticed."""


class _Run:
    def __init__(self, store: Store, items: Items, output: Path, retry_errors: bool) -> None:
        self._store, self._items, self._output, self._retry = store, items, output, retry_errors
        self._version = defaults_version(output)
        self._kept = bytearray()
        """For each row, whether its result is saved and stays."""
        self._done = 0
        self._in_flight: dict[int, _PendingRow] = {}
        self._digests = Digests()

    def open(self, settings: Mapping[str, Any]) -> None:
        """Reads the whole input, so that any refusal comes before the model loads or a file changes."""
        digest, answered, changed = hashlib.sha256(), False, None
        for index, (item, saved) in enumerate(zip(self._read(), self._store.rows(), strict=False)):
            where = f"line {item.line}" if item.line else f"row {index + 1}"
            if KEY in item.fields:
                raise InputError(
                    f"{where} of the input has a field {KEY!r}, which the output needs; rename it"
                )
            fields = _canonical(item.fields)
            digest.update(fields.encode())
            self._kept.append(saved is not None and not (self._retry and saved.error))
            answered |= saved is not None and not saved.error
            if saved and self._kept[-1] and not changed:
                changed = self._change(item, saved, where)
        if not self._kept:
            raise InputError("the input has no rows")
        old, new = self._store.manifest, Manifest(settings, len(self._kept), digest.hexdigest())
        if old is None or not (answered or old.loaded):  # no model ever answered, so there is nothing to keep
            self._store.start(replace(new, defaults_version=DEFAULTS_VERSION))
            self._kept = bytearray(new.rows)
            return
        for setting, fact in _PINS.items():
            if fact in old.loaded and settings.get(setting) == old.loaded[fact]:
                new = replace(new, settings={**new.settings, setting: old.settings.get(setting)})
        require_same(self._output, completed(old.settings, new.settings), new.settings)
        if old.rows != new.rows:
            changed = f"it had {old.rows:,} rows, and now has {new.rows:,}"
        if changed or (old.input_sha256 != new.input_sha256 and not self._retry):
            raise InputError(
                f"{self._output} was made from another input ({changed or 'an unanswered row has changed'}); "
                f"{_WAY_OUT}; --retry-errors accepts corrections to rows without an answer"
            )
        self._store.resume()
        self._store.write_manifest(replace(new, loaded=old.loaded, defaults_version=old.defaults_version))
        self._done = sum(self._kept)

    def complete(self, answerer: Answerer, label: str | None) -> None:
        groups = by_image(self._pending())
        if (first := next(groups, None)) is not None:
            answers = answerer(chain([first], groups))
            with closing(answers), progress(label, self._done, len(self._kept)) as show:
                for row, result, loaded in answers:
                    self._require_weights(loaded)
                    self._save(row, result)
                    show(self._done)
        if self._done != len(self._kept):
            raise InputError("the input changed during the run; run the command again")

    def _change(self, item: Item, saved: Saved, where: str) -> str | None:
        if _canonical(saved.fields) != _canonical(item.fields):
            return f"{where} has changed"
        if isinstance(item.task, Task) and (
            image := self._digests.changed(item.task, saved.result.get(_IMAGES, ()))
        ):
            return f"the image {str(image)!r} of {where} has changed"
        return None

    def _pending(self) -> Iterator[tuple[int, Task, int]]:
        for index, (kept, item) in enumerate(zip(self._kept, self._read(), strict=False)):
            if not kept:
                fields = json.dumps(dict(item.fields))
                images = self._digests.of(item.task) if isinstance(item.task, Task) else []
                self._in_flight[index] = _PendingRow(fields, item.line, images)
                if isinstance(item.task, Exception):
                    self._save(index, result_of(item.task))
                else:
                    inline = sum(
                        len(source) for source in sources(item.task) if isinstance(source, str | bytes)
                    )
                    yield index, self._with_run_defaults(item.task), len(fields) + inline

    def _with_run_defaults(self, task: Task) -> Task:
        version = self._version
        if version < DEFAULTS_VERSION and isinstance(task.method, str) and task.method.lower() in METHODS:
            return replace(task, method=with_defaults(resolve(task.method), version))
        return task

    def _save(self, index: int, result: dict[str, Any]) -> None:
        fields, line, images = self._in_flight.pop(index)
        if "error" not in result and any(images):
            result = {**result, _IMAGES: images}
        elif "error" in result and line:
            result = {"error": f"line {line}: {result['error']}"}
        self._store.put(index, Saved(json.loads(fields), result))
        self._done += 1

    def _read(self) -> Iterator[Item]:
        pairs = self._items() if callable(self._items) else self._items
        if isinstance(pairs, Reading) and self._version < DEFAULTS_VERSION:
            pairs = pairs.by_version(self._version)
        return (Item(*pair) for pair in pairs)

    def _require_weights(self, loaded: Mapping[str, Any]) -> None:
        manifest = self._store.manifest
        assert manifest
        # Only a task that asks for "tuned" says what it stands for, so either side may lack that.
        tuned = {key: facts[key] for facts in (manifest.loaded, loaded) for key in facts if key == Tuned.name}
        loaded = {**loaded, **tuned}
        require_same(self._output, completed({**tuned, **(manifest.loaded or loaded)}, loaded), loaded)
        self._store.write_manifest(replace(manifest, loaded=loaded))


def require_same(output: Path, old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    """Raises `InputError` at the first difference between what the output was made with and what is new."""
    if difference := next(_differences(old, new), None):
        raise InputError(f"{output} was made with {difference}; {_WAY_OUT}")


def _canonical(fields: Mapping[str, Any]) -> str:
    return json.dumps(dict(fields), sort_keys=True)


def _differences(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key in {**old, **new}:
        before, now = old.get(key), new.get(key)
        if isinstance(before, Mapping) and isinstance(now, Mapping):
            yield from _differences(before, now, f"{prefix}{key}.")
        elif before != now and key == CODE_KEY:
            yield f"other code for {prefix.removesuffix('.')} (its module, or one that it uses, has changed)"
        elif before != now:
            yield f"{prefix}{key} = {json.dumps(before)}, not {json.dumps(now)}"
