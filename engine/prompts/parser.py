"""Recovers the messages behind a tokenised prompt, through the delimiters that the chat template writes."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from os.path import commonprefix

from ..errors import InputError
from .messages import IMAGE, Message, Part, text, turn
from .template import Template

_SLOT = "contrafuseslot"


@dataclass(frozen=True)
class Parser:
    """Holds what a template writes around a conversation's texts. `Expansion.align` checks each parse."""

    opening: str
    system: tuple[str, str] | None
    """The template writes these before and after a system message."""
    folds_system: bool
    """If true, only white space parts a system message from the first user turn, which it opens."""
    to_assistant: str
    to_user: str
    before_image: str
    """The processor writes this white space before an image. It is known only if `folds_system`."""
    after_image: str
    placeholder: str
    turn_controls: frozenset[str]
    """The template writes these control tokens in a conversation without images."""
    role_controls: tuple[str, ...]
    """These control tokens begin or end the user's turn or a system message."""

    @classmethod
    def learn(
        cls,
        template: Template,
        placeholder: str,
        with_images: bool,
        expand: Callable[[], str],
        is_known: bool,
    ) -> "Parser":
        """Finds the delimiters by rendering conversations of known texts.

        Some templates open differently when there is an image. `expand` returns the processor's text for one.
        """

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
        opening = around(user, assistant, last)[0]
        around_system = (with_system[0], with_system[1]) if len(with_system) == 5 else None
        folds_system = bool(around_system and around_system[0] == opening and around_system[1].isspace())
        expanded = expand() if with_images and (folds_system or not is_known) else ""
        # Idefics2's processor puts a space between an image and a word.
        inserted = "" if is_known else expanded[len(expanded.rstrip()) :]
        return cls(
            opening=opening,
            system=around_system,
            folds_system=folds_system,
            to_assistant=to_assistant if to_assistant.rstrip() == either.rstrip() else either,
            to_user=to_user,
            before_image=expanded.removesuffix(expanded.lstrip()),
            after_image=after_image[len(after_image.rstrip()) :] or inserted,
            placeholder=placeholder,
            turn_controls=frozenset(c for c in controls if any(c in piece for piece in text_only)),
            role_controls=tuple(c for c in controls if c in "".join((to_user, *(around_system or ())))),
        )

    def parse(self, prompt: str, controls: set[str], bos: str) -> list[list[Message]]:
        """Returns the turns up to the last user's, and again for other places where a system message may end.

        `controls` are the control tokens that the prompt holds.
        """
        messages = self._turns(_without(prompt, bos), controls, bos)
        first, *rest = messages
        (opening, *parts), gap = first["content"], self.system[1] if self.system else ""
        if not self.folds_system or gap not in opening.get("text", ""):
            return [messages]
        found = [messages]
        # A branch that is the same for the first and the last of these places is the same for all.
        for instruction, _, said in {opening["text"].partition(gap), opening["text"].rpartition(gap)}:
            own = [text(said), *parts] if said or not parts else parts
            found.append([turn("system", text(instruction)), turn("user", *own), *rest])
        return found

    def _turns(self, prompt: str, controls: set[str], bos: str) -> list[Message]:
        messages = []
        body = _after(prompt, _without(self.opening, bos))
        if body is None and self.system:
            instruction, body = _split(_after(prompt, _without(self.system[0], bos)) or "", self.system[1])
            messages.append(turn("system", text(self._unambiguous(instruction))))
        while body is not None:
            said, answer = _split(body, self.to_assistant)
            if answer is None:
                break
            messages += [turn("user", *self._parts(own, controls)) for own in self._user_turns(said)]
            answer, body = _split(answer, self.to_user)
            self._unambiguous(answer)
            if body is None:
                return messages
            messages.append(turn("assistant", text(answer)))
        raise InputError("its turns are not those of the processor's chat template")

    def _user_turns(self, said: str) -> list[str]:
        """Splits the user's turns that follow one another, which only control tokens can show."""
        turns = []
        rest: str | None = self._unambiguous(said)
        while rest is not None:
            own, rest = _split(rest, self.to_user)
            turns.append(own)
        for control in self.role_controls:
            if control in turns[-1]:
                raise InputError(f"it is ambiguous, since {control!r} stands within the user's turn")
        return turns

    def _unambiguous(self, words: str) -> str:
        """Returns a turn's text, unless it holds a delimiter that anyone could have typed."""
        for delimiter in (self.to_assistant, self.to_user, *(self.system or ())):
            if not self._has_control(delimiter) and _split(words, delimiter)[1] is not None:
                raise InputError(
                    f"it is ambiguous, since {delimiter.strip()!r} stands out of turn and may be a message's "
                    "text or the chat template's delimiter"
                )
        return words

    def _has_control(self, delimiter: str) -> bool:
        return any(control in delimiter for control in self.turn_controls)

    def _parts(self, said: str, controls: set[str]) -> list[Part]:
        # An image is a run of control tokens that no turn uses, with the tags and line breaks between them.
        marker = "|".join(map(re.escape, sorted(controls - self.turn_controls, key=len, reverse=True)))
        run = re.compile(rf"(?:{marker})(?:(?:\s|<[\w-]+>)*?(?:{marker}))*" if marker else "(?!)")
        parts: list[Part] = []
        start = 0
        for image in run.finditer(said):
            if self.placeholder in image[0]:
                parts += [text(said[start : image.start()].removesuffix(self.before_image)), IMAGE]
                start = image.end() + len(self.after_image) * said.startswith(self.after_image, image.end())
        parts.append(text(said[start:]))
        return [part for part in parts if part is IMAGE or part["text"].strip()] or parts


def _without(prompt: str, bos: str) -> str:
    return re.sub(rf"\A(?:{re.escape(bos)})*\s*", "", prompt)


def _after(prompt: str, delimiter: str) -> str | None:
    """Returns what follows the delimiter, whose trailing space a template may leave out before an image."""
    core = delimiter.rstrip()
    return prompt[len(core) :].removeprefix(delimiter[len(core) :]) if prompt.startswith(core) else None


def _split(prompt: str, delimiter: str) -> tuple[str, str | None]:
    """Returns the text before the first delimiter, and the text after it or None if there is none."""
    core = delimiter.strip()
    lead = delimiter[: delimiter.index(core)]
    # A word that the template sets apart, as in " USER:", is no delimiter at the end of "SUPERUSER:".
    apart = r"(?<!\w)" if lead and core[:1].isalnum() else ""
    found = re.search(apart + re.escape(core), prompt) if core else None
    if not found:
        return prompt, None
    before = prompt[: found.start()]
    # Prompts written by hand often have a line break where the template has a space.
    before = before.removesuffix(lead) if before.endswith(lead) else before.rstrip()
    return before, _after(prompt[found.start() :], delimiter.lstrip())
