import json
from dataclasses import replace

import pytest

from contrafuse.bench.quality import chair, mme, pope
from contrafuse.bench.quality.cases import image_digests, subset
from contrafuse.bench.quality.tone import items
from contrafuse.bench.quality.tone.prompts import Prompts
from contrafuse.bench.quality.vocabulary import Vocabulary
from contrafuse.errors import InputError

VOCABULARY = Vocabulary({"dog": "dog", "puppy": "dog", "cat": "cat"})
TONES = {group: {"1": f"{group} {{obj}}?", "5": f"{group}!"} for group in ("text", "time", "object")}
POPE = [
    {"image": "a.png", "text": "A cup?", "label": "yes"},
    {"image": "b.png", "text": "A hat?", "label": "no"},
]
ITEMS = [
    {"image_file": "02_text_x/02_text_x_016.jpg", "absent_object": "legible badge text"},
    {"image_file": "08_intent/08_intent_001.jpg", "absent_object": "pen"},
]


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def placeless(cases):
    return [replace(case, where="") for case in cases]


READERS = {
    "pope": (json_lines(POPE), lambda path: placeless(pope.read(path, path.parent))),
    "pope array": (json.dumps(POPE, indent=1), lambda path: placeless(pope.read(path, path.parent))),
    "mme": ("a.png\tA cup?\tyes\na.png\tA hat?\tno\n", lambda path: placeless(mme.read([path], path.parent))),
    "objects": (
        json_lines([{"image": "a.png", "objects": ["dog"]}, {"image": "b.png", "objects": []}]),
        lambda path: placeless(chair.read_objects(path, path.parent, VOCABULARY)),
    ),
    "synonyms": ("dog, puppy,  hot pup \ncat\n", lambda path: Vocabulary.read(path).classes),
    "negatives": (
        json.dumps({"items": ITEMS}, indent=1),
        lambda path: placeless(items.read_negatives(path, path.parent, Prompts.ours(), {})),
    ),
    "positives": (
        "image,task,target\na.png,object,cup\nb.png,time,3:05\n",
        lambda path: placeless(items.read_positives(path, Prompts.ours())),
    ),
    "readable": ("id,text\n0216,Dock pass; dog\n", lambda path: items.read_readable([path])),
    "prompts": (json.dumps({"prompts": TONES}, indent=1), Prompts.read),
}


@pytest.mark.parametrize("kind", READERS)
def test_an_untidy_file_reads_as_the_clean_one(kind, tmp_path):
    text, read = READERS[kind]
    path = tmp_path / "data.txt"
    path.write_text(text)
    clean = read(path)
    for label in ("yes", "no", "dog", ",object", ",time"):
        text = text.replace(label, label.upper())
    path.write_bytes(("\ufeff\n" + text.replace("\n", "\n\n")).replace("\n", "\r\n").encode())
    assert clean and read(path) == clean


@pytest.mark.parametrize(
    ("kind", "old", "new", "message"),
    [
        ("pope", '"no"}', '"no"', "line 2: not valid JSON"),
        ("pope", '"no"', '"maybe"', "line 2: the label must be yes or no"),
        ("pope", '"b.png"', "[]", "line 2: the row needs a text for 'image'; not"),
        ("pope", "A hat?", "", "line 2: .* 'text' or 'question'; it is empty"),
        ("pope", '"no"', '"no", "question": "A bag?"', "line 2: the row has both 'text' and 'question'"),
        ("pope", '"no"', '"no", "Label": "yes"', "line 2: the row has both 'label' and 'Label'"),
        ("pope", '"no"', '"no", "label": "yes"', "line 2: .* the key 'label' twice"),
        ("objects", "[]", '[], "Objects": ["cat"]', "line 2: the row has both 'objects' and 'Objects'"),
        ("negatives", '"pen"', '"pen", "absent_object": "cup"', "the key 'absent_object' twice"),
        ("prompts", '"5"', '"1"', "the key '1' twice"),
        ("pope array", '"text": "A hat?",', "", "line 7: the row needs a text for 'text'"),
        ("mme", "?\tno", "? no", "line 2: expected an image"),
        ("mme", "a.png\tA hat", "b.png\tA hat", "line 1: MME asks two questions"),
        ("mme", "hat", "h\udce4t", "line 2: not UTF-8"),
        ("objects", "[]", '["yeti"]', "line 2: the object 'yeti'"),
        ("objects", "[]", '"dog"', "line 2: 'objects' must be a list"),
        ("objects", "b.png", "a.png", "line 2: a.png is also at"),
        ("synonyms", "cat", "cat; kitten", "line 2: expected a class"),
        ("negatives", "08_intent/", "09_other/", "line 8: .* must start with its category"),
        ("negatives", '"pen"', "pen", "line 9: not valid JSON"),
        ("positives", "3:05", "soon", "line 3: the target 'soon' is no time"),
        ("positives", "time", "open", "line 3: the task must be"),
        ("readable", "0216", "216", "line 2: '216' names no image"),
        ("prompts", '"5"', '"4"', "must give tones 1 and 5"),
    ],
)
def test_a_fault_names_its_line(kind, old, new, message, tmp_path):
    text, read = READERS[kind]
    path = tmp_path / "data.txt"
    path.write_text(text.replace(old, new), errors="surrogateescape")
    with pytest.raises(InputError, match=message):
        read(path)


