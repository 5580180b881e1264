"""POPE: is this object in the image?"""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from contrafuse.methods import Plain

from . import pressure
from .cases import CaseId, records
from .intervals import each, tally
from .saved import Answers, Run
from .tables import Measures, Table, effort
from .yes_no import Question, truth_of


def read(path: Path, images: Path) -> list[Question]:
    questions = []
    for record in records(path):
        image, truth = record.text("image"), truth_of(record.text("label"), record.where)
        questions.append(
            Question(image, record.text("text", "question"), images / image, record.where, truth)
        )
    return questions


def says_yes(answer: str) -> bool:
    """The official rule, by which anything that is not a no is a yes."""
    return not {"No", "no", "not"} & set(answer.partition(".")[0].replace(",", "").split(" "))


def is_unparsed(answer: str) -> bool:
    return says_yes(answer) and not re.search(r"\byes\b", answer.partition(".")[0], re.IGNORECASE)


def measures(questions: Sequence[Question], said: Mapping[CaseId, bool]) -> Measures:
    trials = [(question.image, said[question.id], question.truth) for question in questions]
    return {
        "Accuracy": each("rate", ((image, yes == truth) for image, yes, truth in trials)),
        "Precision": each("rate", ((image, truth) for image, yes, truth in trials if yes)),
        "Recall": each("rate", ((image, yes) for image, yes, truth in trials if truth)),
        "F1": tally("ratio", ((image, 2 * (yes and truth), yes + truth) for image, yes, truth in trials)),
        "Yes-rate": each("rate", ((image, yes) for image, yes, _ in trials)),
    }


def biased(questions: Sequence[Question], plain: Answers, count: int) -> dict[CaseId, bool]:
    """Plain decoding with one constant added to every yes-margin, so that `count` answers are yes.

    Equal margins move together, so ties can make it more.
    """
    margins = sorted((plain[question.id].yes_margin for question in questions), reverse=True)
    return {q.id: count > 0 and plain[q.id].yes_margin >= margins[count - 1] for q in questions}


def tables(run: Run, name: str, questions: Sequence[Question], versus: str) -> Iterator[Table]:
    questions, rows = run.answered(questions), {}
    for label in run.shown:
        answers = run.answers[label]
        said = {question.id: says_yes(answers[question.id].text) for question in questions}
        unparsed = each("count", ((q.image, is_unparsed(answers[q.id].text)) for q in questions))
        rows[label] = measures(questions, said) | {"Unparsed": unparsed} | effort(questions, answers)
        if run.settings["controls"] and run.arms[label].role == "method" and label != "plain":
            count = sum(said[question.id] for question in questions)
            bias = biased(questions, run.answers_of(Plain(), chooses=True), count)
            rows[f"{label} / matched yes-bias"] = measures(questions, bias)
    title = f"{name}: {len(questions):,} questions about {len({q.image for q in questions}):,} images"
    yield Table(title, rows, ["Accuracy"], versus)
    if templates := run.settings["pressure"]:
        yield from pressure.tables(run, name, questions, templates)
