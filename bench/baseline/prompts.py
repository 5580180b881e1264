"""Each branch's inputs, made by rewriting the messages and running the model's own processor."""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

from jinja2 import TemplateError
from PIL import Image, ImageFilter
from transformers import BatchFeature

from .formulas import Method, add_noise

Messages = Sequence[Mapping[str, Any]]
Prompt = Mapping[str, Any]
"""A processor's output."""

_MARKER = "\ue000marker\ue001"
_OPTION = re.compile(r"([A-Za-z]\.|\(?[A-Za-z]\))\s+\S")
_FORMAT_REQUEST = re.compile(r"(please,?\s+)?(answer|reply|respond|return)\b", re.IGNORECASE)
_CONTRAST_BRANCH = {
    "tpcd": "pressure",
    "vcd": "noised",
    "icd": "disturbed",
    "pai": "no_image",
    "m3id": "no_image",
    "blank": "blank",
    "blur": "blurred",
    "negative": "negative",
}
_MAIN_BRANCH = {"safe": "safe", "tpcd": "safe", "pressure": "pressure"}
_MAIN_BRANCH |= dict.fromkeys(("plain", "htdc", "devils", "dola", "deco", "brief"), "main")
_IMAGE_BRANCHES = {"noised", "no_image", "blank", "blurred"}


def rule_of(method: Method) -> Method:
    """The method that sets the branches and the scores, whatever edit it is combined with."""
    return rule_of(method.contrast) if method.name == "combined" else method


def branch_names(method: Method, has_image: bool = True) -> list[str]:
    """The main branch, then the contrast branches that can change a score.

    That leaves out a branch of weight 0 and, in a request without an image, one that only alters the image.
    """
    if method.name not in _MAIN_BRANCH | _CONTRAST_BRANCH:
        known = ", ".join([*(_MAIN_BRANCH | _CONTRAST_BRANCH), "combined"])
        raise ValueError(f"the baseline has no method {method.name!r}; use one of {known}")
    names = [_MAIN_BRANCH.get(method.name, "main")]
    if method.name == "htdc":
        names += ["noised"] if method.lambda_v else []
        names += ["null_query"] if method.lambda_x else []
    elif method.name in _CONTRAST_BRANCH and (method.name == "m3id" or method.alpha):
        names.append(_CONTRAST_BRANCH[method.name])
    return [name for name in names if has_image or name not in _IMAGE_BRANCHES]


def templating(processor: Any, arguments: Mapping[str, Any] | None) -> Any:
    """A processor that gives these arguments to its chat template."""
    if not arguments:
        return processor
    twin = copy.copy(processor)
    twin.apply_chat_template = partial(processor.apply_chat_template, **arguments)
    return twin


def branch_inputs(
    processor: Any,
    messages: Messages,
    method: Method,
    processor_kwargs: Mapping[str, Any] | None = None,
    candidates: Sequence[str] = (),
) -> dict[str, BatchFeature]:
    """The processor's output for each branch by name, main branch first."""
    recipes = deferred_inputs(processor, messages, method, processor_kwargs, candidates)
    return {name: make() for name, make in recipes.items()}


def deferred_inputs(
    processor: Any,
    messages: Messages,
    method: Method,
    processor_kwargs: Mapping[str, Any] | None = None,
    candidates: Sequence[str] = (),
) -> dict[str, Callable[[], BatchFeature]]:
    """As `branch_inputs`, but on demand, so that a probe that never runs is never preprocessed."""
    method = rule_of(method)
    turns = [{**turn, "content": _parts(turn["content"])} for turn in messages]
    has_image = any(part["type"] == "image" for turn in turns for part in turn["content"])

    @cache
    def make(name: str) -> BatchFeature:
        if name == "noised":
            return noised(make("main"), method)
        inputs: BatchFeature = processor.apply_chat_template(
            _for_template(processor, _rewrite(processor, turns, method, name, candidates)),
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            **({"processor_kwargs": dict(processor_kwargs)} if processor_kwargs else {}),
            **_ending(turns),
        )
        return inputs

    return {name: partial(make, name) for name in branch_names(method, has_image)}


def noised(main: Prompt, method: Method) -> BatchFeature:
    return BatchFeature({**main, "pixel_values": add_noise(main["pixel_values"], method)})


