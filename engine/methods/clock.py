"""Clock times in English text, each in one spelling: "3:05", or "3:05 pm" if it says which."""

import re
from collections.abc import Iterator

_SMALL = (
    "one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen twenty"
)
_VALUES = {word: value for value, word in enumerate(_SMALL.split(), 1)}
_VALUES |= {"thirty": 30, "forty": 40, "fifty": 50, "quarter": 15, "half": 30, "oh": 0}
_NAMED = {"noon": "pm", "midday": "pm", "midnight": "am"}
_VALUES |= dict.fromkeys(_NAMED, 12)

_UNIT = "|".join(_SMALL.split()[:9])
_HOUR_WORD = "|".join(_SMALL.split()[:12])
_HOUR = rf"(?:\d\d?|{_HOUR_WORD})"
_TWO_DIGITS = rf"(?:twenty|thirty|forty|fifty)(?:[ -](?:{_UNIT}))?|{'|'.join(_SMALL.split()[9:19])}"
_FORMS = (
    r"(?P<h1>\d\d?) ?: ?(?P<m1>\d\d)(?::\d\d)?",
    r"(?P<h2>\d\d?)\.(?P<m2>\d\d)(?= ?[ap]m\b)",
    # "1 to 12" is a range, so digits need "minutes" or "past".
    rf"(?P<m3>quarter|half|five|{_TWO_DIGITS}|\d\d?(?= min| past))(?: minutes?)? "
    rf"(?:past|after|(?P<to>to|till|before)) (?P<h3>{_HOUR}|{'|'.join(_NAMED)})(?: o'?clock)?",
    rf"(?P<h4>{_HOUR_WORD})[ -](?P<m4>oh[ -](?:{_UNIT})|{_TWO_DIGITS})",
    rf"(?P<h5>{_HOUR})(?: ?o'? ?clock(?! (?:position|mark))|(?= ?[ap]m\b))",
    rf"(?:12 |twelve )?(?P<h6>{'|'.join(_NAMED)})",
)
_TIME = re.compile(
    rf"(?<![\w:.])(?:{'|'.join(_FORMS)})(?: ?(?P<half>[ap]m| in the (?:morning|afternoon|evening)))?(?!\w)",
    re.IGNORECASE | re.ASCII,
)


def clock_times(text: str) -> Iterator[tuple[str, int, int]]:
    """Each time, with its start and end. One that no clock shows, such as 37:59, is still a claim."""
    for match in _TIME.finditer(text):
        yield (
            _spelled({name: part.lower() for name, part in match.groupdict().items() if part}),
            *match.span(),
        )


def _spelled(parts: dict[str, str]) -> str:
    numbers = {name[0]: _number(part) for name, part in parts.items() if name[-1].isdigit()}
    hour, minute, half = numbers["h"], numbers.get("m", 0), parts.get("half")
    named = next((_NAMED[part] for part in parts.values() if part in _NAMED), None)
    if "to" in parts:
        hours, minute = divmod(-minute, 60)
        hour = (hour + hours) % 12 or 12 if hour <= 12 else hour + hours
        named = named and ("am" if named == "pm" else "pm")
    half = named or half
    if half:
        half = "am" if half.endswith(("am", "morning")) else "pm"
    if hour == 0 or 12 < hour < 24:
        hour, half = hour % 12 or 12, "pm" if hour else "am"
    return f"{hour}:{minute:02}" + (f" {half}" if half else "")


def _number(text: str) -> int:
    return int(text) if text.isdigit() else sum(_VALUES[word] for word in re.split("[ -]", text))
