"""The decoding loop, with one forward pass for each branch."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any, Protocol

import torch
from torch import Tensor

from .branch import Branch
from .edit import editing_method
from .formulas import Method
from .picker import LogitsProcessors, Picker
from .prompts import Messages, Prompt, branch_names, deferred_inputs, noised, rule_of
from .trace import Trace
from .trigger import Trigger

Inputs = Mapping[str, Prompt | Callable[[], Prompt]]
"""Each branch's processor output by name, or a function that makes it when it is first needed."""


class Prompts:
    """The prompts of one request's branches. None is made before it is needed."""

    def __init__(self, inputs: Inputs, method: Method) -> None:
        self._inputs, self.rule, self.edit = inputs, rule_of(method), editing_method(method)
        self.main_name = branch_names(self.rule)[0]

    @cached_property
    def contrast_names(self) -> list[str]:
        return branch_names(self.rule, has_image=self._main.get("pixel_values") is not None)[1:]

    def __getitem__(self, name: str) -> Prompt:
        if name == "noised" and name not in self._inputs:
            return noised(self._main, self.rule)
        return self._main if name == self.main_name else self._given(name)

    @cached_property
    def _main(self) -> Prompt:
        return self._given(self.main_name)

    def _given(self, name: str) -> Prompt:
        if name not in self._inputs:
            raise ValueError(f"inputs lack {self.rule.name}'s branch {name!r}; add it or use branch_inputs")
        prompt = self._inputs[name]
        return prompt() if callable(prompt) else prompt


class Branches(Protocol):
    """A way to get each branch's float32 logits after all of `tokens`. A step calls `main` first."""

    prompts: Prompts
    forward_passes: int
    startup_s: float
    """Time spent so far on starting contrast branches."""

    def main(self, tokens: Sequence[int], hidden: bool) -> tuple[Tensor, Sequence[Tensor]]: ...

    def contrast(self, name: str, tokens: Sequence[int]) -> Tensor: ...

    def prompt_ids(self) -> Tensor: ...


class SeparateBranches:
    """A branch starts when it is first asked for logits, and catches up in one pass."""

    def __init__(self, model: Any, inputs: Inputs, method: Method) -> None:
        self.model, self.prompts = model, Prompts(inputs, method)
        self.running: dict[str, Branch] = {}
        self.forward_passes, self.startup_s = 0, 0.0

    def main(self, tokens: Sequence[int], hidden: bool) -> tuple[Tensor, Sequence[Tensor]]:
        output = self._catch_up(self.prompts.main_name, tokens, hidden)
        return output.logits[0, -1].float(), output.hidden_states

    def contrast(self, name: str, tokens: Sequence[int]) -> Tensor:
        began = None if name in self.running else now(self.model)
        logits: Tensor = self._catch_up(name, tokens, hidden=False).logits[0, -1].float()
        if began is not None:
            self.startup_s += now(self.model) - began
        return logits

    def prompt_ids(self) -> Tensor:
        ids: Tensor = self.running[self.prompts.main_name].prompt["input_ids"]
        return ids

    def _catch_up(self, name: str, tokens: Sequence[int], hidden: bool) -> Any:
        if name not in self.running:
            self.running[name] = Branch(self.model, self.prompts[name], edit=self.prompts.edit)
        branch = self.running[name]
        self.forward_passes += 1
        return branch.extend(tokens[branch.fed :], hidden=hidden)


def now(model: Any) -> float:
    if model.device.type == "cuda":
        torch.cuda.synchronize(model.device)
    return time.perf_counter()


def end_tokens(model: Any, given: Collection[int] | None) -> Collection[int]:
    eos = model.generation_config.eos_token_id if given is None else given
    return [eos] if isinstance(eos, int) else eos or ()


