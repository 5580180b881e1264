"""What a row of a request file asks, as a task for the engine."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from ..decoding import GREEDY, Decoding
from ..engine import Task
from ..errors import InputError
from ..methods.defaults import DEFAULTS_VERSION
from ..methods.registry import MethodLike, resolve
from ..prompts import messages as chat
from ..prompts.images import is_inline, is_url, plain_source
from . import conversations
from .arrow import arrow_files, arrow_rows
from .blobs import without_blobs
from .columns import PLACEHOLDER, Columns, MissingFieldError, filled, named_in
from .conversations import MARK, structured
from .folders import image_rows
from .rows import Row, read_rows

__all__ = ["PLACEHOLDER", "Item", "Requests", "row_seed"]


class Item(NamedTuple):
    """One row of a run."""

    fields: Mapping[str, Any]
    """Copied to the output, and compared with it on resuming. Anything that JSON holds."""
    task: Task | InputError
    """An error here becomes the row's `error`."""
    line: int | None = None
    """Where the row stands in its file, for error messages."""


def row_seed(seed: int, *identity: object) -> int:
    """Derives a request's seed from the run's seed and the row's content, never from its position."""
    return int.from_bytes(hashlib.sha256(json.dumps([seed, *identity]).encode()).digest()[:8]) >> 1


