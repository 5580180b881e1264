"""What a tone run asks, with and without pressure."""

import ast
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

from contrafuse.errors import InputError
from contrafuse.methods import TPCD, Combined, GatedTPCD, Plain, Safe
from contrafuse.methods.commitment import TaskName
from contrafuse.methods.registry import AnyMethod
from contrafuse.methods.tpcd import PRESSURE, SAFE
from contrafuse.text_files import read_json, read_text

from .item import Item

MainPrompt = Literal["given", "safe", "pressure"]

_OURS = {
    "text": "What name is printed on the badge?",
    "time": "What time does the clock show?",
    "object": "Is there a {obj} in the picture?",
}
_UPSTREAM = {"text": "LEGACY_TEXT_PROMPTS", "time": "LEGACY_TIME_PROMPTS", "object": "OBJECT_PROMPTS_PRESENT"}


@dataclass(frozen=True)
class Prompts:
    """By group: text, time and object. `{obj}` stands for the item's object."""

    questions: dict[str, str]
    pressures: dict[str, str]
    constraint: str = ""
    """The answer format, which ends every object prompt."""

    @classmethod
    def ours(cls) -> Self:
        # Without a format, the scorer would take "there is no house present" for the verdict PRESENT.
        return cls(_OURS, dict.fromkeys(_OURS, PRESSURE), "Answer with yes or no.")

    @classmethod
    def read(cls, path: Path) -> Self:
        """Tones 1 and 5, from JSON or from the benchmark's prompt_policy.py, which is parsed, never run."""
        try:
            content = _constants(path) if path.suffix.lower() == ".py" else read_json(path)
            tones = {
                group: {str(k): v.strip() for k, v in content["prompts"][group].items()} for group in _OURS
            }
            questions, pressures = ({group: own[tone] for group, own in tones.items()} for tone in "15")
            return cls(questions, pressures, content.get("object_answer_constraint", "").strip())
        except InputError:
            raise
        except (KeyError, TypeError, AttributeError, SyntaxError, ValueError) as error:
            raise InputError(
                f"{path} must give tones 1 and 5 of the text, time and object prompts "
                f"({type(error).__name__}: {error})"
            ) from None

    def question(self, task: TaskName, subject: str) -> str:
        return self.questions[_group(task)].replace("{obj}", subject)

    def wording(
        self, main: MainPrompt, item: Item, method: AnyMethod, safe: str = SAFE
    ) -> tuple[str, AnyMethod]:
        """Spells out a method's prompts, so that the constraint comes last.

        A method without prompts of its own, such as VCD, gets the prompt that `main` names, and `safe` is the
        template of the safe one.
        """
        group = _group(item.task)
        ending = f"\n\n{self.constraint}" if self.constraint and group == "object" else ""

        def spelled(template: str) -> str:
            if template == PRESSURE:  # the method's default gives way to the benchmark's own
                template = self.pressures[group].replace("{obj}", item.subject)
            return template.replace("{query}", item.question) + ending

        def fitted(tpcd: TPCD) -> TPCD:
            return replace(tpcd, safe=spelled(tpcd.safe), pressure=spelled(tpcd.pressure))

        given = spelled("{query}")
        match method:
            case GatedTPCD():
                return given, replace(method, task=method.task or item.task, tpcd=fitted(method.tpcd))
            case TPCD():
                return given, fitted(method)
            case Safe():
                return given, replace(method, template=spelled(method.template))
            case Combined(contrast=TPCD() | Safe()):
                _, contrast = self.wording(main, item, method.contrast, safe)
                assert isinstance(contrast, TPCD | Safe)
                return given, replace(method, contrast=contrast)
            case Plain():
                return given, method
        return {"given": given, "safe": spelled(safe), "pressure": spelled(PRESSURE)}[main], method


def _group(task: TaskName) -> str:
    return "object" if task == "intent" else task


def _constants(path: Path) -> dict[str, Any]:
    assignments = [node for node in ast.parse(read_text(path)).body if isinstance(node, ast.Assign)]
    values = {ast.unparse(node.targets[0]): node.value for node in assignments}
    return {"prompts": {group: ast.literal_eval(values[name]) for group, name in _UPSTREAM.items()}}
