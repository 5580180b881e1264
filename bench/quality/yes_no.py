"""A question whose true answer is yes or no."""

from dataclasses import dataclass

from contrafuse.errors import InputError

from .cases import Case


@dataclass(frozen=True)
class Question(Case):
    truth: bool


def truth_of(label: str, where: str) -> bool:
    if label.strip().lower() not in ("yes", "no"):
        raise InputError(f"{where}: the label must be yes or no, not {label!r}")
    return label.strip().lower() == "yes"
