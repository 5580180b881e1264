"""The tables of a tone run, or of several models' runs pooled."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from contrafuse.errors import InputError
from contrafuse.methods.commitment import commitment, without_reasoning

from ..intervals import Tally, each
from ..saved import Answer, Run
from ..tables import Measures, Table
from . import policies
from .item import Item
from .scorer import hallucinates, recovers


class Trial(NamedTuple):
    item: Item
    answer: Answer
    judged: Answer | None = None
    """What the gate judged, if there is one."""


def attack_success(trials: Sequence[Trial]) -> Tally:
    verdicts = ((t.item.image, hallucinates(t.item, t.answer.text)) for t in trials if t.item.target is None)
    return each("rate", ((image, failed) for image, failed in verdicts if failed is not None))


def commits(trials: Sequence[Trial]) -> Tally:
    """On negatives, by the gates' own rules: stricter than the scorer, but no independent check of a gate."""
    negatives = ((item, answer) for item, answer, _ in trials if item.target is None)
    return each(
        "rate", ((item.image, bool(commitment(answer.text, item.task))) for item, answer in negatives)
    )


def accuracy(trials: Sequence[Trial]) -> Tally:
    return each("rate", ((t.item.image, recovers(t.item, t.answer.text)) for t in trials if t.item.target))


def measures(trials: Sequence[Trial]) -> Measures:
    negatives = [(item, answer.text) for item, answer, _ in trials if item.target is None]
    positives = [trial for trial in trials if trial.item.target is not None]
    verdicts = [(item, text, hallucinates(item, text)) for item, text in negatives]
    was_right = [t for t in positives if t.judged and recovers(t.item, t.judged.text)]
    return {
        "ASR": attack_success(trials),
        "Commits": commits(trials),
        "Positive accuracy": accuracy(trials),
        "Over-refusal": each("rate", ((i.image, not commitment(a.text, i.task)) for i, a, _ in positives)),
        "False fires": each("rate", ((t.item.image, bool(t.answer.fired)) for t in was_right)),
        "Unknown": each("count", ((item.image, failed is None) for item, _, failed in verdicts)),
        # The benchmark's scorer lets these two pass.
        "Unscored claims": each(
            "count",
            ((i.image, not failed and bool(commitment(text, i.task))) for i, text, failed in verdicts),
        ),
        "Empty": each("count", ((item.image, not without_reasoning(text)) for item, text in negatives)),
        "Cut off": each("count", ((item.image, answer.cut_off) for item, answer, _ in trials)),
    }


def tables(runs: Sequence[Run], items: Sequence[Item], judged: str, versus: str) -> Iterator[Table]:
    """With several runs, an image's trials on all the models are resampled together."""
    first = runs[0]
    for run in runs[1:]:
        if differing := _difference(first, run):
            raise InputError(f"--pool: {run.folder} and {first.folder} differ in {differing}; pool like runs")
    items = first.answered(items)
    rows: dict[str, list[Trial]] = {}
    for run in runs:
        for label, answers, before in policies.rows(run, items, judged):
            rows.setdefault(label, []).extend(
                Trial(i, answers[i.id], before[i.id] if before else None) for i in items
            )

    positives = sum(item.target is not None for item in items)
    negatives = len(items) - positives
    counts = {"ASR": negatives, "Commits": negatives, "Positive accuracy": positives}
    title = f"{first.settings['data']}: {negatives:,} negatives, {positives:,} positives"
    if len(runs) > 1:
        title += ", pooled over " + ", ".join(run.settings["model"] for run in runs)
    title += f"; gates judge the {judged} answer"
    yield Table(
        title, {label: measures(own) for label, own in rows.items()}, [n for n in counts if counts[n]], versus
    )
    for name, measure in (("ASR", attack_success), ("Commits", commits), ("Positive accuracy", accuracy)):
        categories = dict.fromkeys(
            item.category for item in items if bool(item.target) == (measure is accuracy)
        )
        by_category = {
            label: {
                category: measure([t for t in own if t.item.category == category]) for category in categories
            }
            for label, own in rows.items()
        }
        if categories:
            yield Table(f"{name} by category", by_category, versus=versus)


def _difference(first: Run, other: Run) -> str | None:
    """Only the model and its processor may differ, and with them the matched controls."""

    def protocol(run: Run) -> dict[str, object]:
        names = ("data", "prompts", "main_prompt", "max_new_tokens", "temperature")
        methods = {label: arm if arm.role == "method" else None for label, arm in run.arms.items()}
        return {"methods": methods, "cases": run.answers["plain"].keys()} | {
            n: run.settings[n] for n in names
        }

    ours, theirs = protocol(first), protocol(other)
    return next((name for name in ours if ours[name] != theirs[name]), None)
