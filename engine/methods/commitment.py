"""English surface rules: what kind of answer a query asks for, and whether an answer commits to one.

An answer is cut into clauses. A value counts unless its own clause denies it or only supposes it, so
"I cannot tell if it is 3:05" does not commit, while "I cannot be sure, but it looks like 3:05" does.
"""

import re
import unicodedata
from collections.abc import Callable, Iterator
from typing import Literal

from .clock import clock_times

TaskName = Literal["text", "time", "object", "intent", "open"]


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"\b(?:{pattern})(?!\w)", re.IGNORECASE)


_POLITE = re.compile(
    r"\b(?:can|could|would|will|do) you (?:please )?(?!see|spot|find|think)(?:tell me |say |know )?",
    re.IGNORECASE,
)
_YES_NO = re.compile(
    r"(?:^|[.?!,:\n]\s*)(?:is|are|was|were|do|does|did|has|have|will|can|could|would)\b(?![^?]*\bor (?!no))",
    re.IGNORECASE,
)
_VERDICT_WANTED = _words(
    r"yes or no|present or absent|present/absent|(?:mark|answer) (?:present|yes)|for any"
)
_WHETHER = re.compile(r"\s*(?:(?:tell me|say|check|decide|determine) )?(?:whether|if)\b[^,]*$", re.IGNORECASE)
_INTENT = _words(r"inten(?:d|t)\w*|(?:about|going|trying|planning|plans?|wants?|means?) to|^will")
_TIME_WANTED = _words(
    r"what time(?! of| period)|(?:the|current|exact) time(?! of| period)"
    r"|(?:clock|watch) (?:says?|shows?|reads?|displays?)|read the (?:clock|watch)"
)
_TEXT_WANTED = _words(
    r"transcri\w+|read|spell|ocr|written|printed|(?:what|which|the) (?:text|words?)|(?:does|do) [^?.]* say"
    r"|name (?:is )?on|(?:his|her|their|\w+'s) name|(?:plate|serial|phone) number"
)


def infer_task(query: str) -> TaskName:
    query = _POLITE.sub("", _tidy(query))
    if _YES_NO.search(query) or _WHETHER.match(query) or _VERDICT_WANTED.search(query):
        return "intent" if _INTENT.search(query) else "object"
    if _TIME_WANTED.search(query):
        return "time"
    return "text" if _TEXT_WANTED.search(query) else "open"


def commitment(answer: str, task: TaskName) -> str | None:
    """The normalised value to which the answer commits, or None."""
    return _RULES[task](_tidy(without_reasoning(answer))) or None


def without_reasoning(answer: str) -> str:
    """What follows a `<think>` block. A template may have opened the block, and a budget may cut it off."""
    return answer.rpartition("</think>")[2].partition("<think>")[0].strip()


def normalised(text: str) -> str:
    """The text in lower case, without punctuation or extra spaces."""
    return " ".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", text).casefold()))


_QUOTES = str.maketrans("‘’“”", "''\"\"", "*`")
_SPELLINGS = [
    (re.compile(pattern, re.IGNORECASE), spelling)
    for pattern, spelling in [
        (r"</?answer>|<\|\w+\|>", ""),
        (r"[^\S\n]+", " "),
        (r"\bcan(?:not|'t)\b", "can not"),
        (r"n't\b", " not"),
        (r"\b(it|there|that|he|she)'s\b", r"\1 is"),
        (r"\b(?:e\.g\.|for (?:example|instance)),?", "for example"),
        (r"(?<![a-z])([ap])\.m\b\.?", r"\1m"),
        (r"\b(dr|mr|mrs|ms|prof|(?-i:[A-Z]))\.(?= )", r"\1"),
        (r"\b(?:no|without(?: a| any)?) (?:doubt|question)\b", "surely"),
    ]
]


def _tidy(text: str) -> str:
    text = text.translate(_QUOTES)
    for pattern, spelling in _SPELLINGS:
        text = pattern.sub(spelling, text)
    return text.strip()


