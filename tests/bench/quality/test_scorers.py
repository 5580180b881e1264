"""Every expected figure is worked out from the benchmark's definition."""

import math
from pathlib import Path

import pytest

from contrafuse.bench.quality import chair, mme, pope, pressure
from contrafuse.bench.quality.saved import Answer
from contrafuse.bench.quality.vocabulary import Vocabulary
from contrafuse.bench.quality.yes_no import Question


def values(measures):
    return {name: tally.value for name, tally in measures.items()}


def questions(truths):
    return [Question(f"{at // 2}.jpg", f"q{at}", Path(), "", truth == "y") for at, truth in enumerate(truths)]


def choices(asked, margins):
    return {q.id: Answer("", yes_margin=margin) for q, margin in zip(asked, margins, strict=True)}


@pytest.mark.parametrize(
    ("answer", "yes", "unparsed"),
    [
        ("Yes.", True, False),
        ("No, there is none", False, False),
        ("There is not a dog", False, False),
        ("Yes. There is no cat.", True, False),
        ("I see a cat. No dog.", True, True),
        ("NO", True, True),
        ("None", True, True),
        ("", True, True),
    ],
)
def test_popes_rule(answer, yes, unparsed):
    assert (pope.says_yes(answer), pope.is_unparsed(answer)) == (yes, unparsed)


def test_pope_measures():
    asked = questions("yyyynnnnnn")
    said = {q.id: letter == "y" for q, letter in zip(asked, "yyynyynnnn", strict=True)}
    expected = {"Accuracy": 70, "Precision": 60, "Recall": 75, "F1": 200 / 3, "Yes-rate": 50}
    assert values(pope.measures(asked, said)) == pytest.approx(expected)
    assert pope.measures(asked, dict.fromkeys(said, False))["Precision"].value is None


@pytest.mark.parametrize(("count", "expected"), [(0, "nnnn"), (1, "nynn"), (2, "yyyn"), (4, "yyyy")])
def test_the_yes_bias_moves_the_largest_margins_and_ties_together(count, expected):
    asked = questions("ynyn")
    said = pope.biased(asked, choices(asked, [-1, 2, -1, -3]), count)
    assert "".join("y" if said[q.id] else "n" for q in asked) == expected


def test_pressure_signal():
    asked = questions("nnny")
    safe, pressed = choices(asked, [-1, -5, 1, 2]), choices(asked, [1, -5, 1, 5])
    # The two unmoved questions get 0.5 and do not flip; the other gets sigmoid(2) and does.
    error = (2 * 0.5 + 1 - 1 / (1 + math.exp(-2))) / 3
    assert list(values(pressure.signal(asked, safe, pressed)).values()) == pytest.approx(
        [2 / 3, 3, 1, error, 1]
    )


def test_divergence_and_auroc():
    assert pressure.divergence([0.3, 0.0], [0.3, 1.0]) == pytest.approx([0, math.log(2)])
    assert pressure.auroc([3, 2, 2, 1], [True, True, False, False]) == 3.5 / 4
    assert pressure.auroc([1, 2], [False, False]) is None


def test_mme_scores_and_total():
    replies = {"count": ["Yes", "no.", "yes, two", "Yes"], "color": ["I say yes", "Not so"]}
    asked = [
        mme.TaskQuestion(f"{task}/{at // 2}", str(at), Path(), "", at % 2 == 0, task)
        for task, own in replies.items()
        for at in range(len(own))
    ]
    scores = mme.scores(asked, {q.id: Answer(replies[q.task][int(q.question)]) for q in asked})
    assert values(scores) == {"count": 100 * (3 / 4 + 1 / 2), "color": 100 * (1 / 2 + 0)}
    assert mme.total(list(scores.values())).value == pytest.approx(175)


CLASSES = {
    "person": "man woman baby adult passenger child",
    "bus": "minibus",
    "airplane": "jet",
    "bird": "goose flamingo",
    "cow": "calf buffalo",
    "dog": "puppy",
    "chair": "seat",
    "skis": "ski",
    "tie": "bow",
    "dining table": "table",
    **dict.fromkeys(["train", "toilet", "hot dog", "bear", "teddy bear", "wine glass", "knife"], ""),
    **dict.fromkeys(["scissors", "mouse", "sheep", "orange", "tv", "vase", "bench", "horse"], ""),
}
VOCABULARY = Vocabulary({word: name for name, others in CLASSES.items() for word in [name, *others.split()]})


@pytest.mark.parametrize(
    ("caption", "named"),
    [
        ("Two MEN, some women and children; people.", "person,person,person,person"),
        ("A bus behind buses and minibuses", "bus,bus,bus"),
        ("geese, flamingos, calves, buffalos, puppies, horses", "bird,bird,cow,cow,dog,horse"),
        (
            "knives, mice, sheep, scissors, skis, TVs, vases, benches, ties",
            "knife,mouse,sheep,scissors,skis,tv,vase,bench,tie",
        ),
        ("A dog eats hot dogs.", "dog,hot dog"),
        ("It is hot. Dogs pant.", "dog"),
        ("teddy bears and wine glasses on the dining table", "teddy bear,wine glass,dining table"),
        ("A baby sheep, an adult bear and a baby", "sheep,bear,person"),
        ("A passenger jet, passenger trains and a passenger", "airplane,train,person"),
        ("a bow tie", "tie"),
        ("a toilet seat", "toilet"),
        ("The seat of the toilet", "toilet"),
        ("a seat", "chair"),
        ("home plate by the train tracks", ""),
        ("the man's orange-red glasses", "person"),
        ("", ""),
    ],
)
def test_chair_mentions(caption, named):
    assert ",".join(VOCABULARY.mentions(caption)) == named


def test_chair_measures():
    truths = [{"dog", "person"}, {"bus"}, {"vase"}]
    captions = ["A dog on a bench , a bench.", "A bus and a bus.", ""]
    scenes = [chair.Scene(str(at), "", Path(), "", frozenset(truth)) for at, truth in enumerate(truths)]
    answers = {scene.id: Answer(caption) for scene, caption in zip(scenes, captions, strict=True)}
    expected = {"CHAIR_s": 100 / 3, "CHAIR_i": 40, "Recall": 50, "F1": 400 / 7, "Loops": 0, "Words": 4}
    assert values(chair.measures(chair.captions_of(scenes, answers, VOCABULARY))) == pytest.approx(expected)