@dataclass(frozen=True)
class Requests:
    """How rows become tasks."""

    images: Path
    """The folder that relative image paths start from."""
    method: MethodLike = "plain"
    seed: int = 0
    system: str | None = None
    """The system message for rows that have none of their own."""
    template: str = PLACEHOLDER
    """`{prompt}` stands for the row's question, and `{name}` for any of its fields."""
    allow_urls: bool = False
    prompt: str | None = None
    """The question for rows that have none."""
    columns: Columns = field(default_factory=Columns)
    encoding: str = "utf-8"
    decoding: Decoding = GREEDY
    """The run's, which a row in OpenAI's batch format starts from."""
    defaults_version: int = DEFAULTS_VERSION
    """A run of version 1 goes on as it began: with its images first and in its output, and braces as text."""

    def __post_init__(self) -> None:
        if not named_in(self.template):
            raise InputError(
                f"the prompt template {self.template!r} must contain {PLACEHOLDER}, or a {{field}}"
            )
        if not self.images.is_dir():
            raise InputError(f"the image folder {self.images} does not exist")

    def items(self, path: Path) -> "Reading":
        """Each row of a file or folder with its task, or with the reason why it has none.

        If every row lacks a field that it needs, or none takes `prompt`, the fault is the command's, and is
        raised after the last.
        """
        return Reading(self, path)

    def _items(self, path: Path) -> Iterator[Item]:
        missing: MissingFieldError | None = None
        all_missing, prompt_is_unused = True, self.prompt is not None
        for row in self._rows(path):
            prompt_is_unused = prompt_is_unused and self._asks(row)
            try:
                task = self.task(row)
                item = Item(task.fields or {}, task, row.line)
            except InputError as error:
                item = Item(self._stored(row), error, row.line)
            all_missing &= isinstance(item.task, MissingFieldError)
            missing = missing or (item.task if isinstance(item.task, MissingFieldError) else None)
            yield item
        if missing and all_missing:
            raise InputError(f"{path}: no row can be answered, as {missing}")
        if prompt_is_unused:
            raise InputError(
                f"{path}: no row takes --prompt, as each has a question of its own; "
                "drop it, or pass --field prompt= to ignore theirs"
            )

    def task(self, row: Row) -> Task:
        """Raises `InputError` for a faulty row or a missing image. No image is opened."""
        if row.fault:
            raise InputError(row.fault)
        body = structured(row.get("body")) if self.columns.get(row, "messages") is None else None
        if isinstance(body, Mapping) and "messages" in body:
            return self._batch_task(row, body)
        return self._task(row, *self._conversation(row))

    def _rows(self, path: Path) -> Iterator[Row]:
        if files := arrow_files(path):
            return arrow_rows(files)
        if path.is_dir():
            return image_rows(path)
        return read_rows(path, self.encoding, [*self.columns.mapped.values(), *named_in(self.template)])

    def _asks(self, row: Row) -> bool:
        with suppress(InputError):
            own = (self.columns.get(row, "prompt"), self.columns.get(row, "messages"), row.get("body"))
            return any(value is not None for value in own)
        return True

    def _stored(self, row: Row) -> Mapping[str, Any]:
        return row.fields if row.image or self.defaults_version == 1 else without_blobs(row.fields)

    def _conversation(self, row: Row) -> tuple[list[chat.Message], bool]:
        """Returns the row's messages, and whether the template has yet to be applied to them."""
        get = replace(self.columns, first_wins=self.defaults_version == 1).get
        images = row.image or structured(get(row, "image"))
        listed = [] if images is None else images if isinstance(images, list) else [images]
        listed = [source for source in map(plain_source, listed) if source is not None]
        prompt = get(row, "prompt", fallback=False)
        # A misnamed column would otherwise give answers that never saw an image.
        lacks_image = not (listed or images == [] or "image" in self.columns.mapped)
        if (messages := get(row, "messages", fallback=prompt is None)) is not None:
            beside = None if images is None or self.defaults_version == 1 else listed
            turns = conversations.from_messages(structured(messages), beside, prompt)
            if lacks_image and self.defaults_version > 1 and conversations.has_unfilled_mark(turns):
                raise _no_image(row)
            return turns, True
        prompt = next((own for own in (get(row, "prompt"), self.prompt) if own is not None), None)
        if prompt is None and PLACEHOLDER in self.template:
            way_out = "give --prompt TEXT" + (
                "" if row.image else ", or name its column with --field prompt=COLUMN"
            )
            raise MissingFieldError.of(row, "'prompt', 'text', 'question' or 'messages'", way_out)
        if not isinstance(prompt, str | None):
            raise InputError(f"the prompt must be text, not {json.dumps(without_blobs(prompt))[:40]}")
        if lacks_image:
            raise _no_image(row)
        if self.defaults_version == 1:
            parts = [{**chat.IMAGE, "image": image} for image in listed]
            return [
                chat.turn("user", *parts, chat.text(conversations.without_edge_marks(prompt or "")))
            ], True
        has_inner_marks = MARK in conversations.without_edge_marks(prompt or "") or MARK in self.template
        if prompt is not None and PLACEHOLDER in self.template and not has_inner_marks:
            return conversations.from_prompt(prompt, listed), True
        return conversations.from_prompt(filled(self.template, row, prompt), listed), False

    def _task(self, row: Row, conversation: list[chat.Message], templated: bool) -> Task:
        messages, sources = chat.normalize(conversation, str)
        named = (
            [row.fields["image"]]
            if row.image
            else [without_blobs(s) if isinstance(s, bytes) else s for s in sources]
        )
        seed = row_seed(
            self.seed, [str(name).strip() for name in (self.columns.get(row, "id"), *named)], messages
        )
        if templated and self.template != PLACEHOLDER:
            at, run = chat.find_query(messages)
            query = "".join(part["text"] for part in messages[at]["content"][run])
            first = self.defaults_version == 1
            messages = chat.with_query(
                messages,
                self.template.replace(PLACEHOLDER, query) if first else filled(self.template, row, query),
            )
        if self.system and all(message["role"] != "system" for message in messages):
            messages = chat.with_system(messages, self.system)
        images = zip(sources, chat.image_options(conversation), strict=True)
        located = iter([{**chat.IMAGE, "image": self._locate(source), **own} for source, own in images])
        for message in messages:
            message["content"] = [next(located) if p == chat.IMAGE else p for p in message["content"]]
        candidates = structured(self.columns.get(row, "candidates"))
        if isinstance(candidates, str):
            candidates = [name.strip() for name in candidates.split("|")]
        return Task(messages, self.method, seed, candidates, fields=self._stored(row))

    def _batch_task(self, row: Row, body: Mapping[str, Any]) -> Task:
        from ..chat_request import ChatRequest

        request = ChatRequest.of(body)
        if request.n > 1 or any(image.detail == "low" for image in request.images()):
            raise InputError("a row gets one answer, from whole images; drop its 'n' and 'detail'")
        task = self._task(row, request.conversation(image.url for image in request.images()), True)
        method = (
            request.method_from(resolve(self.method))
            if request.method or request.method_params
            else self.method
        )
        seed = task.seed if request.seed is None else request.seed % 2**63
        return Task(
            task.messages, method, seed, options=request.options(vars(self.decoding)), fields=task.fields
        )

    def _locate(self, source: object) -> Path | str | bytes:
        if isinstance(source, str):
            source = plain_source(source.strip())
        if isinstance(source, bytes | str) and is_inline(source):
            return source
        if not isinstance(source, str | Path):
            raise InputError(
                f"an image must be a path or a URL, not {json.dumps(without_blobs(source))[:40]}"
            )
        if isinstance(source, str) and is_url(source):
            if not self.allow_urls:
                raise InputError(f"the image {source[:200]!r} is a URL; pass --allow-urls to fetch it")
            return source
        path = (self.images / source).absolute()
        try:
            found = path.is_file()
        except OSError as error:
            raise InputError(f"cannot read the image {str(source)[:80]!r}: {error.strerror}") from None
        if not found:
            raise InputError(f"there is no image file {str(path)[:400]!r}; correct the row, or --images")
        return path


class Reading(Iterator[Item]):
    """The items of one file or folder."""

    def __init__(self, requests: Requests, path: Path) -> None:
        self._requests, self._path, self._items = requests, path, requests._items(path)

    def __next__(self) -> Item:
        return next(self._items)

    def by_version(self, version: int) -> "Reading":
        """Starts again, by the rules with which a stored run was begun."""
        return replace(self._requests, defaults_version=version).items(self._path)


def _no_image(row: Row) -> MissingFieldError:
    way_out = "name its column with --field image=COLUMN, or pass --field image= for text alone"
    return MissingFieldError.of(row, "'image', or [] for none", way_out)
