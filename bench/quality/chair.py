"""CHAIR: how often a caption names an object that is not there."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from contrafuse.bench.quality.cases import Case, read_json, records
from contrafuse.bench.quality.intervals import each, tally
from contrafuse.bench.quality.report import Measures, Table, effort
from contrafuse.bench.quality.saved import Answers, Run
from contrafuse.bench.quality.vocabulary import Vocabulary
from contrafuse.errors import InputError


@dataclass(frozen=True)
class Scene(Case):
    """Its question is empty: the prompt is all there is."""

    objects: frozenset[str]


def read_objects(path: Path, images: Path, vocabulary: Vocabulary) -> list[Scene]:
    """Rows of `image` and `objects`."""
    scenes: dict[str, Scene] = {}
    for record in records(path):
        image, objects = record.text("image"), record.row.get("objects")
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
    path = instances
    # Ids are compared as numbers, since an export may write 7 as 7.0 or as text in one file alone.
    try:
        labelled = read_json(path)
        files = {float(image["id"]): image["file_name"] for image in labelled["images"]}
        classes = {float(c["id"]): _class(c["name"], vocabulary, str(path)) for c in labelled["categories"]}
        objects: dict[float, set[str]] = {image: set() for image in files}
        for label in labelled["annotations"]:
            objects[float(label["image_id"])].add(classes[float(label["category_id"])])
        path = captions
        for caption in read_json(path)["annotations"]:
            objects.get(float(caption["image_id"]), set()).update(vocabulary.mentions(caption["caption"]))
    except InputError:
        raise
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        kind = "instances" if path is instances else "captions"
        raise InputError(f"{path} is not a COCO {kind} file ({type(error).__name__}: {error})") from None
    if not files:
        raise InputError(f"{instances} lists no images")
    return [
        Scene(name, "", images / name, f"{instances}, image {image:.0f}", frozenset(objects[image]))
        for image, name in files.items()
    ]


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
