"""The shapes in which public files hold a conversation, and where its images stand."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import InputError
from ..prompts import messages as chat

MARK = "<image>"
_ROLES = "system", "developer", "user", "assistant", "tool"
_SPEAKERS = {"human": "user", "gpt": "assistant"}
_EDGE_MARKS = re.compile(rf"\A(?:{MARK}\s*)+|{MARK}\Z")


def structured(value: Any) -> Any:
    """Parses text that looks like a JSON list or object, which is how a CSV cell gives one."""
    if isinstance(value, str) and re.match(r'\s*[\[{]\s*["{\]]', value):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            raise InputError(f"{value[:40]!r} starts like JSON, but is not valid JSON") from None
    return value


def without_edge_marks(prompt: str) -> str:
    return _EDGE_MARKS.sub("", prompt.strip()).strip()


def from_prompt(prompt: str, images: Sequence[Any]) -> list[chat.Message]:
    """Each image stands at its mark. Without marks, they all come first."""
    if prompt.count(MARK) != len(images) and (not images or MARK not in without_edge_marks(prompt)):
        prompt = without_edge_marks(prompt)
    return with_images([chat.turn("user", chat.text(prompt.strip()))], images)


def from_messages(messages: Any, images: Sequence[Any] | None, prompt: Any) -> list[chat.Message]:
    """Refuses an unknown role, which a template may skip, and a question or image that the messages lack.

    LLaVA's form, and messages beside a list of `images`, are training rows, whose last answer is the label.
    """
    is_labelled = isinstance(messages, list) and all(isinstance(m, Mapping) and "from" in m for m in messages)
    if is_labelled:
        messages = [
            {"role": _SPEAKERS.get(str(m["from"]), m["from"]), "content": m.get("value")} for m in messages
        ]
    if images is not None and _lacks_images(messages):
        messages, images, is_labelled = with_images(messages, images), None, True
    if is_labelled and messages and messages[-1].get("role") == "assistant":
        messages = messages[:-1]
    turns, sources = chat.normalize(messages, str)
    for number, turn in enumerate(turns, 1):
        if turn["role"] not in _ROLES:
            raise InputError(f"message {number} has the role {turn['role'][:40]!r}; use {', '.join(_ROLES)}")
    if any(image not in sources for image in images or ()):
        raise InputError(
            "the row has an 'image' beside its 'messages', which hold others; "
            "put it in a message's content, or rename the field"
        )
    texts = ["".join(part.get("text", MARK) for part in turn["content"]) for turn in turns]
    if prompt is not None and not any(without_edge_marks(str(prompt)) in text for text in texts):
        raise InputError(
            "the row has a 'prompt', 'text' or 'question' beside its 'messages', which lack it; "
            "put it in a message's content, or rename the field"
        )
    return list(messages)


def has_unfilled_mark(messages: Sequence[Mapping[str, Any]]) -> bool:
    """Returns whether a question opens or ends with a mark, although the conversation has no image."""
    turns, sources = chat.normalize(messages, str)
    texts = (part.get("text", "") for turn in turns if turn["role"] == "user" for part in turn["content"])
    return not sources and any(_EDGE_MARKS.search(text.strip()) for text in texts)


def with_images(messages: Sequence[Mapping[str, Any]], images: Sequence[Any]) -> list[chat.Message]:
    """Puts the images into empty image parts, or else at marks, or else before the first question."""
    turns = [{**m, "content": _parts(m["content"])} for m in messages]
    if not images:
        return turns
    asking = [turn for turn in turns if turn.get("role") == "user"]
    if not any(map(_is_empty_image, (part for turn in turns for part in turn["content"]))):
        for turn in asking:
            turn["content"] = [piece for part in turn["content"] for piece in _cut_at_marks(part)]
    places = [part for turn in turns for part in turn["content"] if _is_empty_image(part)]
    if not places and asking:
        asking[0]["content"][:0] = places = [{**chat.IMAGE} for _ in images]
    if len(places) != len(images):
        raise InputError(
            f"the row has {len(images)} images, but {len(places)} places for them, such as {MARK}"
        )
    for at, part in enumerate(places):
        index = part.pop("index", None)
        if index is not None and (type(index) is not int or not 0 <= index < len(images)):
            raise InputError(
                f"an image part has the index {index!r:.40}, but the row has {len(images)} images"
            )
        part["image"] = images[at if index is None else index]
    return turns


def _parts(content: Any) -> list[chat.Part]:
    return [chat.text(content)] if isinstance(content, str) else [dict(part) for part in content]


def _lacks_images(messages: Any) -> bool:
    """Returns whether the messages are well formed, and name no image of their own."""
    if not isinstance(messages, list) or not all(isinstance(message, Mapping) for message in messages):
        return False
    contents = [message.get("content") for message in messages]
    if not all(isinstance(content, str | list) for content in contents):
        return False
    parts = [part for content in contents if isinstance(content, list) for part in content]
    return all(
        isinstance(part, Mapping) and (part.get("type") == "text" or _is_empty_image(part)) for part in parts
    )


def _is_empty_image(part: Mapping[str, Any]) -> bool:
    return part.get("type") == "image" and all(part.get(key) is None for key in chat.SOURCE_KEYS)


def _cut_at_marks(part: chat.Part) -> list[chat.Part]:
    """A line break beside a mark belongs to the mark, as does white space after those that open the text."""
    if not isinstance(words := part.get("text"), str) or MARK not in words:
        return [part]
    pieces: list[chat.Part] = []
    for text in re.split(rf"\n?{MARK}\n?", words):
        own = text if any("text" in piece for piece in pieces) else text.lstrip()
        pieces += [*([chat.text(own)] if own.strip() else []), {**chat.IMAGE}]
    return pieces[:-1]
