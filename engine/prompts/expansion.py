"""Tokenises another conversation about the same images, without processing them again."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile, zip_longest

from ..errors import InputError
from .codec import ESCAPE, Codec
from .prompt import Prompt


@dataclass(frozen=True)
class Expansion:
    """Records how a processor expanded the placeholders of a rendered conversation into a prompt."""

    prompt: Prompt
    codec: Codec
    placeholder: str
    lead: tuple[int, ...]
    """The tokenizer put these BOS tokens before the conversation."""
    replacements: Sequence[str]
    """The processor replaced each image's placeholder by this text."""
    tail: str
    """This follows the conversation, as a generation prompt or a prefilled answer does."""
    trimmed: bool
    """If true, the tail takes the place of the white space that ends the conversation."""

    @classmethod
    def align(
        cls, prompt: Prompt, rendered: str, codec: Codec, placeholder: str, bos: int | None
    ) -> "Expansion":
        """Raises `InputError` unless the prompt starts with `rendered`, apart from its expanded images."""
        ids = codec.encode(rendered)
        added, own = (len(list(takewhile(lambda token: token == bos, x))) for x in (prompt.ids, ids))
        lead = prompt.ids[: max(added - own, 0)]
        actual, expected = codec.spell(prompt.ids[len(lead) :]), codec.spell(ids)
        for trimmed in (False, True):
            segments = (expected.rstrip() if trimmed else expected).split(placeholder)
            if found := _match(actual, segments, placeholder, codec.controls.get(prompt.image_token or -1)):
                return cls(prompt, codec, placeholder, lead, *found, trimmed)
        raise InputError("its text is not what the processor's chat template writes")

    def rewrite(self, rendered: str) -> Prompt:
        """Returns the prompt of another conversation that has the same images, or none."""
        segments = (rendered.rstrip() if self.trimmed else rendered).split(self.placeholder)
        replacements = self.replacements if len(segments) > 1 else []
        expanded = "".join(a + b for a, b in zip_longest(segments, replacements, fillvalue=""))
        ids = self.lead + self.codec.encode(expanded + self.tail)
        removed = self.replacements and not replacements
        return Prompt(ids, self.prompt.image_token) if removed else self.prompt.with_ids(ids)


def _match(
    actual: str, segments: list[str], placeholder: str, token: str | None
) -> tuple[list[str], str] | None:
    """Returns the texts between the segments in `actual` and the text after the last, if all are there."""
    token = token or placeholder
    if not actual.startswith(segments[0]):
        return None
    at = len(segments[0])
    replacements = []
    for number, segment in enumerate(segments[1:], 2):
        # An expansion holds an image token, the last one holds the last, and none ends inside a tag.
        image = (actual.rfind if number == len(segments) else actual.find)(token, at)
        skip = re.compile(rf"(?><[^<>\s{ESCAPE}]+>|.)*?(?={re.escape(segment)})", re.DOTALL)
        if image < 0 or not (found := skip.match(actual, image + len(token))):
            return None
        replacements.append(actual[at : found.end()])
        at = found.end() + len(segment)
    return None if token in actual[at:] else (replacements, actual[at:])
