"""CHAIR: how often a caption names an object that is not there."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from contrafuse.datasets.rows import Row
from contrafuse.errors import InputError
from contrafuse.text_files import read_json

from .captions import Caption
from .cases import Case, Record, records
from .equal_recall import PlainCuts
from .experiment import Experiment
from .intervals import Estimated, each, tally
from .options import Captioning, Settings
from .saved import Answers, Run
from .tables import Measures, Table, effort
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


def read(data: Captioning) -> tuple[list[Scene], Vocabulary]:
    vocabulary = Vocabulary.read(data.synonyms)
    if data.captions:
        return read_coco(data.truth, data.captions, data.images, vocabulary), vocabulary
    if data.truth.name.startswith("instances_"):
        raise InputError(f"truth also takes in the reference captions, so {data.truth.name} needs --captions")
    return read_objects(data.truth, data.images, vocabulary), vocabulary


def experiment(data: Captioning, settings: Settings, scenes: Sequence[Scene]) -> Experiment[Scene]:
    facts = {"prompt": data.prompt}
    return Experiment(
        "chair", settings, scenes, lambda _, method: (data.prompt, method), data.max_new_tokens, facts
    )


def captions_of(scenes: Sequence[Scene], answers: Answers, vocabulary: Vocabulary) -> list[Caption]:
    return [Caption.of(s.image, s.objects, answers[s.id].text, vocabulary) for s in scenes]


def measures(captions: Sequence[Caption]) -> Measures:
    return {
        "CHAIR_s": each("rate", ((c.image, c.false > 0) for c in captions)),
        "CHAIR_i": tally("rate", ((c.image, c.false, len(c.mentions)) for c in captions)),
        "Recall": tally("rate", ((c.image, c.found, len(c.truth)) for c in captions)),
        "F1": tally("ratio", ((c.image, 2 * c.found, len(c.named) + len(c.truth)) for c in captions)),
        "Loops": each("rate", ((c.image, c.loops) for c in captions)),
        "Words": each("mean", ((c.image, len(c.words)) for c in captions)),
    }


def tables(
    run: Run, scenes: Sequence[Scene], vocabulary: Vocabulary, versus: str, external: Mapping[str, Answers]
) -> Iterator[Table]:
    """`external` holds the answers that were made elsewhere, by their rows' labels."""
    if taken := external.keys() & run.arms:
        raise InputError(f"--answers: {min(taken)!r} is already a row; give another name, as in NAME=FILE")
    answers = {**run.answers, **external}
    plain = PlainCuts(captions_of(scenes, answers["plain"], vocabulary))
    rows, matched = {}, {}
    for label in [*run.shown, *external]:
        captions = captions_of(scenes, answers[label], vocabulary)
        rows[label] = measures(captions) | ({} if label in external else effort(scenes, answers[label]))
        if label in external or (label != "plain" and run.arms[label].role == "method"):
            comparison = plain.compare(captions)
            control = measures([caption.cut(comparison.words) for caption in plain.captions])
            rows[f"{label} / plain at its recall"] = control
            matched[label] = {
                "CHAIR_s": rows[label]["CHAIR_s"],
                "Cut plain": control["CHAIR_s"],
                "Δ": Estimated("ratio", {}, comparison.chair.interval),
                "Ratio": Estimated("mean", {}, comparison.ratio.interval),
                "Cut at word": each("count", [("", comparison.words)]),
            }
    yield Table(f"CHAIR: {len(scenes):,} captions", rows, ["CHAIR_s", "CHAIR_i", "Recall"], versus)
    if matched:
        yield Table("CHAIR_s against plain decoding cut to the same recall", matched)
