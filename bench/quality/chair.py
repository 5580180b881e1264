"""CHAIR: how often a caption names an object that is not there."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from contrafuse.datasets.rows import Row
from contrafuse.errors import InputError

from .cases import Case, Record, read_json, records
from .intervals import each, tally
from .report import Measures, Table, effort
from .saved import Answers, Run
from .vocabulary import Vocabulary


@dataclass(frozen=True)
class Scene(Case):
    """An image with its true objects. Its question is empty, since every image gets the same prompt."""

    objects: frozenset[str]


def read_objects(path: Path, images: Path, vocabulary: Vocabulary) -> list[Scene]:
    """Rows of `image` and `objects`."""
    scenes: dict[str, Scene] = {}
    for record in records(path):
        image, objects = record.text("image"), record.get("objects")
        if not isinstance(objects, list) or not all(isinstance(name, str) for name in objects):
            raise InputError(f"{record.where}: 'objects' must be a list of COCO classes, not {objects!r}")
        if image in scenes:
            raise InputError(
                f"{record.where}: {image} is also at {scenes[image].where}; give each image once"
            )
        classes = frozenset(_class(name, vocabulary, record.where) for name in objects)
        scenes[image] = Scene(image, "", images / image, record.where, classes)
    return list(scenes.values())


def read_coco(instances: Path, captions: Path, images: Path, vocabulary: Vocabulary) -> list[Scene]:
    """The images of COCO's instances file. Truth is their labels, and what their reference captions name."""
    listed, categories, labels = _coco_lists(instances, "instances", "images", "categories", "annotations")
    images_by_id = {image.number("id"): image for image in listed}
    classes = {c.number("id"): _class(c.text("name"), vocabulary, c.where) for c in categories}
    objects: dict[float, set[str]] = {image: set() for image in images_by_id}
    for label in labels:
        image, category = label.number("image_id"), label.number("category_id")
        if image not in objects or category not in classes:
            raise InputError(f"{label.where}: its image_id or category_id is not among those the file lists")
        objects[image].add(classes[category])

    (references,) = _coco_lists(captions, "captions", "annotations")
    ours = [(image, caption) for caption in references if (image := caption.number("image_id")) in objects]
    if not ours:
        raise InputError(f"{captions} describes no image of {instances}; give the captions of the same split")
    for image, caption in ours:
        text = caption.row.fields.get("caption")  # a blank one is no fault, and names nothing
        objects[image].update(vocabulary.mentions(text if isinstance(text, str) else caption.text("caption")))
    return [
        Scene(name := row.text("file_name"), "", images / name, row.where, frozenset(objects[image]))
        for image, row in images_by_id.items()
    ]


def _coco_lists(path: Path, kind: str, *names: str) -> Iterator[Iterator[Record]]:
    """Reads the named lists. The file is one long line, so errors give an entry's number."""
    content = read_json(path)

    def entries(name: str) -> Iterator[Record]:
        for number, entry in enumerate(content[name], 1):
            fields = entry if isinstance(entry, dict) else {}
            yield Record(Row(number, fields), f"{path}, entry {number} of {name!r}")

    for name in names:
        if not isinstance(content, dict) or not isinstance(content.get(name), list):
            raise InputError(f"{path} is not a COCO {kind} file, as it has no list of {name!r}")
    return map(entries, names)


def _class(name: str, vocabulary: Vocabulary, where: str) -> str:
    if (found := vocabulary.classes.get(" ".join(name.lower().split()))) is None:
        raise InputError(f"{where}: the object {name!r} is not in the synonym list; correct either")
    return found


def measures(scenes: Sequence[Scene], answers: Answers, vocabulary: Vocabulary) -> Measures:
    named = [(scene, vocabulary.mentions(answers[scene.id].text)) for scene in scenes]
    false = [(s.image, sum(name not in s.objects for name in names), len(names)) for s, names in named]
    return {
        "CHAIR_s": each("rate", ((image, count > 0) for image, count, _ in false)),
        "CHAIR_i": tally("rate", false),
        "Recall": tally(
            "rate", ((s.image, len(s.objects & set(names)), len(s.objects)) for s, names in named)
        ),
        "Words": each("mean", ((s.image, len(re.findall(r"\S*\w\S*", answers[s.id].text))) for s in scenes)),
    }


def tables(run: Run, scenes: Sequence[Scene], vocabulary: Vocabulary, versus: str) -> Iterator[Table]:
    scenes = run.answered(scenes)
    rows = {
        label: measures(scenes, run.answers[label], vocabulary) | effort(scenes, run.answers[label])
        for label in run.shown
    }
    yield Table(f"CHAIR: {len(scenes):,} captions", rows, ["CHAIR_s", "CHAIR_i", "Recall"], versus)
