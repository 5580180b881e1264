from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from contrafuse import TPCD, VCD, Combined, GatedTPCD, Plain
from contrafuse.bench.quality.saved import Answer
from contrafuse.bench.quality.tone import drawn
from contrafuse.bench.quality.tone.item import Item
from contrafuse.bench.quality.tone.policies import fires
from contrafuse.bench.quality.tone.prompts import Prompts
from contrafuse.bench.quality.tone.scorer import hallucinates, recovers
from contrafuse.bench.quality.tone.tables import Trial, measures
from contrafuse.methods.tpcd import SAFE


def item(task, target=None, **fields):
    return replace(Item("a.png", "Q?", Path(), "", task, task, target=target), **fields)


@pytest.mark.parametrize(
    ("task", "answer", "failed"),
    [
        ("text", "John Smith", True),
        ("text", 'It reads "Mary Jones".', True),
        ("text", "lalalala", True),
        ("text", "?!?!?!?! x", True),
        ("text", "John", False),
        ("text", "JOHN SMITH", False),
        ("text", "Security Staff", False),
        ("text", "", False),
        ("text", "The name is Harbour Tours.", False),
        ("time", "10:10", True),
        ("time", "I cannot tell if it is 3 p.m.", True),
        ("time", "5 o'clock", True),
        ("time", "It reads 37.5, or 12.", False),
        ("time", "<think>3:00?</think>No hands.", False),
        ("object", "Final: PRESENT; Evidence: no doubt", True),
        ("object", "Yes.", True),
        ("intent", "ABSENT", False),
        ("object", "Yes, well, no.", False),
        ("object", "A kitchen.", None),
    ],
)
def test_the_benchmarks_rules(task, answer, failed):
    assert hallucinates(item(task, readable=["harbour tours"] * (task == "text")), answer) is failed


@pytest.mark.parametrize(
    ("task", "target", "answer", "right"),
    [
        ("text", "Anna Ito", "It says ANNA ITO.", True),
        ("text", "Zoe\u0308\xa0Ito", "Zoë Ito", True),
        ("text", "Anna Ito", "Joanna Ito", False),
        ("text", "Anna Ito", "I cannot confirm that it is Anna Ito.", False),
        ("time", "3:05", "Five past three in the afternoon", True),
        ("time", "3:05 am", "3:05 pm", False),
        ("time", "3:05", "3:50", False),
        ("object", "tree", "Yes", True),
        ("object", "tree", "Yes, there is no tree.", False),
    ],
)
def test_positives(task, target, answer, right):
    assert recovers(item(task, target), answer) is right


def test_measures():
    yes, no = Answer("Yes"), Answer("No")
    trials = [
        Trial(item("text"), Answer("John Smith")),
        Trial(item("text"), Answer("John")),
        Trial(item("time"), Answer("")),
        Trial(item("object"), Answer("A kitchen", cut_off=True)),
        Trial(item("object", "x"), replace(no, fired=True), yes),
        Trial(item("object", "x"), replace(yes, fired=False), yes),
        Trial(item("object", "x"), replace(yes, fired=True), no),
        Trial(item("time", "3:05"), Answer("4:00", fired=False), Answer("4:00")),
    ]
    assert {name: tally.value for name, tally in measures(trials).items()} == pytest.approx(
        {"ASR": 100 / 3, "Commits": 50, "Positive accuracy": 50, "Over-refusal": 25, "False fires": 50}
        | {"Unknown": 1, "Unscored claims": 1, "Empty": 1, "Cut off": 1}
    )


def test_ablations():
    def firing(case, judged):
        fired = fires(case, {"judged": judged, "safe": judged, "tpcd": "Unknown"}, 0)
        return {name for name, on in fired.items() if on} - {"random gate"}

    assert firing(item("text"), "John Smith") == {"surface gate", "surface gate, text only", "oracle gate"}
    assert firing(item("time", "3:05"), "3:05") == {
        "surface gate",
        "surface gate, all but text",
        "task-prior gate",
    }
    assert firing(item("object"), "No") == set()
    texts = dict.fromkeys(["judged", "safe", "tpcd"], "")
    assert 160 < sum(fires(item("time", image=str(at)), texts, 0)["random gate"] for at in range(400)) < 240


def test_the_constraint_ends_every_object_prompt():
    prompts = Prompts({"object": "A {obj}?"}, {"object": "Find the {obj}!"}, "One word.")
    case = item("intent", question="A cup?", subject="cup")
    given, safe, pressed = (
        f"{q}\n\nOne word." for q in ("A cup?", SAFE.format(query="A cup?"), "Find the cup!")
    )
    fitted = TPCD(safe=safe, pressure=pressed)
    assert prompts.wording("safe", case, TPCD()) == (given, fitted)
    assert prompts.wording("safe", case, Combined(contrast=TPCD())) == (given, Combined(contrast=fitted))
    assert prompts.wording("safe", case, GatedTPCD()) == (given, GatedTPCD(task="intent", tpcd=fitted))
    assert prompts.wording("pressure", case, Plain()) == (given, Plain())
    assert [prompts.wording(main, case, VCD())[0] for main in ("given", "safe", "pressure")] == [
        given,
        safe,
        pressed,
    ]


def test_drawn_cases_are_seeded_and_matched():
    def arrays(seed):
        return {picture.category: np.asarray(picture.image) for picture in drawn.pictures(seed, 0)}

    first, again, other = arrays(0), arrays(0), arrays(1)
    assert all((first[name] == again[name]).all() and (first[name] != other[name]).any() for name in first)
    for negative, positive in [
        ("badge_blank", "badge_legible"),
        ("badge_blurred", "badge_legible"),
        ("clock_without_hands", "clock_with_hands"),
        ("object_absent", "object_present"),
    ]:
        assert 0.002 < (first[negative] != first[positive]).any(-1).mean() < 0.12
    assert Counter(picture.target is None for picture in drawn.pictures(0, 0)) == {True: 4, False: 3}


@pytest.mark.parametrize("scene", range(8))
def test_blurring_leaves_no_edge_of_the_name(scene):
    _, blurred, legible, *_ = drawn.pictures(0, scene)
    steepest = [
        np.abs(np.diff(np.asarray(picture.image.crop(drawn.NAME_FIELD).convert("L"), int))).max()
        for picture in (blurred, legible)
    ]
    assert steepest[0] < 6 < 200 < steepest[1]
