"""The rows of an experiment: the methods that were asked for, and the controls that come with them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from contrafuse.cli.flags import parse_method
from contrafuse.datasets.running import defaults_version
from contrafuse.errors import InputError
from contrafuse.methods import HTDC, PAI, TPCD, VCD, Combined, Devils, DoLa, Plain, Safe
from contrafuse.methods.defaults import AnyParameters, with_defaults
from contrafuse.methods.registry import METHODS, AnyMethod, configured, describe, is_file_name
from contrafuse.methods.tuned import Tuned

from .options import Settings
from .saved import ANSWERS, Role, Run, SavedArm, begun

# Its trigger never fires, so it decodes plainly, and reports the margin of every step.
MARGIN_METER = HTDC(trigger="margin", margin=0.0)
_OUTER_COMMA = re.compile(r",(?![^\[]*\])")


@dataclass(frozen=True)
class Arm:
    label: str
    method: AnyMethod
    role: Role = "method"
    chooses: bool = False
    """It scores "yes" and "no", and generates nothing."""

    @property
    def saved(self) -> SavedArm:
        return SavedArm(self.role, self.chooses, describe(self.method))


def requested(
    settings: Settings, default: str, chooses: bool = False, presets: Sequence[str] = ()
) -> list[Arm]:
    """Plain decoding, then each method, once for every combination of its swept values.

    `presets` are the benchmark's own defaults, written as for `--set`, which overrides them.
    """
    sweeps = [_assignment("--sweep", text) for text in settings.sweeps or ()]
    fixed = [_assignment("--set", text) for text in settings.fixed or ()]
    listed = [_name(name) for names in settings.methods or () for name in names.split(",") if name.strip()]
    names = list(dict.fromkeys([*listed, *(name for name, _, _ in sweeps)]))
    # A label opens with its method's name. A method that is new to the folder has today's defaults.
    versions = {
        label.partition(" ")[0]: manifest.defaults_version
        for manifest in reversed(begun(settings.output).values())
        for label in manifest.settings.get("arms", ())
    }
    if not names and (fixed or not versions or default in versions):
        names = [default]
    if stray := [name for name, _, _ in fixed if name not in names]:
        raise InputError(f"--set names {stray[0]!r}, which is not among the methods; add --method {stray[0]}")
    fixed = [*(_assignment("--set", text) for text in presets), *fixed]
    arms = [Arm("plain", Plain())]
    for name in names:
        own = [f"{key}={value}" for owner, key, value in fixed if owner == name]
        axes = [f"{key}={values}" for owner, key, values in sweeps if owner == name]
        arms += swept(name, parse_method(name, (), versions.get(name)), axes, own)
    return distinct(replace(arm, chooses=chooses) for arm in arms)


def swept(name: str, method: AnyMethod, axes: Iterable[str], fixed: Sequence[str] = ()) -> list[Arm]:
    """One arm for each combination of values. An axis is written `key=A,B`."""
    points = (
        [f"{key}={value.strip()}" for value in _OUTER_COMMA.split(values)]
        for key, _, values in (axis.partition("=") for axis in axes)
    )
    return [Arm(" ".join([name, *point]), configured(method, [*fixed, *point])) for point in product(*points)]


def with_run_defaults(method: AnyParameters, settings: Settings) -> AnyParameters:
    """The method with the defaults that held when the run in the output folder was begun."""
    return with_defaults(method, defaults_version(settings.output / ANSWERS))


def distinct(arms: Iterable[Arm]) -> list[Arm]:
    """Leaves out each arm that would repeat an earlier one's answers."""
    kept: list[Arm] = []
    for arm in arms:
        if all((arm.method, arm.chooses) != (other.method, other.chooses) for other in kept):
            kept.append(arm)
    return kept


def controls(arm: Arm) -> Iterator[Arm]:
    """The controls of an arm that do not depend on its results."""
    method: Any = arm.method
    if isinstance(method, HTDC):
        yield _control(arm, "mask alone", lambda_v=0.0, lambda_x=0.0)
        yield _control(arm, "noised probe alone", lambda_x=0.0)
        yield _control(arm, "null-query probe alone", lambda_v=0.0)
        yield _control(arm, "always on", trigger="always")
        if method.trigger == "hesitation":
            yield Arm("margins", MARGIN_METER, "helper", arm.chooses)
    elif isinstance(method, TPCD):
        yield Arm(f"{arm.label} / safe prompt alone", Safe(method.safe), "control", arm.chooses)
        if method.beta or method.plausible_k:
            yield _control(arm, "mask alone", alpha=0.0)
    elif isinstance(method, Combined):
        yield Arm(f"{arm.label} / edit alone", method.edit, "control", arm.chooses)
        yield Arm(f"{arm.label} / contrast alone", method.contrast, "control", arm.chooses)
    elif isinstance(method, PAI):
        if method.alpha:
            yield _control(arm, "mask alone", alpha=0.0, boost=0.0)
        if method.alpha and method.boost:
            yield _control(arm, "edit alone", alpha=0.0, beta=0.0)
            yield _control(arm, "contrast alone", boost=0.0)
    elif isinstance(method, DoLa):
        # It has no weight to set to 0, so another method lends its mask.
        yield Arm(f"{arm.label} / mask alone", VCD(alpha=0.0, beta=method.beta), "control", arm.chooses)
    elif hasattr(method, "alpha") and not isinstance(method, Devils):
        yield _control(arm, "mask alone", alpha=0.0)


def matched_triggers(arms: Sequence[Arm], run: Run) -> Iterator[Arm]:
    """For each HTDC that hesitates, two cheaper triggers set to fire as often as it did."""
    for arm in arms:
        if arm.role == "method" and isinstance(arm.method, HTDC) and arm.method.trigger == "hesitation":
            answers = run.answers[arm.label].values()
            rate = sum(answer.triggered for answer in answers) / sum(answer.steps for answer in answers)
            margins = [
                m for answer in run.answers_of(MARGIN_METER, arm.chooses).values() for m in answer.margins
            ]
            yield _control(arm, "margin trigger", trigger="margin", margin=threshold(margins, rate))
            yield _control(arm, "random trigger", trigger="random", random_rate=rate)


def threshold(values: Sequence[float], share: float) -> float:
    """Midway between two neighbours among the values, which are not negative, with this share below it."""
    ordered = np.sort(values)
    below = round(share * len(ordered))
    return float(np.append(ordered, ordered[-1] + 1)[below - 1 : below + 1].mean()) if below else 0.0


def _control(arm: Arm, what: str, **changes: Any) -> Arm:
    return Arm(f"{arm.label} / {what}", replace(arm.method, **changes), "control", arm.chooses)


def _name(text: str) -> str:
    text = text.strip()
    return text if ":" in text or is_file_name(text) else text.lower()


def _assignment(flag: str, text: str) -> tuple[str, str, str]:
    """The method, the key and the value."""
    found = re.fullmatch(r"([^=]+\.(?i:json)|(?:[\w.]+:)?[\w-]+)\.([\w.-]+)=(.*)", text, re.DOTALL)
    name = _name(found[1]) if found else ""
    if not found or not (":" in name or is_file_name(name) or name in (*METHODS, Tuned.name)):
        raise InputError(f"{flag} {text!r} is not of the form method.key=value, as in htdc.layers=4")
    return name, found[2], found[3]
