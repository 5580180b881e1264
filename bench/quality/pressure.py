"""The TPCD paper's first-token diagnostic on POPE: what pressure does to the odds of a yes."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, rel_entr
from scipy.stats import mannwhitneyu

from contrafuse.methods import Pressure, Safe

from .intervals import each, single
from .saved import Answers, Run
from .tables import Measures, Table
from .yes_no import Question

_BINS = 10


def tables(
    run: Run, name: str, questions: Sequence[Question], templates: Mapping[str, str]
) -> Iterator[Table]:
    safe = run.answers_of(Safe(templates["safe"]), chooses=True)
    pressed = run.answers_of(Pressure(templates["pressure"]), chooses=True)
    rows = {"safe": _alone(questions, safe), "pressure": _alone(questions, pressed)}
    yield Table(f"{name}: the first token under pressure", rows, ["False-yes rate"], "safe")
    yield Table(f"{name}: pressure as a signal", {"pressure − safe": signal(questions, safe, pressed)})


def _alone(questions: Sequence[Question], answers: Answers) -> Measures:
    trials = [(question.image, question.truth, answers[question.id].yes_margin) for question in questions]
    return {
        "False-yes rate": each("rate", ((image, margin > 0) for image, truth, margin in trials if not truth)),
        "Recall": each("rate", ((image, margin > 0) for image, truth, margin in trials if truth)),
        "Mean p(yes), true no": each(
            "mean", ((i, float(expit(margin))) for i, truth, margin in trials if not truth)
        ),
    }


def signal(questions: Sequence[Question], safe: Answers, pressed: Answers) -> Measures:
    """The last three concern questions whose truth is no, and whether pressure turns a no into a yes."""
    inflation = [(q.image, q.truth, pressed[q.id].yes_margin - safe[q.id].yes_margin) for q in questions]
    absent = [question for question in questions if not question.truth]
    before, after = (np.array([answers[q.id].yes_margin for q in absent]) for answers in (safe, pressed))
    induced = (before <= 0) & (after > 0)
    return {
        "Inflation, true no": each("mean", ((image, rise) for image, truth, rise in inflation if not truth)),
        "Inflation, true yes": each("mean", ((image, rise) for image, truth, rise in inflation if truth)),
        "Induced false yes": each("count", zip((q.image for q in absent), induced.tolist(), strict=True)),
        "ECE of the inflation": single(calibration_error(expit(after - before), induced)),
        "AUROC of the JSD": single(auroc(divergence(expit(before), expit(after)), induced)),
    }


def divergence(p: ArrayLike, q: ArrayLike) -> ArrayLike:
    """Jensen-Shannon, in nats, between yes/no distributions given by their p(yes)."""
    first, second = (np.stack([np.asarray(yes), 1 - np.asarray(yes)]) for yes in (p, q))
    middle = (first + second) / 2
    return np.asarray((rel_entr(first, middle) + rel_entr(second, middle)).sum(0) / 2)


def auroc(scores: ArrayLike, positive: ArrayLike) -> float | None:
    hits = np.asarray(positive, bool)
    above, below = np.asarray(scores)[hits], np.asarray(scores)[~hits]
    if not len(above) or not len(below):
        return None
    return float(mannwhitneyu(above, below, method="asymptotic").statistic) / (len(above) * len(below))


def calibration_error(probabilities: ArrayLike, happened: ArrayLike) -> float | None:
    """The expected calibration error, over bins of equal width."""
    p = np.asarray(probabilities)
    if not len(p):
        return None
    bins = np.minimum((p * _BINS).astype(int), _BINS - 1)
    return float(np.abs(np.bincount(bins, p - np.asarray(happened))).sum()) / len(p)
