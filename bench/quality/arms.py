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
from contrafuse.methods import HTDC, TPCD, Plain, Safe
from contrafuse.methods.defaults import AnyParameters, with_defaults
from contrafuse.methods.registry import METHODS, AnyMethod, configured

from .options import Settings
from .saved import ANSWERS, Role, Run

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


def requested(
    settings: Settings, default: str, chooses: bool = False, presets: Sequence[str] = ()
) -> list[Arm]:
    """Plain decoding, then each method, once for every combination of its swept values.

    `presets` are the benchmark's own defaults, written as for `--set`, which overrides them.
    """
    sweeps = [_assignment("--sweep", text) for text in settings.sweeps or ()]
    fixed = [_assignment("--set", text) for text in settings.fixed or ()]
    listed = [_name(name) for names in settings.methods or () for name in names.split(",") if name.strip()]
    names = list(dict.fromkeys([*listed, *(name for name, _, _ in sweeps)])) or [default]
    if stray := [name for name, _, _ in fixed if name not in names]:
        raise InputError(f"--set names {stray[0]!r}, which is not among the methods; add --method {stray[0]}")
    fixed = [*(_assignment("--set", text) for text in presets), *fixed]
    arms = [Arm("plain", Plain())]
    for name in names:
        own = [f"{key}={value}" for owner, key, value in fixed if owner == name]
        axes = [
            [f"{key}={value.strip()}" for value in _OUTER_COMMA.split(values)]
            for owner, key, values in sweeps
            if owner == name
        ]
        method = with_run_defaults(parse_method(name), settings)
        arms += [
            Arm(" ".join([name, *point]), configured(method, [*own, *point])) for point in product(*axes)
        ]
    return distinct(replace(arm, chooses=chooses) for arm in arms)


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
    elif hasattr(method, "alpha"):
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
    return text.strip() if ":" in text else text.strip().lower()


def _assignment(flag: str, text: str) -> tuple[str, str, str]:
    """The method, the key and the value."""
    found = re.fullmatch(r"((?:[\w.]+:)?[\w-]+)\.([\w.-]+)=(.*)", text, re.DOTALL)
    if not found or (":" not in found[1] and _name(found[1]) not in METHODS):
        raise InputError(f"{flag} {text!r} is not of the form method.key=value, as in htdc.layers=4")
    return _name(found[1]), found[2], found[3]
