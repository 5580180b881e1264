"""Beam search, by transformers' rules, over the log-probabilities of any method's scores."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError, NotFiniteError
from ..workers.forward_batch import Output
from .detokenizer import Detokenizer, Spelling
from .generation import Generation
from .processing import BANNED, process
from .reply import FinishReason, Reply
from .request import Request
from .warpers import Warped, warp


@dataclass(frozen=True)
class Hypothesis:
    request: Request
    score: float
    """The sum of its tokens' log-probabilities, divided by the length penalty once it has finished."""
    ancestry: tuple[int, ...] = ()
    """For each of its tokens, the beam that it continued."""


class BeamSearch(Generation):
    """Searches for one prompt. A beam is a request, and the beams that fork from it share its KV.

    `ids` always has a row for each beam, as processors expect. Where a mask leaves fewer beams than that, the
    spare rows repeat the last.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.dense = True
        self._config, self._width = self.options.config, self.options.config.num_beams
        self._beams = [Hypothesis(self.requests[0], 0.0)]
        self.finished_beams: list[Hypothesis] = []

    def pick(self, logits: Tensor, contrasted: Tensor | None, unmasked: Tensor | None) -> None:
        """Finds the best continuations of all beams: so many that enough are left if some of them end."""
        if contrasted is not None:
            total = contrasted.logsumexp(1, keepdim=True)
            contrasted, unmasked = contrasted - total, None if unmasked is None else unmasked - total
        contrasted, unmasked = (
            None if rows is None else self._padded(rows) for rows in (contrasted, unmasked)
        )
        scores, plain = process(
            self.params, self.ids, self._padded(logits.log_softmax(1)), contrasted, unmasked
        )
        scores = warp(self.params.warpers, self.ids, scores).widened(logits.shape[1])
        self.record(self._padded(logits), Warped(scores))
        sums = scores[: len(logits)] + logits.new_tensor([[beam.score] for beam in self._beams])
        count = max(2, 1 + len(self.params.eos)) * self._width
        self._best, self._plain_tokens = sums.flatten().topk(min(count, sums.numel())), plain.argmax(1)
        self._vocabulary = logits.shape[1]

    def update(self, output: Output) -> None:
        if any(request.awaits_probes for request in self.scheduled):
            return
        if any(request.decision and request.decision.invalid for request in self.requests):
            raise NotFiniteError("logits")
        pairs = zip(self._best.values.tolist(), self._best.indices.tolist(), strict=True)
        candidates = [(score, *divmod(at, self._vocabulary)) for score, at in pairs if score > BANNED]
        if not candidates:
            raise InputError("the logits processors leave no token for any beam")
        _, parents, tokens = zip(*candidates, strict=True)
        ids = torch.cat([self.ids[list(parents)], self.ids.new_tensor(tokens)[:, None]], dim=1)
        length, plain_tokens = len(self.requests[0].steps) + 1, self._plain_tokens.tolist()
        reasons = self._finish_reasons(ids, tokens, length)
        ending = [at for at, reason in enumerate(reasons[: self._width]) if reason]
        going = [at for at, reason in enumerate(reasons) if not reason][: self._width]

        # A beam's first continuation takes over its request, and the others fork from it before that grows.
        heirs = {parents[at]: at for at in reversed(going)}
        children = {}
        for at in sorted([*ending, *going], key=lambda at: at in heirs.values()):
            score, parent, token = candidates[at]
            beam = self._beams[parent]
            request = beam.request if heirs.get(parent) == at else beam.request.fork()
            if at in going and request is not beam.request:
                self.forks += zip(request.branches, beam.request.branches, strict=True)
            request.choose(token, plain_tokens[parent])
            request.finish_reason = reasons[at]
            request.append(Spelling(), self.params.logprobs)
            penalty = length**self._config.length_penalty if reasons[at] else 1.0
            children[at] = Hypothesis(request, score / penalty, (*beam.ancestry, parent))

        finished = [*self.finished_beams, *(children[at] for at in ending)]
        self.finished_beams = sorted(finished, key=lambda beam: -beam.score)[: self._width]
        self._beams, self.answering = [children[at] for at in going], True
        if not going or self._can_stop(length):
            self.forks.clear()
            self._finish()
            return
        self.requests, self.ids = [beam.request for beam in self._beams], self._padded(ids[going])
        self.keep([branch for request in self.requests for branch in request.branches])
        for request in self.requests:
            request.begin_step()

    def result(self) -> list[Reply]:
        return self._replies

    def _finish_reasons(self, ids: Tensor, tokens: tuple[int, ...], length: int) -> list[FinishReason | None]:
        criteria, at_limit = self.params.criteria, length == self.requests[0].max_new
        stops = criteria(ids, tuple(self.scores) or None).tolist() if criteria else [False] * len(tokens)
        return [
            "stop" if stop or token in self.params.eos else "length" if at_limit else None
            for token, stop in zip(tokens, stops, strict=True)
        ]

    def _can_stop(self, length: int) -> bool:
        """Returns whether the best running beam is taken to be unable to beat the worst finished one."""
        early, penalty = self._config.early_stopping, self._config.length_penalty
        if len(self.finished_beams) < self._width:
            return False
        longest = self.params.max_new_tokens if early == "never" and penalty > 0 else length
        return bool(early is True or self._beams[0].score / longest**penalty <= self.finished_beams[-1].score)

    def _finish(self) -> None:
        """Where a mask has left fewer answers than were asked for, the last is repeated."""
        best = self.finished_beams
        self.finished_beams = [
            best[min(at, len(best) - 1)] for at in range(self._config.num_return_sequences)
        ]
        self._replies = []
        for request in (beam.request for beam in self.finished_beams):
            texts, last = Detokenizer(self.options.tokenizer, request.main.prompt.ids), len(request.steps) - 1
            request.steps = [
                replace(s, **texts.add(s.token_id, at == last)._asdict())
                for at, s in enumerate(request.steps)
            ]
            self._replies.append(request.reply(texts))
        if self.on_step:
            for step in self._replies[0].steps:
                self.notify(partial(self.on_step, step))
        self.finished = True

    def _padded(self, rows: Tensor) -> Tensor:
        missing = self._width - len(rows)
        return torch.cat([rows, rows[-1:].expand(missing, -1)]) if missing else rows
