"""Conversations in the transformers chat format, and the edits that make a branch of one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..errors import InputError
from .images import ImageSource

Part = dict[str, Any]
Message = dict[str, Any]
"""In normal form, its content is a list of `IMAGE` and `text` parts."""

IMAGE: Part = {"type": "image"}
MAX_IMAGES = 256


def text(words: str) -> Part:
    return {"type": "text", "text": words}


def turn(role: str, *parts: Part) -> Message:
    return {"role": role, "content": list(parts)}


def normalize(messages: object, escape: Callable[[str], str]) -> tuple[list[Message], list[ImageSource]]:
    """The messages in normal form, and their images in order. Only the assistant's text is not escaped."""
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
                _check_text(words, number)
                parts.append(text(words if message["role"] == "assistant" else escape(words)))
            elif kind in ("image", "image_url"):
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


def _check_text(words: str, number: int) -> None:
    try:
        words.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"message {number} is not valid Unicode at character {error.start}") from None


def _image_source(part: Mapping[str, Any], number: int) -> Any:
    source = next((part[key] for key in ("image", "path", "url", "image_url") if key in part), None)
    if isinstance(source, Mapping):
        source = source.get("url")
    if isinstance(encoded := part.get("base64"), str):
        source = encoded if encoded.startswith("data:") else f"data:,{encoded}"
    if source is None:
        raise InputError(f"message {number}: an image part needs 'image', 'path', 'url' or 'base64'")
    return source


def find_query(messages: Sequence[Message]) -> tuple[int, slice]:
    """The last user turn, and its last run of text parts; with none, the empty place at its end."""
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
    """`with_system` for a template that has no system turn."""
    rest = with_system(messages, instruction)[1:]
    at = _user_turns(rest)[0]
    return _with_content(rest, at, [text(instruction), *rest[at]["content"]])


def with_plain_system(messages: Sequence[Message]) -> list[Message]:
    """Out of normal form: a system message's content is one string."""
    return [
        {**m, "content": "".join(part.get("text", "") for part in m["content"])}
        if m["role"] == "system"
        else m
        for m in messages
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
