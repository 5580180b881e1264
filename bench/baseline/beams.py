"""Beam search under any method. Each branch runs all beams as the rows of one forward pass."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from .branch import Branch
from .formulas import Method
from .loop import Inputs, Prompts, end_tokens, now
from .picker import LogitsProcessors, Picker
from .trigger import Trigger


@dataclass(frozen=True)
class Beam:
    token_ids: tuple[int, ...]
    score: float
    """The sum of its tokens' log-probabilities. Once it has ended, that is under the length penalty."""


@dataclass
class Search:
    """A whole beam search. Times are in seconds."""

    beams: list[Beam] = field(default_factory=list)
    """Those that ended, best first. A mask can leave fewer than were asked for."""
    triggered: list[list[bool]] = field(default_factory=list)
    """For each step and each beam that was running, whether the method's rule applied."""
    forward_passes: int = 0
    step_s: list[float] = field(default_factory=list)
    """The first entry includes the prefill, and any entry the start-up of the probes that it began."""


@torch.inference_mode()
def beam_search(
    model: Any,
    inputs: Inputs,
    method: Method,
    max_new_tokens: int,
    num_beams: int,
    *,
    length_penalty: float = 1.0,
    early_stopping: bool | Literal["never"] = False,
    eos_token_ids: Collection[int] | None = None,
    processors: LogitsProcessors = (),
    caller_ids: Tensor | None = None,
) -> Search:
    """transformers' search, on the log_softmax of each beam's contrasted scores. Options are `decode`'s.

    Each beam has its own trigger, and no hysteresis applies.
    """
    ends, previous = end_tokens(model, eos_token_ids), now(model)
    scorer = _Scorer(model, Prompts(inputs, method), processors, caller_ids, ends)
    search, running = scorer.search, [Beam((), 0.0)]
    for length in range(1, max_new_tokens + 1):
        log_probs = scorer.log_probs([beam.token_ids for beam in running])
        # This many leave enough to go on with, even if every beam's best tokens all end it.
        candidates = _continuations(running, log_probs, max(2, 1 + len(ends)) * num_beams)
        running = []
        for rank, beam in enumerate(candidates):
            if beam.token_ids[-1] not in ends and length < max_new_tokens:
                running.append(beam)
            elif rank < num_beams:
                search.beams.append(Beam(beam.token_ids, beam.score / length**length_penalty))
        running = running[:num_beams]
        search.beams = sorted(search.beams, key=lambda beam: -beam.score)[:num_beams]
        search.step_s.append((current := now(model)) - previous)
        previous = current

        if not running:
            break
        if len(search.beams) == num_beams:
            hoped = max_new_tokens if early_stopping == "never" and length_penalty > 0 else length
            if early_stopping is True or running[0].score / hoped**length_penalty <= search.beams[-1].score:
                break
    return search


def _continuations(beams: Sequence[Beam], log_probs: Tensor, count: int) -> list[Beam]:
    """The best `count` of the possible ones, best first."""
    totals = (log_probs + log_probs.new_tensor([[beam.score] for beam in beams])).flatten()
    scores, places = totals.topk(min(count, len(totals)))
    pairs = (divmod(place, log_probs.shape[1]) for place in places.tolist())
    return [
        Beam((*beams[row].token_ids, token), score)
        for (row, token), score in zip(pairs, scores.tolist(), strict=True)
        if score > -math.inf
    ]


class _Scorer:
    """A contrast branch runs on the steps on which any beam needs it, and catches up in one pass."""

    def __init__(
        self,
        model: Any,
        prompts: Prompts,
        processors: LogitsProcessors,
        caller_ids: Tensor | None,
        ends: Collection[int],
    ) -> None:
        if getattr(prompts.rule, "trigger", None) == "random":
            raise ValueError("the baseline's beam search has no random trigger; use another trigger")
        self.model, self.prompts, self.search = model, prompts, Search()
        self.picker = Picker(prompts.rule, processors, ends=ends)
        self.trigger = Trigger(model, prompts.rule, prompts.contrast_names, seed=None)
        self.branches: dict[str, Branch] = {}
        given = prompts[prompts.main_name]["input_ids"] if caller_ids is None else caller_ids
        self.caller_ids = given.view(1, -1).to(model.device)

    def log_probs(self, beams: Sequence[tuple[int, ...]]) -> Tensor:
        """[beams, vocabulary], after the processors."""
        main_name, trigger = self.prompts.main_name, self.trigger
        with trigger.watching():
            main, hidden = self._run(main_name, beams, trigger.needs_hidden)
        verdicts = [trigger.judge(len(beam), main[row], hidden, None, row) for row, beam in enumerate(beams)]
        self.search.triggered.append([verdict.triggered for verdict in verdicts])
        logits = {main_name: main}
        for name in self.prompts.contrast_names:
            if any(name in verdict.coefficients for verdict in verdicts):
                logits[name], _ = self._run(name, beams, hidden=False)
        rows = []
        for row, (beam, verdict) in enumerate(zip(beams, verdicts, strict=True)):
            history = torch.cat([self.caller_ids, self.caller_ids.new_tensor([beam])], dim=1)
            rows.append(self.picker.log_probs({name: z[row] for name, z in logits.items()}, verdict, history))
        return torch.stack(rows)

    def _run(self, name: str, beams: Sequence[tuple[int, ...]], hidden: bool) -> tuple[Tensor, Any]:
        if name not in self.branches:
            self.branches[name] = Branch(self.model, self.prompts[name], edit=self.prompts.edit)
            if beams[0]:  # a probe that starts late still reads its prompt only once
                self._run(name, [()], hidden=False)
        self.search.forward_passes += 1
        output = self.branches[name].follow(beams, hidden)
        return output.logits[:, -1].float(), output.hidden_states