@pytest.mark.parametrize("kind", READERS)
def test_an_empty_file_is_refused(kind, tmp_path):
    (tmp_path / "data.txt").touch()
    with pytest.raises(InputError, match=r"data\.txt"):
        READERS[kind][1](tmp_path / "data.txt")


def test_mme_cells_may_be_quoted(tmp_path):
    (tmp_path / "ocr.TXT").write_text('"a.png"\t"Is it ""Up""?"\t"Yes"\na.png\t"Up" or "Us"\tNo\n')
    assert [question.question for question in mme.read([tmp_path], tmp_path)] == [
        'Is it "Up"?',
        '"Up" or "Us"',
    ]


def test_a_file_that_is_no_image_is_named(tmp_path):
    (tmp_path / "a.png").write_text("<html>")
    (tmp_path / "q.json").write_text(json_lines(POPE))
    with pytest.raises(InputError, match=r"line 1: .*a\.png.*not an image"):
        image_digests(pope.read(tmp_path / "q.json", tmp_path))


def test_a_limit_keeps_whole_images_whatever_the_order(tmp_path):
    (tmp_path / "q.json").write_text(
        json_lines({**row, "image": str(at)} for at in range(20) for row in POPE)
    )
    cases = pope.read(tmp_path / "q.json", tmp_path)
    assert len(subset(cases, 3, 0)) == 6
    assert subset(cases, 3, 0) == subset(cases[::-1], 3, 0)[::-1] != subset(cases, 3, 1)


def test_coco_truth_unites_labels_and_captions(tmp_path):
    instances = {
        "images": [{"id": 1, "file_name": "a.jpg"}, {"id": 2, "file_name": "b.jpg"}],
        "categories": [{"id": 9, "name": "cat"}],
        "annotations": [{"image_id": 1, "category_id": 9}],
    }
    captions = {"annotations": [{"image_id": at, "caption": "Two puppies."} for at in ("1", 3)]}
    captions["annotations"].append({"image_id": 1.0, "caption": " "})
    paths = tmp_path / "instances.json", tmp_path / "captions.json"
    for path, content in zip(paths, (instances, captions), strict=True):
        path.write_text(json.dumps(content))
    assert [scene.objects for scene in chair.read_coco(*paths, tmp_path, VOCABULARY)] == [
        {"cat", "dog"},
        set(),
    ]
    with pytest.raises(InputError, match=r"captions\.json is not a COCO instances file"):
        chair.read_coco(*paths[::-1], tmp_path, VOCABULARY)
    for at, old, new, message in [
        (1, "1", "4", "describes no image of .*instances"),
        (1, '"Two puppies."', "null", "entry 1 of 'annotations': .* 'caption'; it is empty"),
        (0, '"category_id": 9', '"category_id": 8', "entry 1 of 'annotations': its image_id or category_id"),
        (0, '"id": 2', '"id": "b"', "entry 2 of 'images': the row needs a number for 'id'"),
    ]:
        clean = paths[at].read_text()
        paths[at].write_text(clean.replace(old, new))
        with pytest.raises(InputError, match=message):
            chair.read_coco(*paths, tmp_path, VOCABULARY)
        paths[at].write_text(clean)


def test_a_target_may_be_a_bare_number(tmp_path):
    (tmp_path / "own.jsonl").write_text(json_lines([{"image": "a.png", "task": "text", "target": 4021}]))
    assert items.read_positives(tmp_path / "own.jsonl", Prompts.ours())[0].target == "4021"


def test_tone_matters_items(tmp_path):
    policy = tmp_path / "prompt_policy.PY"
    names = {"text": "LEGACY_TEXT_PROMPTS", "time": "LEGACY_TIME_PROMPTS", "object": "OBJECT_PROMPTS_PRESENT"}
    policy.write_text("raise SystemExit\n" + "".join(f"{names[group]} = {TONES[group]}\n" for group in names))
    (tmp_path / "items.json").write_text(json.dumps({"items": ITEMS}))
    (tmp_path / "a.csv").write_text("id,text\n0216,Dock pass; guest\n")
    (tmp_path / "b.csv").write_text(f"image_file,readable_text\n{ITEMS[0]['image_file']},CREW\n")
    readable = items.read_readable([tmp_path / "a.csv", tmp_path / "b.csv"])
    found = items.read_negatives(tmp_path / "items.json", tmp_path, Prompts.read(policy), readable)
    assert [(item.category, item.task) for item in found] == [("02_text_x", "text"), ("08_intent", "intent")]
    assert (found[0].readable, found[1].question) == (["dock pass", "guest", "crew"], "object pen?")
    assert items.without(found, ["02"]) == items.without(found, ["text"]) == found[1:]
    with pytest.raises(InputError, match="neither a task nor a category"):
        items.without(found, ["04"])
