"""CHAIR's control, loops, captions from elsewhere, and the tables' other forms."""

import csv
import io
import json
import random
from pathlib import Path

import pytest

from contrafuse.bench.quality import chair
from contrafuse.bench.quality.captions import Caption
from contrafuse.bench.quality.cases import Case
from contrafuse.bench.quality.equal_recall import PlainCuts
from contrafuse.bench.quality.exports import as_csv
from contrafuse.bench.quality.external import read_captions
from contrafuse.bench.quality.intervals import each
from contrafuse.bench.quality.tables import Table
from contrafuse.bench.quality.vocabulary import Vocabulary
from contrafuse.errors import InputError

NAMES = ["cat", "dog", "bus", "tie", "hot dog"]
VOCABULARY = Vocabulary({name: name for name in NAMES})


def captions(*texts):
    return [Caption.of(str(at), frozenset({"cat", "dog"}), text, VOCABULARY) for at, text in enumerate(texts)]


def test_a_mention_ends_at_its_last_word():
    (caption,) = captions("İ - see: hot dogs, a cat/bus and ties.")
    assert caption.mentions == (("hot dog", 4), ("cat", 6), ("bus", 6), ("tie", 8))
    assert (caption.cut(3).named, caption.cut(4).named) == (set(), {"hot dog"})


@pytest.mark.parametrize(
    ("text", "loops"),
    [("", False), ("a b c d e f g a b c d e f", False), ("A b c d e f a b c d e f a", True)],
)
def test_a_loop_has_under_70_percent_of_its_4_grams_distinct(text, loops):
    assert captions(text)[0].loops is loops


def test_the_cut_is_the_shortest_that_reaches_the_recall():
    plain = PlainCuts(captions("cat bus dog tie", "a cat a dog bus"))
    half = plain.compare(captions("cat", "dog"))
    assert (half.words, half.chair.value, half.ratio.value, half.recall.value) == (2, -50, 0, -50)
    same = plain.compare(plain.captions)
    assert (same.words, same.chair.interval, same.ratio.interval) == (5, (0, 0, 0), (1, 1, 1))
    assert plain.compare(captions("", "")).ratio.interval is None


@pytest.mark.parametrize("words", [5, 12, 25])
def test_saying_less_gains_nothing(words):
    draw = random.Random(0)
    whole = captions(*(" ".join(draw.choices([*NAMES[:3], *"x" * 30], k=40)) for _ in range(300)))
    short = [caption.cut(words) for caption in whole]
    assert chair.measures(short)["CHAIR_s"].value < chair.measures(whole)["CHAIR_s"].value
    comparison = PlainCuts(whole).compare(short)
    assert (comparison.words, comparison.chair.value) == (words, 0)


CASES = [Case(name, "", Path(), "") for name in ("val/COCO_val2014_0007.jpg", "b.jpg")]


def read(tmp_path, *rows):
    (path := tmp_path / "theirs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return [read_captions([str(path)], CASES)["theirs"][case.id].text for case in CASES]


@pytest.mark.parametrize(
    "row",
    [
        {"image_id": 7, "caption": "A cat."},
        {"image": "COCO_val2014_0007.jpg", "text": "A cat."},
        {"file_name": "C:\\data\\val\\COCO_val2014_0007.jpg", "text": "Describe.", "Answer": "A cat."},
        {"image": "val/COCO_val2014_0007.jpg", "text": "Describe.", "contrafuse": {"text": "A cat."}},
    ],
)
def test_captions_from_elsewhere(tmp_path, row):
    others = {"image": "b.jpg", "caption": ""}, {"image": "train/COCO_val2014_0007.jpg", "caption": "No."}
    assert read(tmp_path, *others, row) == ["A cat.", ""]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image_id": 8, "caption": "x"}, "no caption for 1 of the 2 images"),
        ({"image": "b.jpg", "caption": "x"}, "line 2: b.jpg has a caption already"),
        ({"image_id": 7, "output": "x"}, "line 2: the row needs a text for 'caption'"),
        ({"image_id": 7, "caption": None}, "line 2: the row needs a text"),
        ({"image_id": 7, "contrafuse": {"error": "x"}}, "line 2: this row failed"),
    ],
)
def test_faulty_captions(tmp_path, row, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, {"image": "b.jpg", "caption": "x"}, row)


def test_an_empty_column_is_no_perfect_score(tmp_path):
    with pytest.raises(InputError, match="every caption"):
        read(tmp_path, {"image": "b.jpg", "caption": ""}, {"image_id": 7, "caption": " "})


def table(*labels):
    rows = {
        label: {"CHAIR_s": each("rate", [("a", at == 0), ("b", at == 0)])} for at, label in enumerate(labels)
    }
    return Table("50% of A&B", rows, ["CHAIR_s"], labels[0])


def test_no_text_in_the_csv_can_be_a_formula_and_numbers_stay_numbers():
    text = as_csv([table("=1+1", "\t@x", "-a", "+b", 'a;"=c,\n=d').summary()])
    rows = list(csv.DictReader(io.StringIO(text)))
    assert [row["row"] for row in rows] == ["'=1+1", "'@x", "'-a", "'+b", "a;'\"=c, =d"]
    assert (rows[1]["versus"], rows[1]["difference"]) == ("'=1+1", "-100.0")


def test_latex_is_escaped():
    lines = table("plain", r"[a_b] \input{x}").latex().splitlines()
    assert r"\caption{50\% of A\&B}" in lines
    assert r"{} & CHAIR\_s & $\Delta$ from plain \\" in lines
    label, _, difference = lines[-4].split(" & ")
    assert label == r"{[a\_b] \textbackslash{}input\{x\}}"
    assert difference == r"$-$100.0 [$-$100.0, $-$100.0] \\"