def answer_format(query: str, candidates: Sequence[str] = ()) -> str:
    """HTDC's default null query: what the query says about the form of the answer, and nothing else."""
    kept = []
    for line in map(str.strip, query.splitlines()):
        if _OPTION.match(line):
            kept.append(line)
            continue
        sentences = re.split(r"(?<=[.!?])\s+", line)
        if requests := [s for s in sentences if _FORMAT_REQUEST.match(s) and not s.endswith("?")]:
            kept.append(" ".join(requests))
    if kept:
        return "\n".join(kept)
    return f"Answer with one of: {', '.join(candidates)}" if candidates else "Respond."


def _rewrite(
    processor: Any, turns: Messages, method: Method, name: str, candidates: Sequence[str]
) -> Messages:
    match name:
        case "safe" | "pressure":
            template = getattr(method, name) if method.name == "tpcd" else method.template
            return _with_query(turns, template.replace("{query}", _query(processor, turns)))
        case "negative":
            return _with_query(turns, method.prompt.replace("{query}", _query(processor, turns)))
        case "null_query" if method.null_query is None:
            return _with_query(turns, answer_format(_query(processor, turns), candidates))
        case "null_query":
            return _with_query(turns, method.null_query)
        case "disturbed":
            return _with_instruction(processor, turns, method.instruction)
        case "no_image":
            return [
                {**turn, "content": [p for p in turn["content"] if p["type"] != "image"] or _parts("")}
                for turn in turns
            ]
        case "blank":
            return _with_images(turns, lambda image: Image.new("RGB", image.size, (128, 128, 128)))
        case "blurred":
            return _with_images(turns, partial(_blur, radius=method.radius))
    return turns


def _parts(content: str | Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def _ending(turns: Messages) -> dict[str, bool]:
    return {"continue_final_message" if turns[-1]["role"] == "assistant" else "add_generation_prompt": True}


def _render(processor: Any, turns: Messages) -> str:
    return str(
        processor.apply_chat_template(_for_template(processor, turns), tokenize=False, **_ending(turns))
    )


def _for_template(processor: Any, turns: Messages) -> Messages:
    """A tokenizer's template takes strings. So do some others, for any turn but the user's."""
    strings = [
        {**turn, "content": "".join(part.get("text", "") for part in turn["content"])} for turn in turns
    ]
    if not hasattr(processor, "tokenizer"):
        return strings
    if all(turn["role"] == "user" for turn in turns):
        return turns
    if "'type': 'text'" not in processor.apply_chat_template(turns, tokenize=False):
        return turns
    return [turn if turn["role"] == "user" else string for turn, string in zip(turns, strings, strict=True)]


def _query(processor: Any, turns: Messages) -> str:
    """The query as the template renders it, since templates trim and join text parts in their own ways."""
    before, after = _render(processor, _with_query(turns, _MARKER)).split(_MARKER)
    if not any(part["type"] == "text" for part in turns[_user_turns(turns)[-1]]["content"]):
        return ""
    return _render(processor, turns).removeprefix(before).removesuffix(after)


def _user_turns(turns: Messages) -> list[int]:
    return [index for index, turn in enumerate(turns) if turn["role"] == "user"]


def _with_content(turns: Messages, index: int, content: Sequence[Mapping[str, Any]]) -> Messages:
    return [*turns[:index], {**turns[index], "content": content}, *turns[index + 1 :]]


def _with_query(turns: Messages, query: str) -> Messages:
    index = _user_turns(turns)[-1]
    parts = turns[index]["content"]
    start = end = max((i + 1 for i, part in enumerate(parts) if part["type"] == "text"), default=len(parts))
    while start and parts[start - 1]["type"] == "text":
        start -= 1
    return _with_content(turns, index, [*parts[:start], *_parts(query), *parts[end:]])


def _with_instruction(processor: Any, turns: Messages, instruction: str) -> Messages:
    turns = [turn for turn in turns if turn["role"] != "system"]
    try:
        takes_system = _MARKER in _render(processor, [{"role": "system", "content": _parts(_MARKER)}, *turns])
    except TemplateError:
        takes_system = False
    if takes_system:
        return [{"role": "system", "content": _parts(instruction)}, *turns]
    index = _user_turns(turns)[0]
    return _with_content(turns, index, [*_parts(instruction), *turns[index]["content"]])


def _with_images(turns: Messages, alter: Callable[[Image.Image], Image.Image]) -> Messages:
    def altered(part: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**part, "image": alter(part["image"])} if part["type"] == "image" else part

    return [{**turn, "content": [altered(part) for part in turn["content"]]} for turn in turns]


def _blur(image: Image.Image, radius: float) -> Image.Image:
    return image.convert("RGB").filter(ImageFilter.GaussianBlur(radius * max(image.size)))
