"""Checks conversations in the transformers chat format, and edits them into a branch's."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from ..errors import InputError
from .images import ImageSource, plain_source

Part = dict[str, Any]
Message = dict[str, Any]
"""In normal form, its content is a list of `IMAGE` and `text` parts."""

IMAGE: Part = {"type": "image"}
MAX_IMAGES = 256
PIXEL_BOUNDS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
"""An image part may carry these options. Each stands for an entry of the image processor's `size`."""

_IMAGE_TYPES = ("image", "image_url")
SOURCE_KEYS = ("image", "path", "url", "image_url", "base64", "bytes")


def text(words: str) -> Part:
    return {"type": "text", "text": words}


def turn(role: str, *parts: Part) -> Message:
    return {"role": role, "content": list(parts)}


def normalize(messages: object, escape: Callable[[str], str]) -> tuple[list[Message], list[ImageSource]]:
    """Returns the messages in normal form, and their images in order.

    All text but the assistant's is escaped. Dataset runs derive seeds from the result, so it must not change.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError("messages must be a non-empty list of {'role': ..., 'content': ...}")
    normal, images = [], []
    for number, message in enumerate(messages, 1):
        content = message.get("content") if isinstance(message, Mapping) else None
        if not isinstance(content, str | list | tuple) or not isinstance(message.get("role"), str):
            raise InputError(f"message {number} needs a 'role', and text or a list of parts as 'content'")
        parts = []
        for part in [text(content)] if isinstance(content, str) else content:
            kind = part.get("type") if isinstance(part, Mapping) else None
            if kind == "text" and isinstance(words := part.get("text"), str):
                _check_keys(part, ("type", "text"), number)
                _check_text(words, number)
                parts.append(text(words if message["role"] == "assistant" else escape(words)))
            elif kind in _IMAGE_TYPES:
                parts.append(IMAGE)
                images.append(_image_source(part, number))
            else:
                raise InputError(
                    f"message {number}: a part of type {kind!r} is not supported; "
                    "use {'type': 'text', 'text': ...} or {'type': 'image', 'image': ...}"
                )
        normal.append({**message, "content": parts})
    if len(images) > MAX_IMAGES:
        raise InputError(f"the request has {len(images)} images; the limit is {MAX_IMAGES}")
    return normal, images


def image_options(messages: Any) -> list[dict[str, int]]:
    """Returns the options of each image part, in order, for messages that `normalize` accepts."""
    return [
        {name: part[name] for name in PIXEL_BOUNDS if part.get(name) is not None}
        for message in messages
        if not isinstance(message["content"], str)
        for part in message["content"]
        if part["type"] in _IMAGE_TYPES
    ]


def _check_keys(part: Mapping[str, Any], known: Collection[str], number: int) -> None:
    for key, value in part.items():
        # A table gives every part every column, and "auto" is OpenAI's default.
        neutral = value is None or (key == "detail" and isinstance(value, str) and value == "auto")
        if key not in known and not neutral:
            raise InputError(f"message {number}: the key {key!r} of a part would have no effect; drop it")


def _check_text(words: str, number: int) -> None:
    try:
        words.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"message {number} is not valid Unicode at character {error.start}") from None


def _image_source(part: Mapping[str, Any], number: int) -> Any:
    _check_keys(part, ("type", *SOURCE_KEYS, *PIXEL_BOUNDS), number)
    for name in PIXEL_BOUNDS:
        if (bound := part.get(name)) is not None and (type(bound) is not int or bound < 1):
            raise InputError(f"message {number}: {name!r} must be a positive integer, not {bound!r}")
    keys = [key for key in SOURCE_KEYS if part.get(key) is not None]
    keys = ["bytes"] if keys == ["path", "bytes"] else keys  # A dataset keeps the file's name beside them.
    if len(keys) > 1:
        raise InputError(f"message {number}: an image part has both {keys[0]!r} and {keys[1]!r}; keep one")
    source = plain_source(part[keys[0]]) if keys else None
    if isinstance(source, Mapping):
        _check_keys(source, ("url",), number)
        source = source.get("url")
    if source is None:
        raise InputError(f"message {number}: an image part needs 'image', 'path', 'url' or 'base64'")
    if keys == ["base64"] and isinstance(source, str) and not source.startswith("data:"):
        return f"data:,{source}"
    return source


def find_query(messages: Sequence[Message]) -> tuple[int, slice]:
    """Returns the index of the last user turn and its last run of text parts, or an empty run at its end."""
    at = _user_turns(messages)[-1]
    kinds = [part["type"] for part in messages[at]["content"]]
    start = end = max((index + 1 for index, kind in enumerate(kinds) if kind == "text"), default=len(kinds))
    while start and kinds[start - 1] == "text":
        start -= 1
    return at, slice(start, end)


def with_query(messages: Sequence[Message], query: str) -> list[Message]:
    at, run = find_query(messages)
    parts = list(messages[at]["content"])
    parts[run] = [text(query)]
    return _with_content(messages, at, parts)


def with_system(messages: Sequence[Message], instruction: str) -> list[Message]:
    return [turn("system", text(instruction)), *(m for m in messages if m["role"] != "system")]


def with_opening(messages: Sequence[Message], instruction: str) -> list[Message]:
    """Opens the first user turn with the instruction, for a template that has no system turn."""
    rest = with_system(messages, instruction)[1:]
    at = _user_turns(rest)[0]
    return _with_content(rest, at, [text(instruction), *rest[at]["content"]])


def joined(message: Message, as_string: bool) -> Message:
    """Makes one text of a message without images. As a string, it leaves the normal form."""
    if IMAGE in message["content"]:
        raise InputError(f"the chat template takes no image in a message of the role {message['role']!r}")
    words = "".join(part["text"] for part in message["content"])
    return {**message, "content": words if as_string else [text(words)]}


def without_empty_keys(messages: Sequence[Message]) -> list[Message]:
    """Returns a copy of the messages without the keys that hold None or [], as tables and API replies do."""
    return [
        {
            key: value if key == "content" else copy.deepcopy(value)
            for key, value in message.items()
            if key == "content" or not (value is None or (isinstance(value, list) and not value))
        }
        for message in messages
    ]


def without_images(messages: Sequence[Message]) -> list[Message]:
    return [
        {**m, "content": [part for part in m["content"] if part != IMAGE] or [text("")]} for m in messages
    ]


def _with_content(messages: Sequence[Message], at: int, parts: list[Part]) -> list[Message]:
    return [*messages[:at], {**messages[at], "content": parts}, *messages[at + 1 :]]


def _user_turns(messages: Sequence[Message]) -> list[int]:
    turns = [at for at, message in enumerate(messages) if message["role"] == "user"]
    if not turns:
        raise InputError("the method rewrites the user's turn, but no message has the role 'user'")
    return turns
