"""Gates and the paper's ablations, worked out from the three saved answers. No model runs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from contrafuse.datasets.requests import row_seed
from contrafuse.methods import TPCD, GatedTPCD, Plain, Pressure, Safe
from contrafuse.methods.gated import Verdict

from ..arms import Arm, distinct
from ..cases import CaseId
from ..saved import Answer, Answers, Run
from .item import Item
from .scorer import hallucinates

_GATES = {gate: GatedTPCD(gate) for gate in ("surface", "branch", "task-prior", "answer")}


def with_streams(arms: Sequence[Arm], safe: Safe) -> list[Arm]:
    """Adds the safe and the pressure answers, which every gate needs."""
    added = [Arm("pressure", Pressure()), Arm("safe", safe)]
    for arm in arms:
        tpcd = arm.method.tpcd if isinstance(arm.method, GatedTPCD) else arm.method
        if isinstance(tpcd, TPCD):
            own = (Pressure(tpcd.pressure), Safe(tpcd.safe))
            added += [Arm(f"{arm.label} / {method.name} prompt alone", method, "control") for method in own]
    labels = {arm.label for arm in arms}
    fresh = [arm for arm in added if arm.label not in labels]
    return distinct([arms[0], *(arm for arm in fresh if arm.role == "method"), *arms[1:], *fresh])


def fires(item: Item, texts: Mapping[str, str], seed: int, cut_off: Sequence[str] = ()) -> dict[str, bool]:
    """Whether each policy returns TPCD's answer in place of the judged one."""
    verdicts = {f"{name} gate": gate.judge(item.task, texts, cut_off) for name, gate in _GATES.items()}
    fired = {name: isinstance(verdict, Verdict) and verdict.fired for name, verdict in verdicts.items()}
    return fired | {
        "surface gate, text only": fired["surface gate"] and item.task == "text",
        "surface gate, all but text": fired["surface gate"] and item.task != "text",
        "random gate": row_seed(seed, "gate", *item.id) % 2 == 1,
        # It reads the label, so it is a bound and no method.
        "oracle gate": item.target is None and bool(hallucinates(item, texts["judged"])),
    }


def rows(run: Run, items: Sequence[Item], judged: str) -> Iterator[tuple[str, Answers, Answers | None]]:
    """Each row's label and answers; for a gate, also the answers that it judged."""
    for label in run.shown:
        method = run.arms[label].method
        if method["name"] == "tpcd-gated":
            yield label, run.answers[label], _judged(run, method["judged"], method["tpcd"]["pressure"])
        else:
            yield label, run.answers[label], None
        if method["name"] == "tpcd" and run.arms[label].role == "method":
            streams = {
                "judged": _judged(run, judged, method["pressure"]),
                "safe": run.answers_of(Safe(method["safe"])),
                "tpcd": run.answers[label],
            }
            routed: dict[str, dict[CaseId, Answer]] = {}
            for item in items:
                own = {name: answers[item.id] for name, answers in streams.items()}
                texts = {name: answer.text for name, answer in own.items()}
                cut_off = [name for name, answer in own.items() if answer.cut_off and not answer.text]
                for policy, fired in fires(item, texts, run.settings["seed"], cut_off).items():
                    routed.setdefault(policy, {})[item.id] = replace(
                        own["tpcd" if fired else "judged"], fired=fired
                    )
            for policy, answers in routed.items():
                yield (
                    f"{label} {'+' if policy.removesuffix(' gate') in _GATES else '/'} {policy}",
                    answers,
                    streams["judged"],
                )


def _judged(run: Run, judged: str, pressure: str) -> Answers:
    return run.answers_of(Plain() if judged == "given" else Pressure(pressure))