@torch.inference_mode()
def run(
    model: Any,
    branches: Branches,
    picker: Picker,
    max_new_tokens: int,
    eos_token_ids: Collection[int] | None,
    caller_ids: Tensor | None = None,
    explain: bool = False,
    schedule: Sequence[bool] = (),
    seed: int | None = None,
) -> Trace:
    eos_token_ids = end_tokens(model, eos_token_ids)
    picker = replace(picker, ends=eos_token_ids)
    began = previous = now(model)
    main_name, trace = branches.prompts.main_name, Trace()
    trigger = Trigger(model, picker.method, branches.prompts.contrast_names, seed, schedule=schedule)
    tokens: list[int] = []

    for _ in range(max_new_tokens):
        distances: list[float] | None = [] if explain else None
        startup_before = branches.startup_s
        with trigger.watching():
            main, hidden = branches.main(tokens, trigger.needs_hidden)
        verdict = trigger.judge(len(tokens), main, hidden, distances)
        logits = {main_name: main} | {name: branches.contrast(name, tokens) for name in verdict.coefficients}
        history = (branches.prompt_ids() if caller_ids is None else caller_ids).view(1, -1)
        if picker.processors or picker.warpers:
            history = torch.cat([history, history.new_tensor([tokens])], dim=1).to(main.device)
        trace.steps.append(picker.pick(logits, verdict, history, distances))

        current = now(model)
        if tokens:
            startup = branches.startup_s - startup_before
            trace.prefill_s += startup
            trace.decode_s.append(current - previous - startup)
        else:
            trace.prefill_s = trace.first_token_s = current - began
        previous = current
        tokens.append(trace.steps[-1].token_id)
        if tokens[-1] in eos_token_ids:
            break

    trace.forward_passes, trace.total_s = branches.forward_passes, previous - began
    return trace


def decode(
    model: Any,
    inputs: Inputs,
    method: Method,
    max_new_tokens: int,
    *,
    eos_token_ids: Collection[int] | None = None,
    processors: LogitsProcessors | None = None,
    warpers: LogitsProcessors | None = None,
    generator: torch.Generator | None = None,
    caller_ids: Tensor | None = None,
    explain: bool = False,
    schedule: Sequence[bool] = (),
    seed: int | None = None,
) -> Trace:
    """Decodes one request from its branches' inputs. A missing "noised" is derived from "main".

    `eos_token_ids` defaults to the model's; nothing else is read from its generation config. With a
    `generator`, tokens are sampled after `warpers`. Processors and warpers see `caller_ids` (by default the
    main branch's prompt) and the generated tokens. Processors must keep no state, since a contrasted step
    calls them on the plain logits too.

    `seed` is the request's, from which a random trigger draws. By default torch's global generator gives it.

    A `schedule` says on which steps a trigger fires, though it is still computed. That gives a timing the
    work of another run, from whose tokens rounding may have parted this one's.
    """
    if warpers and generator is None:
        raise ValueError("warpers apply only to sampling; pass a generator too")
    picker = Picker(rule_of(method), processors or (), warpers or (), generator)
    branches = SeparateBranches(model, inputs, method)
    return run(model, branches, picker, max_new_tokens, eos_token_ids, caller_ids, explain, schedule, seed)


def generate(
    model: Any,
    processor: Any,
    messages: Messages,
    method: Method,
    max_new_tokens: int,
    *,
    processor_kwargs: Mapping[str, Any] | None = None,
    seed: int | None = None,
    **options: Any,
) -> Trace:
    """`decode`, with its options, on a conversation. Preprocessing is timed as part of the prefill."""
    inputs = deferred_inputs(processor, messages, method, processor_kwargs)
    watched = options.get("processors") or options.get("warpers")
    if watched and "main" not in inputs and options.get("caller_ids") is None:
        # The main branch is a wrapped prompt, but the processors see the conversation as it was given.
        as_given = deferred_inputs(processor, messages, SimpleNamespace(name="plain"), processor_kwargs)
        options["caller_ids"] = as_given["main"]()["input_ids"]
    return decode(model, inputs, method, max_new_tokens, seed=seed, **options)
