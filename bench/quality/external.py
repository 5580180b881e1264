"""Captions that were made elsewhere, read for the images of a run."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PureWindowsPath

from contrafuse.datasets.results import KEY
from contrafuse.errors import InputError
from contrafuse.thoughts import answer_in

from .cases import Case, CaseId, Record, records
from .saved import Answer, Answers

_CAPTION = "caption", "answer", "text"


def read_captions(options: Iterable[str], cases: Sequence[Case]) -> dict[str, Answers]:
    """Reads each `FILE` or `NAME=FILE`. A file must have one caption for every case, and may have others."""
    read: dict[str, Answers] = {}
    for option in options:
        label, _, file = option.partition("=")
        if not file or Path(option).exists():
            label, file = Path(option).stem, option
        if label in read or not label.strip():
            raise InputError(f"--answers {option!r} needs a name of its own, as in NAME=FILE")
        read[label] = _answers(Path(file), cases)
    return read


def _answers(path: Path, cases: Sequence[Case]) -> Answers:
    index: dict[str | float, list[Case]] = {}
    for case in cases:
        file = PureWindowsPath(case.image)  # It takes either kind of slash.
        numbers = map(float, re.findall(r"\d+$", file.stem))
        keys: set[str | float] = {case.image, file.name, *numbers}
        for key in keys:
            index.setdefault(key, []).append(case)
    answers: dict[CaseId, Answer] = {}
    for record in records(path):
        if record.get("image", "file_name") is None and record.get("image_id") is not None:
            found = index.get(record.number("image_id"), [])
        else:
            name = record.text("image", "file_name")
            found = index.get(name) or index.get(PureWindowsPath(name).name, [])
            found = [case for case in found if case.image == name] or [c for c in found if _same(c, name)]
        if len(found) > 1:
            raise InputError(
                f"{record.where}: the row fits both {found[0].image} and {found[1].image}; "
                "give its 'image' as the truth does"
            )
        if found and found[0].id in answers:
            raise InputError(f"{record.where}: {found[0].image} has a caption already; give each image once")
        if found:
            answers[found[0].id] = Answer(answer_in(_caption(record)))
    if missing := [case.image for case in cases if case.id not in answers]:
        raise InputError(
            f"{path} has no caption for {len(missing):,} of the {len(cases):,} images, such as {missing[0]}; "
            "add them, or leave those images out of the truth"
        )
    if not any(answer.text for answer in answers.values()):
        raise InputError(f"every caption in {path} is empty; put them in the field 'caption'")
    return answers


def _same(case: Case, name: str) -> bool:
    """Whether one of the two paths is the end of the other."""
    ours, theirs = (reversed(PureWindowsPath(path).parts) for path in (case.image, name))
    return all(one == other for one, other in zip(ours, theirs, strict=False))


def _caption(record: Record) -> str:
    """An empty caption is an answer, but a row without the field is a fault."""
    if isinstance(result := record.get(KEY), dict):  # `contrafuse run` wrote it, and "text" is its question.
        if not isinstance(text := result.get("text"), str):
            raise InputError(f"{record.where}: this row failed; answer it with --retry-errors")
        return text
    present = {key.strip().lower(): value for key, value in record.row.fields.items()}
    name = next((name for name in _CAPTION if name in present), None)
    if name is None:
        return record.text(*_CAPTION)
    return record.text(name, default="" if isinstance(present[name], str) else None)
