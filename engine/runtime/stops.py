"""Stop strings as OpenAI's protocol has them: found in the text, and left out of it."""

from collections.abc import Sequence


class StrippedText:
    """Gives a growing text stripped, and up to its first stop string. What may yet go is held back."""

    def __init__(self, stops: Sequence[str] = ()) -> None:
        self._stops, self._held = stops, ""
        self.given = ""
        self.stopped = False

    def add(self, text: str, last: bool = False) -> str:
        held = self._held + text
        held = held if self.given else held.lstrip()
        if starts := [at for stop in self._stops if (at := held.find(stop)) >= 0]:
            held, self.stopped = held[: min(starts)], True
        certain = (held if last or self.stopped else held[: self._possible_stop(held)]).rstrip()
        self._held, self.given = held[len(certain) :], self.given + certain
        return certain

    def _possible_stop(self, text: str) -> int:
        """Returns where the earliest stop string could start that the text's end has begun."""
        places = range(max(len(text) - max(map(len, self._stops), default=0), 0), len(text))
        return next((at for at in places if any(s.startswith(text[at:]) for s in self._stops)), len(text))
