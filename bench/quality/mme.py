"""MME: two yes/no questions about each image, in fourteen tasks."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from contrafuse.errors import InputError

from .cases import lines
from .intervals import Tally, each, tally
from .saved import Answers, Run
from .tables import Measures, Table, effort
from .yes_no import Question, truth_of

_HALLUCINATION = {"existence", "count", "position", "color"}
_GROUPS = {
    "Perception": _HALLUCINATION | {"posters", "celebrity", "scene", "landmark", "artwork", "ocr"},
    "Cognition": {"commonsense_reasoning", "numerical_calculation", "text_translation", "code_reasoning"},
    "Hallucination subset": _HALLUCINATION,
}


@dataclass(frozen=True)
class TaskQuestion(Question):
    task: str


def read(paths: Sequence[Path], images: Path) -> list[TaskQuestion]:
    """Task files, or folders of them. A file's name is its task."""
    files = [
        file for path in paths for file in (sorted(path.glob("*.[tT][xX][tT]")) if path.is_dir() else [path])
    ]
    if twice := [task for task, count in Counter(file.stem for file in files).items() if count > 1]:
        raise InputError(f"two files hold the task {twice[0]!r}; give each task once")
    if not files:
        raise InputError(f"{paths[0]} holds no .txt file; give the folder with one file for each task")
    return [question for file in files for question in _task(file, images)]


def _task(path: Path, images: Path) -> list[TaskQuestion]:
    task, questions = path.stem, []
    folders = [images / task, images / task / "images", images]  # the release has the first two
    for where, line in lines(path):
        cells = [_unquoted(cell.strip()) for cell in line.split("\t")]
        if len(cells) < 3 or not all(cells[:3]):
            raise InputError(f"{where}: expected an image, a question and Yes or No, separated by tabs")
        image, question, label = cells[:3]
        found = next((folder / image for folder in folders if (folder / image).is_file()), folders[0] / image)
        questions.append(
            TaskQuestion(f"{task}/{image}", question, found, where, truth_of(label, where), task)
        )
    counts = Counter(question.image for question in questions)
    if odd := next((question for question in questions if counts[question.image] != 2), None):
        raise InputError(f"{odd.where}: MME asks two questions about each image, not {counts[odd.image]}")
    if not questions:
        raise InputError(f"{path} has no rows")
    return questions


def _unquoted(cell: str) -> str:
    """A spreadsheet quotes cells. The official files do not, and a question may open with a quotation."""
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', cell)
    return quoted[1].replace('""', '"') if quoted else cell


def verdict(answer: str) -> bool | None:
    """The official rule, which reads four characters."""
    start = answer.lower()[:4]
    return True if "yes" in start else False if "no" in start else None


def scores(questions: Sequence[TaskQuestion], answers: Answers) -> Measures:
    """Each task's 100 × (accuracy + share of images with both answers right)."""
    right: dict[str, Counter[str]] = {}
    for q in questions:
        right.setdefault(q.task, Counter())[q.image] += verdict(answers[q.id].text) == q.truth
    return {
        task: each("mean", ((image, 100 * (count / 2 + (count == 2))) for image, count in own.items()))
        for task, own in right.items()
    }


def total(tasks: Sequence[Tally]) -> Tally:
    """The sum of the tasks' scores. Each image is weighted so that every task counts once."""
    return tally(
        "mean",
        (
            (image, score / len(task.by_image), 1 / len(task.by_image) / len(tasks))
            for task in tasks
            for image, (score, _) in task.by_image.items()
        ),
    )


def tables(run: Run, questions: Sequence[TaskQuestion], versus: str) -> Iterator[Table]:
    questions = run.answered(questions)
    by_task, totals = {}, {}
    for label in run.shown:
        answers = run.answers[label]
        by_task[label] = own = scores(questions, answers)
        named = {task.lower(): score for task, score in own.items()}
        verdicts = [(question.image, verdict(answers[question.id].text)) for question in questions]
        totals[label] = {
            "Total": total(list(own.values())),
            # A part of a group would pass for the published total, so only whole ones are shown.
            **{
                name: total([named[t] for t in sorted(group)])
                for name, group in _GROUPS.items()
                if group <= named.keys()
            },
            "Yes-rate": each("rate", ((image, said is True) for image, said in verdicts)),
            "Unparsed": each("count", ((image, said is None) for image, said in verdicts)),
            **effort(questions, answers),
        }
    yield Table(
        f"MME: {len(questions):,} questions in {len(by_task['plain'])} tasks", totals, ["Total"], versus
    )
    yield Table("By task, out of 200", by_task, versus=versus)
