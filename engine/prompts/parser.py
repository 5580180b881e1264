"""Recovers the messages behind a tokenised prompt, through the delimiters that the chat template writes."""

import re
from dataclasses import dataclass
from os.path import commonprefix

from ..errors import InputError
from .messages import IMAGE, Message, Part, text, turn
from .template import Template

_SLOT = "contrafuseslot"


@dataclass(frozen=True)
class Parser:
    """What a template writes around the texts of a conversation. `Expansion` checks what this finds."""

    opening: str
    system: tuple[str, str] | None
    """Before and after a system message."""
    to_assistant: str
    to_user: str
    after_image: str
    placeholder: str
    turn_controls: frozenset[str]

    @classmethod
    def learn(cls, template: Template, placeholder: str, with_images: bool) -> "Parser":
        """Renders conversations of known texts. Some templates open differently when there is an image."""

        def around(*messages: Message) -> list[str]:
            rendered = template.render(messages, add_generation_prompt=True)
            return template.codec.spell(template.codec.encode(rendered)).split(_SLOT)

        user, assistant, system = (turn(role, text(_SLOT)) for role in ("user", "assistant", "system"))
        user_with_image = turn("user", IMAGE, text(_SLOT))
        *_, to_assistant, to_user, to_answer = text_only = around(user, assistant, user)
        last = user_with_image if with_images else user
        try:
            with_system = around(system, user, assistant, last)
        except InputError:
            with_system = []
        # Past answers and the next one may open differently, as with an empty thought.
        either = commonprefix([to_assistant, to_answer])  # noqa: RUF071 (not paths)
        controls = template.codec.controls.values()
        after_image = around(user_with_image)[0].rpartition(placeholder)[2] if with_images else ""
        return cls(
            opening=around(user, assistant, last)[0],
            system=(with_system[0], with_system[1]) if len(with_system) == 5 else None,
            to_assistant=to_assistant if to_assistant.rstrip() == either.rstrip() else either,
            to_user=to_user,
            after_image=after_image[len(after_image.rstrip()) :],
            placeholder=placeholder,
            turn_controls=frozenset(c for c in controls if any(c in piece for piece in text_only)),
        )

    def parse(self, prompt: str, controls: set[str], bos: str) -> list[Message]:
        """The turns up to the last user's. `controls` are the control tokens that the prompt holds."""
        messages = []
        body = _after(_without(prompt, bos), _without(self.opening, bos))
        if body is None and self.system:
            rest = _after(_without(prompt, bos), _without(self.system[0], bos))
            instruction, body = _split(rest or "", self.system[1])
            messages.append(turn("system", text(instruction)))
        while body is not None:
            said, answer = _split(body, self.to_assistant)
            if answer is None:
                break
            messages.append(turn("user", *self._parts(said, controls)))
            answer, body = _split(answer, self.to_user)
            if body is None:
                return messages
            messages.append(turn("assistant", text(answer)))
        raise InputError("its turns are not those of the processor's chat template")

    def _parts(self, said: str, controls: set[str]) -> list[Part]:
        # An image is a run of control tokens that no turn uses, with the tags and line breaks between them.
        marker = "|".join(map(re.escape, sorted(controls - self.turn_controls, key=len, reverse=True)))
        run = re.compile(rf"(?:{marker})(?:(?:\s|<[\w-]+>)*?(?:{marker}))*" if marker else "(?!)")
        parts: list[Part] = []
        start = 0
        for image in run.finditer(said):
            if self.placeholder in image[0]:
                parts += [text(said[start : image.start()]), IMAGE]
                start = image.end() + len(self.after_image) * said.startswith(self.after_image, image.end())
        parts.append(text(said[start:]))
        return [part for part in parts if part is IMAGE or part["text"].strip()] or parts


def _without(prompt: str, bos: str) -> str:
    return re.sub(rf"\A(?:{re.escape(bos)})*\s*", "", prompt)


def _after(prompt: str, delimiter: str) -> str | None:
    """What follows the delimiter, whose trailing space a template may leave out before an image."""
    core = delimiter.rstrip()
    return prompt[len(core) :].removeprefix(delimiter[len(core) :]) if prompt.startswith(core) else None


def _split(prompt: str, delimiter: str) -> tuple[str, str | None]:
    core = delimiter.strip()
    before, found, after = prompt.partition(core) if core else (prompt, "", "")
    if not found:
        return prompt, None
    lead = delimiter[: delimiter.index(core)]
    # Prompts written by hand often have a line break where the template has a space.
    before = before.removesuffix(lead) if before.endswith(lead) else before.rstrip()
    return before, _after(found + after, delimiter.lstrip())