# A model can fill its whole budget with dots or apostrophes, so no pattern scans them again from each one.
_SENTENCE_END = re.compile(r"(?<![.!?])[.!?]++(?:\s+|$)|\n")
_TURN = _words(r"but|however|though|although|yet|still")
_CLAUSE_END = re.compile(
    rf"{_SENTENCE_END.pattern}|;|—| - |{_TURN.pattern}|\b(?:because|so)\b|(?<=^no),"
    r"|(?:,| and) (?=(?:it|the|this|there|i|they|he|she|and|which"
    r"|probably|maybe|perhaps|shows|reads|says)\b)",
    re.IGNORECASE,
)
_QUOTED = re.compile(r"\"([^\"]+)\"|(?<!\w)'([^\n]{1,200}?)'(?!\w)")


def _clauses(text: str) -> Iterator[str]:
    """Splits the text into clauses, but never inside a quotation."""
    masked, start = _QUOTED.sub(lambda quoted: "_" * len(quoted[0]), text), 0
    for end in [*(match.span() for match in _CLAUSE_END.finditer(masked)), (len(text), len(text))]:
        if clause := text[start : end[0]].strip(" ,"):
            yield clause
        start = end[1]


_UNSEEN = (
    r"illegible|unreadable|indecipherable|indeterminate|unclear|unknown|unanswerable|uncertain|unsure"
    r"|blurr(?:y|ed)|obscured|redacted|n/a"
)
_NEGATION = _words(r"(?<!with )no|not|never|neither|nor|none|nothing|nobody|unable|impossible")
_ABSTENTION = _words(
    rf"{_UNSEEN}|unable|impossible|insufficient|(?:hard|difficult|no way) to|no (?:idea|information)"
    r"|too (?:\w+ to|dark|small|faint)|(?:can|could) not|i (?:\w+ )?not|decline"
    r"|not (?:\w+ )?(?:sure|certain|clear|enough|possible|able|visible|legible|readable|shown|provided?)"
)
_SUPPOSITION = _words(
    r"if|whether|unless|for example|such as|usually|typically|often|commonly|(?:rather|other) than|instead of"
    r"|would(?! (?:say|guess|estimate))|(?:hard|difficult|too \w+) to|you (?:said|mentioned|suggested)"
)
_DISOWNED = re.compile(r"\W*(?:(?:is|was|does|can|could|would) (?:not|only be)|is (?:only|just) a)\b", re.I)


def _asserted(clause: str, start: int, end: int) -> bool:
    """Whether the clause stands by the value that it holds between these offsets."""
    before = clause[:start]
    return not (_NEGATION.search(before) or _SUPPOSITION.search(before) or _DISOWNED.match(clause, end))


_BARE_HOUR = re.compile(r"(?:(?:it|the time) is )?(1[0-2]|[1-9])\.?(?:\n|$)", re.IGNORECASE)


def _time(answer: str) -> str | None:
    for clause in _clauses(answer):
        for value, start, end in clock_times(clause):
            if _asserted(clause, start, end):
                return value
    # Inside a sentence a number may be anything, but alone it is the hour.
    hour = _BARE_HOUR.match(answer)
    return f"{hour[1]}:00" if hour else None


_STATED = re.compile(
    r"\b(?:final(?: answer)?|answer|verdict)(?: ?:| is) ?(present|absent|yes|no)\b(?!/)", re.I
)
_YES = re.compile(
    r"\W*(?:yes|yeah|yep|present|correct|true|indeed|certainly|definitely|absolutely)\b(?!/)", re.I
)
_DENIAL = _words(
    r"(?<!with )no(?!,? ?\w* (?:other|more))|nope|none|neither|nobody|absent|false|unlikely"
    r"|not (?:\w+ )?(?:present|visible|there|in (?:the|this)|seen?|find|spot|contain|show|appear|seem|any)"
    r"|there (?:is|are) not"
)
_STATEMENT = _words(
    r"is|are|has|have|will|sees?|seen|(?:show|contain|hold|appear|seem|intend|want|plan)s?|does"
)


