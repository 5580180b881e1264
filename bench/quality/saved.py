"""An output folder, read back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from contrafuse.cli.console import note
from contrafuse.datasets.results import Manifest, read_results
from contrafuse.datasets.store import stored_manifest
from contrafuse.errors import InputError
from contrafuse.methods.defaults import completed
from contrafuse.methods.parameters import Parameters
from contrafuse.methods.registry import METHODS, describe
from contrafuse.thoughts import answer_in

from .cases import AnyCase, CaseId

Role = Literal["method", "control", "helper"]
"""A helper's answers serve a control or a diagnostic, and get no row."""

# The later files hold what cannot share the first one's stream: controls that are matched to its results, and
# greedy decoding beside sampling.
ANSWERS, MATCHED, GREEDY = "answers.jsonl", "matched.jsonl", "greedy.jsonl"
ADDED = "added-{}.jsonl"
"""Each later command that brings new methods gets a file, numbered from 1."""


def begun(folder: Path) -> dict[str, Manifest]:
    """The manifest of each file of answers in which a model has answered, by the file's name."""
    added = sorted((path.name for path in folder.glob(ADDED.format("*"))), key=lambda name: (len(name), name))
    manifests = {name: stored_manifest(folder / name) for name in (ANSWERS, MATCHED, GREEDY, *added)}
    return {name: manifest for name, manifest in manifests.items() if manifest and manifest.loaded}


@dataclass(frozen=True)
class Answer:
    text: str
    cut_off: bool = False
    steps: int = 1
    triggered: int = 0
    """How many of the steps were contrasted."""
    yes_margin: float = 0.0
    """For a choice, this is log p(yes) − log p(no)."""
    margins: Sequence[float] = ()
    """Under the margin trigger, each step's gap between the two largest logits."""
    fired: bool | None = None
    """A gate's verdict."""
    seconds: float = 0.0
    """In a timed run, the time since the answer before it."""

    @classmethod
    def of(cls, result: Mapping[str, Any]) -> Self:
        scores = result.get("scores", {"yes": 0.0, "no": 0.0})
        return cls(
            answer_in(result["text"]),  # Earlier runs hold the thought too.
            result["finish_reason"] == "length",
            result["steps"],
            result["triggered_steps"],
            scores["yes"] - scores["no"],
            result.get("margins", ()),
            result.get("gate", {}).get("fired"),
            result.get("seconds", 0.0),
        )


Answers = Mapping[CaseId, Answer]


@dataclass(frozen=True)
class SavedArm:
    role: Role
    chooses: bool
    method: Mapping[str, Any]
    """The method as `describe` gives it."""

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> Self:
        """A built-in method gets the parameters that have been added since it was stored."""
        method = stored["method"]
        kind = METHODS.get(method["name"])
        return cls(stored["role"], stored["chooses"], completed(method, describe(kind())) if kind else method)


@dataclass(frozen=True)
class Run:
    folder: Path
    settings: Mapping[str, Any]
    """Everything that decided the answers, except the arms."""
    arms: Mapping[str, SavedArm]
    answers: Mapping[str, Answers]

    @classmethod
    def read(cls, folder: Path, benchmark: str) -> Self:
        if not (folder / ANSWERS).is_file():
            raise InputError(f"{folder} holds no saved answers; run the benchmark there without --rescore")
        first = Manifest.read(folder / ANSWERS)
        settings = {key: value for key, value in {**first.settings, **first.loaded}.items() if key != "arms"}
        if settings.get("benchmark") != benchmark:
            raise InputError(f"{folder} holds a run of {settings.get('benchmark')}, not of {benchmark}")
        arms: dict[str, SavedArm] = {}
        answers: dict[str, dict[CaseId, Answer]] = {}
        for name, manifest in {ANSWERS: first, **begun(folder)}.items():
            path = folder / name
            arms |= {label: SavedArm.of(arm) for label, arm in manifest.settings["arms"].items()}
            rows = [row for row in read_results(path) if row.error is None]
            if len(rows) < manifest.rows:
                raise InputError(
                    f"{path} has {len(rows):,} of its {manifest.rows:,} answers; "
                    "finish the run without --rescore"
                )
            for row in rows:
                case = row.fields["image"], row.fields["question"]
                answers.setdefault(row.fields["arm"], {})[case] = Answer.of(row.result)
        return cls(folder, settings, arms, answers)

    @property
    def shown(self) -> list[str]:
        """The labels that get a row: plain decoding first, and each method before its own controls."""
        labels = [label for label, arm in self.arms.items() if arm.role != "helper"]
        heads = [label.split(" / ")[0] for label in labels]
        return sorted(labels, key=lambda label: heads.index(label.split(" / ")[0]))

    def answers_of(self, method: Parameters, chooses: bool = False) -> Answers:
        wanted = describe(method), chooses
        for label, arm in self.arms.items():
            if (arm.method, arm.chooses) == wanted:
                return self.answers[label]
        raise InputError(f"{self.folder} lacks the answers of {method.name}; make the run again")

    def answered(self, cases: Sequence[AnyCase]) -> list[AnyCase]:
        """The cases that the run answered, which `--limit` may have made fewer."""
        found = [case for case in cases if case.id in self.answers["plain"]]
        if not found:
            raise InputError(
                f"{self.folder} answers none of these questions; give the data and --seed of its run"
            )
        if len(found) < len(cases):
            note(f"scoring the {len(found):,} of {len(cases):,} questions that {self.folder} answers")
        return found
