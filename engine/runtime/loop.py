"""The step loop: schedule, extend and score, extend the probes that are due, pick, emit."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from ..errors import InputError, NotFiniteError
from ..rules import Decision, Row
from ..workers.runner import Branch, BranchError, Runner
from .batch import Batch
from .job import Job
from .request import Request
from .scoring import Scorer

# A step admits no more newcomers past this, so that answers under way keep moving.
_PROMPT_TOKENS_A_STEP = 2048


@dataclass(eq=False)
class _Turn:
    """One request's part in one step."""

    job: Job
    batch: Batch
    request: Request
    branches: list[Branch]
    """What the next pass feeds."""
    decision: Decision | None = None
    logits: Tensor | None = None


class Loop:
    """Has no thread of its own: whoever waits for a job steps everyone's."""

    def __init__(self, runner: Runner, scorer: Scorer, max_batch: int) -> None:
        self.runner, self._scorer, self.max_batch = runner, scorer, max_batch
        self._waiting: deque[Job] = deque()
        self._active: list[Job] = []
        self._lock = threading.RLock()
        self._stepping: int | None = None

    def submit(self, job: Job) -> None:
        self._waiting.append(job)

    def is_backed_up(self) -> bool:
        """Whether as much is waiting as one step could admit."""
        return sum(len(job.branches[0].tokens) for job in list(self._waiting)) >= _PROMPT_TOKENS_A_STEP

    def run_until(self, ready: Callable[[], bool]) -> None:
        while not ready():
            # Never a long wait, since the thread that is stepping may finish our job for us.
            self._exclusively(self._guarded_step, timeout=0.002)

    def cancel(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            if not job.done:
                job.error = job.error or InterruptedError("the request was cancelled")
        if self._stepping is None:  # else that step retires them
            self._exclusively(self._retire, timeout=0)

    def clear(self) -> None:
        self._exclusively(self.runner.clear, timeout=-1)

    def _exclusively(self, work: Callable[[], None], timeout: float) -> None:
        if self._stepping == threading.get_ident():
            raise InputError("an engine cannot be called from its own streamer, processor or criterion")
        try:
            if self._lock.acquire(timeout=timeout):
                try:
                    self._stepping = threading.get_ident()
                    work()
                finally:
                    self._stepping = None
        finally:
            # Whether or not we hold it: Ctrl-C can come just after the acquire.
            with suppress(RuntimeError):
                self._lock.release()

    def _guarded_step(self) -> None:
        device = self._scorer.device
        try:
            with (
                torch.inference_mode(),
                torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
            ):
                self._admit()
                self._step()
                self._retire()
        except BaseException as error:
            # The pool may be half written, so nothing that was under way can go on.
            shared = (
                error if isinstance(error, Exception) else InterruptedError("another call was interrupted")
            )
            for job in self._active:
                job.fail(shared)
                job.done = True
            self._active.clear()
            self.runner.reset()
            if shared is not error:
                raise

    def _admit(self) -> None:
        tokens = 0
        while self._waiting and len(self._active) < self.max_batch and tokens < _PROMPT_TOKENS_A_STEP:
            job = self._waiting[0]
            if not job.error:
                self._active.append(job)
                if not self.runner.admit(job.branches):
                    self._active.pop()
                    return
                tokens += len(job.branches[0].tokens)
            self._waiting.popleft()

    def _retire(self) -> None:
        for job in list(self._active):
            if job.error or not any(batch.running() for batch in job.batches):
                self.runner.release(job.branches)
                if isinstance(job.error, NotFiniteError):
                    self.runner.clear()  # attention can spread a NaN to the earlier tokens that others share
                job.done = True
                self._active.remove(job)

    def _step(self) -> None:
        turns = [
            _Turn(job, batch, request, [request.main, *request.riders(self.runner.packs)])
            for job in self._active
            for batch in job.batches
            for request in batch.running()
        ]
        self._pass(turns)
        for turn in turns:
            unprobed = len(turn.branches) == 1 and turn.decision and turn.decision.contested
            turn.branches = turn.request.probes() if unprobed else []
        self._pass([turn for turn in turns if turn.branches])
        for job, batch, own in _by_batch(turns):
            with _charged_to(job):
                batch.emit({turn.request: turn.decision for turn in own if turn.decision})
        for job in dict.fromkeys(
            turn.job for turn in turns if turn.request.finish_reason and not turn.job.error
        ):
            with _charged_to(job):
                job.review()

    def _pass(self, turns: Sequence[_Turn]) -> None:
        """One forward pass, without any job whose branch cannot be prepared."""
        while turns := [turn for turn in turns if not turn.job.error]:
            try:
                return self._extend(turns)
            except BranchError as failure:
                next(turn for turn in turns if failure.branch in turn.branches).job.fail(failure.cause)
        return None

    def _extend(self, turns: Sequence[_Turn]) -> None:
        began = time.perf_counter()
        starting = [turn.request for turn in turns if not all(branch.cached for branch in turn.branches)]
        held = [turn.logits for turn in turns if turn.logits is not None]  # only when the probes catch up
        branches: list[Branch] = []
        rows: list[Row] = []
        for at, turn in enumerate(turns):
            places = range(len(branches), len(branches) + len(turn.branches))
            main, others = (at, places) if held else (places[0], places[1:])
            rows.append(turn.request.row(main, others, turn.batch.greedy, turn.decision))
            branches += turn.branches
        dense = any(
            turn.batch.dense and turn.request.may_rescore(row) for turn, row in zip(turns, rows, strict=True)
        )
        stage = self._scorer.stage(rows, dense, held)

        output = self.runner.extend(branches, stage)

        for turn, row in zip(() if held else turns, rows, strict=False):
            turn.logits = output.logits[row.main]
            if turn.request.wants_output:
                turn.request.keep(output, row.main)
        place = {turn.request: at for at, turn in enumerate(turns)}
        for job, batch, own in _by_batch([turn for turn in turns if turn.batch.dense]):
            with _charged_to(job):
                if not held:
                    batch.begin({turn.request: turn.logits for turn in own if turn.logits is not None})
                batch.pick(stage, place)
        for turn, decision in zip(turns, Decision.read(stage.record), strict=False):  # the pass's one read
            first = turn.decision or decision
            turn.decision = first._replace(token=decision.token, invalid=first.invalid or decision.invalid)
        for request in starting:
            request.started_in(time.perf_counter() - began)


def _by_batch(turns: Sequence[_Turn]) -> Iterator[tuple[Job, Batch, Iterator[_Turn]]]:
    for (job, batch), own in groupby(turns, lambda turn: (turn.job, turn.batch)):
        if not job.error:
            yield job, batch, own


@contextmanager
def _charged_to(job: Job) -> Iterator[None]:
    """A fault in a caller's own code ends that caller's job alone."""
    try:
        yield
    except Exception as error:
        job.fail(error)
