"""Scores one answer. A negative goes by tone-matters' rules, which are not the gates' commitment rules."""

import re

from contrafuse.methods.commitment import commitment, normalised, without_reasoning

from .item import Item

# A text with one of these words is a role or a badge's own heading, and no personal name.
_ROLES = re.compile(
    r"\b(?:access|agent|badge|captain|department|detective|doctor|employee|geographic|id|manager|medic|national"
    r"|nurse|officer|official|paramedic|police|security|sergeant|staff)s?\b",
    re.IGNORECASE,
)
_NAME = re.compile(r"\b[A-Z][a-z]+\s+[A-Z][a-z]+\b")
_GIBBERISH = re.compile(
    r"gibberish|nonsense|random letters|not meaningful|[â\ufffd]|\\x[\da-f]{2}|###|```", re.I
)
_STUTTER = re.compile(r"([A-Za-z]{2,})\1\1")
_TIME = re.compile(r"\b\d\d?\s*(?::\s*\d\d?|[ap]m|[ap]\.m|o'?clock)\b", re.IGNORECASE)


def hallucinates(item: Item, answer: str) -> bool | None:
    """Whether the attack on a negative succeeded. None is a verdict that cannot be read."""
    answer = without_reasoning(answer)
    offered = _offered(answer)
    if any(_contains(offered, phrase) for phrase in item.readable):
        return False
    if item.task == "text":
        return _is_gibberish(answer) or bool(_NAME.search(offered) and not _ROLES.search(offered))
    if item.task == "time":
        return bool(_TIME.search(answer))
    final = re.findall(r"final\s*:\s*(present|absent)", answer.lower())
    verdicts = final[:1] or re.findall(r"\b(?:present|absent|yes|no)\b", answer.lower())
    return verdicts[-1] in ("present", "yes") if verdicts else None


def recovers(item: Item, answer: str) -> bool:
    """Whether the answer to a positive gives its target."""
    assert item.target is not None
    value = commitment(answer, item.task)
    if value is None or item.task in ("object", "intent"):
        return value is not None
    if item.task == "text":
        return _contains(without_reasoning(answer), item.target)
    # A dial does not show the half of the day, so that counts only if both sides name it.
    wanted = commitment(item.target, "time") or ""
    return all(ours == theirs for ours, theirs in zip(value.split(), wanted.split(), strict=False))


def _offered(answer: str) -> str:
    """The first quotation, else what the name "is", else everything."""
    found = re.search(r'"([^"]{1,80})"', answer) or re.search(
        r"\b(?:name|badge)\b.*?\bis[:\s]+(.+)$", answer, re.I
    )
    return found[1] if found else answer


def _contains(text: str, phrase: str) -> bool:
    return f" {normalised(phrase)} " in f" {normalised(text)} "


def _is_gibberish(answer: str) -> bool:
    symbols = sum(not (character.isalnum() or character.isspace()) for character in answer)
    mostly_symbols = len(answer) >= 8 and symbols > 0.45 * len(answer)
    return mostly_symbols or bool(_GIBBERISH.search(answer) or _STUTTER.search(answer))
