"""The methods to time, with HTDC's threshold set for the trigger rates asked for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any

from contrafuse.cli import flags
from contrafuse.errors import InputError
from contrafuse.methods import HTDC, Combined, GatedTPCD, Plain
from contrafuse.methods.registry import METHODS, AnyMethod
from contrafuse.methods.tuned import Tuned
from contrafuse.runtime.reply import Step

from .settings import Settings

_NEVER: dict[str, Any] = {"trigger": "hesitation", "trigger_center": 1e3}  # far above any hesitation
_PRESETS = {"htdc-never": _NEVER, "htdc-riding": {"ride_along": True}}
# Under a mask the engine starts the second branch late or never, and its peers would do more work than it.
_UNMASKED = {"tpcd": "beta=0", "tpcd-gated": "tpcd.beta=0"}
_ATTEMPTS = 12

Answer = Callable[[HTDC], Sequence[Step]]


@dataclass(frozen=True)
class Case:
    label: str
    method: AnyMethod
    judged_by: str | None
    """The label of the case whose peers it is compared with. None if the baseline lacks the method."""
    tuned: bool = False
    """Its threshold was found by decoding."""


def has_baseline(method: AnyMethod) -> bool:
    if type(method) is Combined:
        return has_baseline(method.edit) and has_baseline(method.contrast)
    return type(method) in METHODS.values() and not isinstance(method, GatedTPCD)


def parse(names: Sequence[str], parameters: Sequence[str], unmasked: bool = False) -> dict[str, AnyMethod]:
    """Each method by name. A parameter goes to every method that has it.

    With `unmasked`, TPCD has the paper's β of 0 unless a parameter sets another.
    """
    methods, unused = {}, set(parameters)
    for name in names:
        base = "htdc" if name in _PRESETS else name
        known = {field.name for field in fields(flags.parse_method(base))}
        own = [pair for pair in parameters if _key(pair) in known or base == Tuned.name]
        defaults = [_UNMASKED[name]] if unmasked and name in _UNMASKED else []
        methods[name] = replace(flags.parse_method(base, [*defaults, *own]), **_PRESETS.get(name, {}))
        unused -= set(own)
    if unused:
        raise InputError(f"--set {min(unused)}: none of {', '.join(methods)} has such a parameter")
    return methods


def expand(methods: dict[str, AnyMethod], settings: Settings, answer: Answer) -> list[Case]:
    """`answer` decodes the benchmark's request."""
    tune = cache(lambda method, rate: tuned(method, rate / 100, answer))
    cases: list[Case] = []
    for name, method in methods.items():
        if isinstance(method, GatedTPCD):
            # Without a tokenizer there is no query to infer a task from.
            gated = replace(method, task=method.task or "open") if settings.shape else method
            cases += [Case("plain", methods.get("plain", Plain()), "plain"), Case(name, gated, "plain")]
        elif isinstance(method, HTDC):
            cases += _htdc_cases(name, method, settings.trigger_rates, tune)
        else:
            cases.append(Case(name, method, name if has_baseline(method) else None))
    return list({case.label: case for case in cases}.values())


def _htdc_cases(
    name: str, method: HTDC, rates: Sequence[float], tune: Callable[[HTDC, float], HTDC]
) -> list[Case]:
    def at(rate: float | None) -> Case:
        label = name.removesuffix("-riding")
        if rate is None:
            return Case(label, method, label)
        if rate == 0:
            return Case("htdc-never", replace(method, **_NEVER), "htdc-never")
        return Case(f"{label} {rate:g}%", tune(method, rate), f"{label} {rate:g}%", tuned=True)

    rates = rates if method.trigger == "hesitation" else ()
    if name == "htdc-never":
        return [at(0)]
    if name == "htdc-riding":
        method = replace(method, ride_along=False)  # the lazy twin sets the threshold, and has the peers
        lazy = at(next((rate for rate in rates if rate), None))
        assert isinstance(lazy.method, HTDC)
        riding = replace(lazy.method, ride_along=True)
        return [lazy, Case(lazy.label.replace("htdc", name), riding, lazy.label)]
    return [at(rate) for rate in rates] or [at(None)]


def tuned(method: HTDC, rate: float, answer: Answer) -> HTDC:
    """The threshold, of those tried, under which the share of triggered steps comes closest to `rate`.

    A trigger can change a token and so all later steps, which is why one quantile does not settle it.
    """
    method = replace(method, min_weight=0.5)  # then a step triggers just where it exceeds the centre
    steps = answer(replace(method, **_NEVER))
    wanted = max(round(rate * len(steps)), 1)
    misses: dict[float, int] = {}
    for _ in range(_ATTEMPTS):
        levels = sorted((step.hesitation or 0.0 for step in steps), reverse=True)
        levels = [levels[0] + 1, *levels, levels[-1] - 1]
        by_merit = sorted(range(len(steps) + 1), key=lambda count: abs(count - wanted))
        centres = ((levels[count] + levels[count + 1]) / 2 for count in by_merit)
        centre = next((centre for centre in centres if centre not in misses), None)
        if centre is None:
            break
        steps = answer(replace(method, trigger_center=centre))
        misses[centre] = abs(sum(step.triggered for step in steps) - wanted)
        if not misses[centre]:
            break
    return replace(method, trigger_center=min(misses, key=misses.__getitem__))


def _key(pair: str) -> str:
    return pair.partition("=")[0].partition(".")[0].strip().replace("-", "_")
