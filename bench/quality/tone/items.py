"""The cases of a tone run, from tone-matters' files or from the user's own rows."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import get_args

from contrafuse.datasets.rows import Row
from contrafuse.errors import InputError
from contrafuse.methods.commitment import TaskName, commitment, normalised
from contrafuse.text_files import read_json, read_text

from ..cases import Record, records
from .item import Item
from .prompts import Prompts

_TASKS: dict[int, TaskName] = {1: "text", 2: "text", 3: "text", 4: "time", 5: "time", 6: "time"}
_TASKS |= {7: "object", 8: "intent"}

Readable = Mapping[tuple[int, int], Sequence[str]]
"""By category and image number, text that the image really shows."""


def read_negatives(path: Path, images: Path, prompts: Prompts, readable: Readable) -> list[Item]:
    """The benchmark's annotation file. An item's category is its folder."""
    content = read_json(path)
    entries = content.get("items") if isinstance(content, dict) else None
    if not isinstance(entries, list) or not entries:
        raise InputError(f"{path} has no list of 'items'; give tone-matters' final_annotations_800.json")
    items, text, at = [], read_text(path), 0
    for number, entry in enumerate(entries, 1):
        fields = entry if isinstance(entry, dict) else {}
        # json keeps no positions, so the line is where the item's file name next appears.
        found = text.find(json.dumps(fields.get("image_file", ...), default=str), at)
        at = max(at, found + 1)
        line = text.count("\n", 0, found) + 1
        record = Record(Row(line, fields), f"{path}, " + (f"line {line}" if found >= 0 else f"item {number}"))
        image = record.text("image_file").replace("\\", "/")
        numbers = _numbers(image)
        if numbers[0] not in _TASKS:
            raise InputError(f"{record.where}: {image!r} must start with its category, from 01_ to 08_")
        task = _TASKS[numbers[0]]
        subject = record.text("absent_object") if task in ("object", "intent") else ""
        category = re.sub(r"_\d+$", "", PurePosixPath(image.split("/")[0]).stem)
        question = prompts.question(task, subject)
        known = readable.get(numbers, ())
        items.append(
            Item(image, question, images / image, record.where, category, task, subject, None, known)
        )
    return items


def read_positives(path: Path, prompts: Prompts) -> list[Item]:
    """Rows of `image`, `task` and `target`, and perhaps `category`. Images are relative to the file."""
    items = []
    for record in records(path):
        image, target, name = record.text("image"), record.text("target"), record.text("task").lower()
        task: TaskName | None = next((t for t in get_args(TaskName) if t == name != "open"), None)
        if task is None:
            raise InputError(f"{record.where}: the task must be text, time, object or intent, not {name!r}")
        if not (commitment(target, task) if task == "time" else normalised(target)):
            raise InputError(f"{record.where}: the target {target!r} is no {task}; a time is written as 3:05")
        subject = target if task in ("object", "intent") else ""
        category = record.text("category", default=f"positive_{task}")
        question = prompts.question(task, subject)
        items.append(
            Item(
                f"positives/{image}",
                question,
                path.parent / image,
                record.where,
                category,
                task,
                subject,
                target,
            )
        )
    return items


def read_readable(paths: Sequence[Path]) -> Readable:
    """The benchmark's two lists. One names an image by its file, the other by an id: category and number."""
    readable: dict[tuple[int, int], list[str]] = {}
    for record in (record for path in paths for record in records(path)):
        # Beside a file's name, an id may be a mere row number.
        name = record.text("image_file") if record.get("image_file") else record.text("image_file", "id")
        numbers = (int(name[:2]), int(name[2:])) if re.fullmatch(r"0\d{3,}", name) else _numbers(name)
        if numbers[0] not in _TASKS:
            raise InputError(
                f"{record.where}: {name!r} names no image; an id such as 0216 keeps its leading 0"
            )
        phrases = map(normalised, re.split(r"[|;,/]", record.text("readable_text", "text")))
        readable.setdefault(numbers, []).extend(filter(None, phrases))
    return readable


def without(items: Sequence[Item], names: Sequence[str]) -> list[Item]:
    """A name is a task, or the start of a category's name."""
    for name in names:
        if not any(_is(item, name) for item in items):
            known = ", ".join(dict.fromkeys(item.category for item in items))
            raise InputError(
                f"--without {name!r} is neither a task nor a category; the categories are {known}"
            )
    if kept := [item for item in items if not any(_is(item, name) for name in names)]:
        return kept
    raise InputError("--without leaves nothing to score")


def _is(item: Item, name: str) -> bool:
    return item.task == name or item.category.startswith(name)


def _numbers(image: str) -> tuple[int, int]:
    found = re.match(r"(\d\d)_(?:.*_(\d+)\.\w+$)?", image)
    return (int(found[1]), int(found[2] or 0)) if found else (0, 0)
