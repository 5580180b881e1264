"""What a row of a request file asks, as a task for the engine."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..engine import Task
from ..errors import InputError
from ..methods.registry import MethodLike
from ..prompts import messages as chat
from ..prompts.images import is_url
from .rows import Row, read_rows

PLACEHOLDER = "{prompt}"
_ROLES = "system", "developer", "user", "assistant", "tool"
_LLAVA_IMAGE_TOKENS = re.compile(r"\A(?:<image>\s*)+|<image>\Z")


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
    """`{prompt}` stands for the row's question. Every other brace is text."""
    allow_urls: bool = False

    def __post_init__(self) -> None:
        if PLACEHOLDER not in self.template:
            raise InputError(f"the prompt template {self.template!r} must contain {PLACEHOLDER}")
        if not self.images.is_dir():
            raise InputError(f"the image folder {self.images} does not exist")

    def items(self, path: Path) -> Iterator[Item]:
        """Each row of the file with its task, or with the reason why it has none."""
        for row in read_rows(path):
            try:
                yield Item(row.fields, self.task(row), row.line)
            except InputError as error:
                yield Item(row.fields, error, row.line)

    def task(self, row: Row) -> Task:
        """Raises `InputError` for a faulty row or a missing image. No image is opened."""
        if row.fault:
            raise InputError(row.fault)
        conversation = _conversation(row)
        messages, sources = chat.normalize(conversation, str)
        row_id = row.get("question_id") if row.get("id") is None else row.get("id")
        names = [str(name).strip() for name in (row_id, *sources)]
        seed = row_seed(self.seed, names, messages)
        if self.template != PLACEHOLDER:
            at, run = chat.find_query(messages)
            query = "".join(part["text"] for part in messages[at]["content"][run])
            messages = chat.with_query(messages, self.template.replace(PLACEHOLDER, query))
        if self.system and all(message["role"] != "system" for message in messages):
            messages = chat.with_system(messages, self.system)
        images = zip(sources, chat.image_options(conversation), strict=True)
        located = iter([{**chat.IMAGE, "image": self._locate(source), **own} for source, own in images])
        for message in messages:
            message["content"] = [next(located) if p == chat.IMAGE else p for p in message["content"]]
        return Task(messages, self.method, seed, _candidates(row), fields=row.fields)

    def _locate(self, source: object) -> Path | str:
        if not isinstance(source, str):
            raise InputError(f"an image must be a path or a URL, not {json.dumps(source)[:40]}")
        source = source.strip()
        if is_url(source):
            if not self.allow_urls and not source.startswith("data:"):
                raise InputError(f"the image {source[:200]!r} is a URL; pass --allow-urls to fetch it")
            return source
        path = (self.images / source).absolute()
        try:
            found = path.is_file()
        except OSError as error:
            raise InputError(f"cannot read the image {source[:200]!r}: {error.strerror}") from None
        if not found:
            raise InputError(f"there is no image file {str(path)!r}; correct the row, or --images")
        return path


def _conversation(row: Row) -> object:
    prompt, images = row.get("prompt", "text", "question"), row.get("image", "images")
    if (messages := row.get("messages")) is not None:
        messages = _structured(messages)
        _check_messages(messages, prompt, images)
        return messages
    has = f"it has {', '.join(map(repr, row.fields))[:200] or 'no fields'}"
    if prompt is None:
        raise InputError(f"the row needs a value for 'prompt', 'text', 'question' or 'messages'; {has}")
    if not isinstance(prompt, str):
        raise InputError(f"the prompt must be text, not {json.dumps(prompt)[:40]}")
    if images is None:  # or a misnamed column would give answers that never saw an image
        raise InputError(f"the row needs a value for 'image', or [] for none; {has}")
    parts = [{**chat.IMAGE, "image": image} for image in _listed(images)]
    return [chat.turn("user", *parts, chat.text(_question(prompt)))]


def _check_messages(messages: object, prompt: Any, images: Any) -> None:
    """Refuses an unknown role, which a template may skip, and a question or image that the messages lack."""
    turns, sources = chat.normalize(messages, str)
    for number, turn in enumerate(turns, 1):
        if turn["role"] not in _ROLES:
            raise InputError(f"message {number} has the role {turn['role'][:40]!r}; use {', '.join(_ROLES)}")
    if images and any(image not in sources for image in _listed(images)):
        raise InputError(
            "the row has an 'image' beside its 'messages', which lack it; "
            "put it in a message's content, or rename the field"
        )
    texts = [part.get("text", "") for turn in turns for part in turn["content"]]
    if prompt is not None and not any(_question(str(prompt)) in text for text in texts):
        raise InputError(
            "the row has a 'prompt', 'text' or 'question' beside its 'messages', which lack it; "
            "put it in a message's content, or rename the field"
        )


def _question(prompt: str) -> str:
    return _LLAVA_IMAGE_TOKENS.sub("", prompt.strip()).strip()


def _listed(images: Any) -> list[Any]:
    images = _structured(images)
    return images if isinstance(images, list) else [images]


def _candidates(row: Row) -> Any:
    candidates = _structured(row.get("candidates"))
    return [name.strip() for name in candidates.split("|")] if isinstance(candidates, str) else candidates


def _structured(value: Any) -> Any:
    """Parses text that looks like a JSON list or object, which is how a CSV cell gives one."""
    if isinstance(value, str) and re.match(r'\s*[\[{]\s*["{\]]', value):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            raise InputError(f"{value[:40]!r} starts like JSON, but is not valid JSON") from None
    return value
