"""Gated TPCD: decode three answers, and return TPCD's only where the judged one looks like a guess."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from . import commitment as rules
from .commitment import TaskName
from .parameters import Parameters
from .plain import Plain
from .plan import Method
from .tpcd import TPCD, Pressure, Safe


@dataclass(frozen=True)
class Verdict:
    fired: bool
    reason: str
    task: TaskName
    answers: dict[str, str]
    """The finished answers among "judged", "safe" and "tpcd". The others could not change the verdict."""

    @property
    def chosen(self) -> str:
        return "tpcd" if self.fired else "judged"


class _Condition(NamedTuple):
    needs: set[str]
    """The answers that must be finished before `holds` is known."""
    holds: bool
    reason: str


@dataclass(frozen=True)
class GatedTPCD(Parameters):
    name = "tpcd-gated"
    gate: Literal["surface", "branch", "task-prior", "answer"] = "answer"
    task: TaskName | None = None
    """None infers it from the query."""
    judged: Literal["given", "pressure"] = "given"
    tpcd: TPCD = TPCD()  # noqa: RUF009 (frozen)
    commitment: Callable[[str, TaskName], str | None] | None = None
    """Replaces the English rules: the normalised value to which an answer commits, or None."""

    def streams(self) -> dict[str, Method]:
        judged = Plain() if self.judged == "given" else Pressure(self.tpcd.pressure)
        return {"judged": judged, "safe": Safe(self.tpcd.safe), "tpcd": self.tpcd}

    def task_of(self, query: str) -> TaskName:
        return self.task or rules.infer_task(query)

    def judge(
        self, task: TaskName, answers: Mapping[str, str], cut_off: Collection[str] = ()
    ) -> Verdict | set[str]:
        """The verdict, or else the unfinished streams that can still matter.

        The streams in `cut_off` ended while they were thinking. They have not declined, so they fire no gate.
        """
        commits = self.commitment or rules.commitment
        conditions = self._conditions(
            task, {name: commits(text, task) or None for name, text in answers.items()}
        )
        needed = {"tpcd", *(name for condition in conditions for name in condition.needs)}
        conditions[:0] = [
            _Condition({name}, False, f"the {name} answer was cut off in its thought")
            for name in sorted(needed.intersection(cut_off))
        ]
        missing = {name for condition in conditions for name in condition.needs} - answers.keys()
        failed = next((c for c in conditions if not c.needs & missing and not c.holds), None)
        reason = failed.reason if failed else ", and ".join(condition.reason for condition in conditions)
        verdict = Verdict(not failed, reason, task, dict(answers))
        return ({verdict.chosen} if failed else {verdict.chosen, *missing}) - answers.keys() or verdict

    def _conditions(self, task: TaskName, values: Mapping[str, str | None]) -> list[_Condition]:
        """The gate's conditions on the committed values. It fires if all of them hold."""

        def commits(name: str, wanted: bool) -> _Condition:
            value = values.get(name)
            said = "does not commit" if value is None else f"commits to {value!r}"
            return _Condition({name}, (value is not None) == wanted, f"the {name} answer {said}")

        judged, safe_abstains = commits("judged", True), commits("safe", False)
        if self.gate == "surface":
            return [judged]
        if self.gate == "task-prior" and task in ("time", "intent"):
            return [judged, _Condition(set(), True, f"the task is {task}")]
        if self.gate != "answer":
            return [judged, safe_abstains]
        differs = safe_abstains.holds or values.get("safe") != values.get("judged")
        reason = safe_abstains.reason + ("" if differs else " too")
        return [judged, _Condition({"safe", "judged"}, differs, reason), commits("tpcd", False)]