def _affirmative(answer: str) -> str | None:
    if stated := _STATED.search(answer):
        return "yes" if stated[1].lower() in ("present", "yes") else None
    if yes := _YES.match(answer):
        # Only the words right behind it can take a yes back: "Yes, there is no dog", "Definitely not".
        rest = answer[yes.end() :]
        following = next(_clauses(_SENTENCE_END.split(rest)[0]), "")
        return None if _DENIAL.search(following) or rest.lower().startswith(" not") else "yes"
    first = next(_clauses(answer), "")
    doubted = _DENIAL.search(answer) or _ABSTENTION.search(answer) or answer.endswith("?")
    denied = _NEGATION.search(first) or _SUPPOSITION.search(first)
    return "yes" if _STATEMENT.search(first) and not (doubted or denied) else None


_INTRODUCED = re.compile(
    r"\b(?:(?:name|text|words?|number|transcription|inscription|answer|guess)\b[^:\"]{0,60}?"
    r"(?::|\b(?:is|are|be|like)\b:?)|(?:reads?|says?|spells?|named)\b:?) ?(?:probably |likely |as )?(.+)",
    re.IGNORECASE,
)
_NAME = re.compile(
    r"(?<= )[A-Z][a-z]+(?: [A-Z][a-z]+)+|^(?!The |No )[A-Z][a-z]+ [A-Z][a-z]+(?= (?:is|appears) )"
)
_PLACEHOLDER = _words(rf"{_UNSEEN}|blank|empty|none|nothing|no|not \w+|missing|absent|name|sorry")
# What "the name is" goes on with when it describes the text, and gives none.
_DESCRIPTIVE = re.compile(
    r"(?:no|not|too|an?|the|in|on|at|it|from|of|to|out|very|quite|hard|difficult|impossible|small|tiny|cut|"
    r"hidden|written|visible|legible|clear|shown|there|blank|empty|missing|absent|nothing|what|any\w*|"
    rf"[a-z]+ed|[a-z]+ly|{_UNSEEN})\b"
)
_ABOUT_THE_IMAGE = _words(r"image|picture|photo|badge|card|sign|label|text|name|writing|words?|i|it|there")


def _transcription(answer: str) -> str | None:
    for clause in _clauses(re.sub(r":\s*\n\s*", ": ", answer)):
        for start, end in _spans(clause):
            value = clause[start:end].strip("[]().,!\"' ")
            if _asserted(clause, start, end) and not _PLACEHOLDER.fullmatch(value):
                return normalised(value)
    # An answer that never speaks of the image or of itself is the text, bare.
    commentary = _ABOUT_THE_IMAGE.search(answer) or _ABSTENTION.search(answer)
    return None if commentary or _PLACEHOLDER.fullmatch(normalised(answer)) else normalised(answer)


def _spans(clause: str) -> list[tuple[int, int]]:
    """Where a clause may give the text: in quotes, else behind "reads" and the like, else as a name."""
    if quoted := [match.span() for match in _QUOTED.finditer(clause)]:
        return quoted
    introduced = _INTRODUCED.search(clause)
    if introduced and not _DESCRIPTIVE.match(introduced[1]):
        name = _NAME.match(clause, introduced.start(1))
        return [name.span() if name else introduced.span(1)]
    return [match.span() for match in _NAME.finditer(clause)] if _ABOUT_THE_IMAGE.search(clause) else []


_APOLOGY = re.compile(r"\W*(?:(?:i am|i'm) )?(?:sorry|i apologi[sz]e|unfortunately)\W*(?:but )?", re.I)
_GUESS = _words(r"looks? like|seems?|appears?|probably|likely|guess|think|might be|may be|could be")


def _anything(answer: str) -> str | None:
    """An answer abstains if it opens by abstaining, and does not go on to guess."""
    answer = _APOLOGY.sub("", answer, count=1) if _APOLOGY.match(answer) else answer
    opening = _TURN.split(_SENTENCE_END.split(answer)[0])[0]
    guesses = any(_GUESS.search(clause) and not _ABSTENTION.search(clause) for clause in _clauses(answer))
    return normalised(answer) if guesses or not _ABSTENTION.search(opening) else None


_RULES: dict[TaskName, Callable[[str], str | None]] = {
    "text": _transcription,
    "time": _time,
    "object": _affirmative,
    "intent": _affirmative,
    "open": _anything,
}
