"""The scheduler: which jobs run, and which of their tokens go into each forward pass."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from itertools import count
from typing import TypeVar

from ..errors import NotFiniteError
from ..workers.forward_batch import ForwardBatch, NewBranch, Output
from ..workers.worker import Encoding, Worker
from .job import Branch, Job
from .kv_cache import kv_cache_for
from .sampler import Sampler
from .schedule import Schedule
from .speculation import Speculation
from .step_stage import StepStage

Result = TypeVar("Result")


class _RescuedError(Exception):
    """The pass is given up, and its jobs start again on another worker."""


class Scheduler:
    """Serves jobs first come, first served. Any thread may `add` and `abort`, and one at a time do the rest.

    A job is admitted if the tokens that it has now fit the KV cache. When the running jobs outgrow the cache,
    the youngest is preempted: it gives up its KV, and computes it again when there is space.
    """

    def __init__(self, worker: Worker, sampler: Sampler, max_batch: int, draft_tokens: int = 0) -> None:
        self.worker, self.sampler, self.max_batch = worker, sampler, max_batch
        self._speculation = Speculation(draft_tokens)
        self.cache = kv_cache_for(worker.capabilities)
        self.rescue: Callable[[Exception], bool] = lambda error: False
        """Takes a failed pass's error, and returns whether it has moved the jobs to another worker."""
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self._aborted: deque[Job] = deque()
        self._started: dict[int, Branch] = {}
        self._new: dict[Branch, NewBranch] = {}
        """Branches that have started, but of which the worker has not heard."""

    def add(self, job: Job) -> None:
        self.waiting.append(job)

    def abort(self, job: Job) -> None:
        """Marks a job, so that the next `step` or `retire` ends it."""
        if not job.done:
            job.fail(CancelledError())
            self._aborted.append(job)

    def step(self) -> list[Job]:
        """Runs one forward pass, and returns the jobs that have ended."""
        ended, began = self.retire(), time.perf_counter()
        self._admit()
        schedule, output = self._schedule(), None
        try:
            batch = schedule.batch(self.cache, self._new, self.worker.capabilities)
            if batch.spans:
                stage = self.sampler.prepare(schedule.ready, batch)
                fused = None if self.sampler.constrains else stage
                output = self._launch(partial(self.worker.run, batch, fused))
                if output and stage:
                    self._sample(schedule.ready, stage, output, launched=stage is fused)
            for usage in schedule.starting.values():
                usage.startup_seconds += time.perf_counter() - began
            if output:
                self._advance(schedule.ready, batch, output)
        except _RescuedError:
            return ended + self.retire()
        except Exception as error:
            self._recover([job for job in schedule.jobs if not job.finished], error)
            return ended + self.retire()
        for branch in schedule.starts:
            branch.draft = []
        if any(isinstance(job.error, NotFiniteError) for job in schedule.ready):
            self.clear()  # attention can spread a NaN to the earlier tokens that others share
        return ended + self.retire()

    def retire(self) -> list[Job]:
        """Ends the jobs that have finished, failed or been aborted, frees their KV, and returns them."""
        ended = [job for job in self.running if job.finished or job.error]
        while self._aborted:
            with suppress(ValueError):
                self.waiting.remove(job := self._aborted.popleft())
                ended.append(job)
        for job in ended:
            self._speculation.remember(job)
            job.keep([])
            job.done = True
        for job in self.running:
            while job.forks:
                self._fork(*job.forks.pop())
            self._release(job.dropped)
            job.dropped.clear()
        self.running = [job for job in self.running if not job.done]
        if not self.running and self.cache.slots > (self.worker.capabilities.slots or 0):
            self._restart()
        return ended

    def clear(self) -> None:
        """Forgets all KV, image features and earlier answers. Running jobs compute theirs again."""
        self._restart()
        self._speculation.clear()
        self.worker.clear()

    def replace(self, worker: Worker, sampler: Sampler) -> None:
        """Moves the running jobs to another worker."""
        self.worker, self.sampler = worker, sampler
        self.clear()

    def interrupt(self, error: Exception) -> list[Job]:
        """Ends the running jobs after a step that was cut short at an unknown point, and returns them."""
        self._restart()
        self.worker.reset()
        for job in self.running:
            job.fail(error)
        return self.retire()

    def _launch(self, work: Callable[[], Result]) -> Result:
        """Runs a backend's kernels, whose failure may move the jobs to another backend."""
        try:
            return work()
        except Exception as error:
            if self.rescue(error):
                raise _RescuedError from error
            raise

    def _advance(self, jobs: list[Job], batch: ForwardBatch, output: Output) -> None:
        """Ends the jobs' steps. One whose draft was right takes its next step from the same pass."""
        while jobs:
            for job in jobs:
                try:
                    if not job.error:
                        job.update(output)
                except Exception as error:  # a fault in a caller's own code ends that caller's job alone
                    job.fail(error)
            jobs = [job for job in jobs if self._speculation.accept(job, self.worker.capabilities)]
            if stage := self.sampler.prepare(jobs, batch):
                self._sample(jobs, stage, output, launched=False)

    def _sample(self, jobs: list[Job], stage: StepStage, output: Output, launched: bool) -> None:
        if not launched:
            self.sampler.constrain(jobs, output)
            self._launch(stage.bind(output))
        self.sampler.sample(jobs, stage, output)

    def _admit(self) -> None:
        running = self.running
        while len(running) > 1 and not self._fit(running):
            self._release(running[-1].branches)
            self.waiting.appendleft(running.pop())
        while self.waiting:
            self.waiting[0].due(self.worker.capabilities)  # a job may make its branches only when asked
            if running and not self._fit([*running, self.waiting[0]]):
                break
            running.append(self.waiting.popleft())

    def _fit(self, jobs: list[Job]) -> bool:
        return len(jobs) <= self.max_batch and not any(job.isolated for job in jobs) and self.cache.fits(jobs)

    def _schedule(self) -> Schedule:
        worker = self.worker.capabilities
        busy = len(self.running) > 1 and any(job.answering for job in self.running)
        schedule = Schedule(*(worker.busy_budget if busy else worker.idle_budget), worker.max_rows)
        jobs = sorted(self.running, key=lambda job: not job.answering)
        if worker.batches_tiles:
            with suppress(Exception):  # Each job then encodes alone, so a fault is charged to its owner.
                self._encode_together(jobs, schedule)
        for job in jobs:
            try:
                if not job.error:
                    self._schedule_job(job, schedule)
            except Exception as error:  # its pixels could not be made or encoded
                job.fail(error)
        if schedule.ready and not any(schedule.jobs.values()):
            fed = {branch: branch.cached - start for branch, start in schedule.starts.items()}
            self._speculation.propose(schedule.ready, fed, len(self.running) + len(self.waiting) == 1, worker)
            for branch in (branch for branch in fed if branch.draft):
                self.cache.extend(branch, branch.cached + len(branch.draft))
        return schedule

    def _encode_together(self, jobs: list[Job], schedule: Schedule) -> None:
        """Lets the branches that are about to start share calls of the vision tower."""
        encodings = []
        for job in (job for job in jobs if not job.error and not all(b.id for b in job.branches)):
            for branch in job.due(self.worker.capabilities):
                if (
                    not branch.id
                    and (images := branch.prompt.images)
                    and not self.cache.has_images(branch.prompt)
                ):
                    branch.features = branch.features or self.worker.features(branch.prompt)
                    if branch.features.pending:
                        encodings.append(Encoding(branch.features, images, branch.usage))
        if len({encoding.features for encoding in encodings}) > 1:
            schedule.starting |= {id(encoding.usage): encoding.usage for encoding in encodings}
            schedule.tiles -= self.worker.encode_together(encodings, schedule.tiles)

    def _schedule_job(self, job: Job, schedule: Schedule) -> None:
        """Feeds the job's due branches as far as the budget goes. Their last tokens go into one pass."""
        due = job.due(self.worker.capabilities)
        # A branch that can reuse the tokens which an earlier one reads starts only when those have been fed.
        firsts = {branch.prompt: branch for branch in reversed(due) if branch.scope}
        leaders = [branch for branch in due if firsts.get(branch.prompt, branch) is branch]
        if any(branch.prefilling or len(branch.tokens) > branch.cached + 1 for branch in due):
            # First come the prompts, as far as a cache could hold them.
            if not all(self._prefill(job, b, len(b.prompt.ids) - 1, schedule) for b in leaders):
                return
            if job in schedule.jobs and self.worker.capabilities.separate_prefill:
                return
            # Then each branch catches up, until only the tokens to be read are left.
            if not all(self._prefill(job, b, len(b.tokens) - b.rows, schedule) for b in leaders):
                return
        if not job.answering:
            rows = sum(branch.rows for branch in due)
            if rows > schedule.rows and schedule.rows < self.worker.capabilities.max_rows:
                return
            schedule.rows -= rows
        for branch in due:
            if not branch.id:
                self._start(job, branch, schedule)
            self._feed(job, branch, len(branch.tokens), schedule)
        schedule.ready.append(job)

    def _prefill(self, job: Job, branch: Branch, goal: int, schedule: Schedule) -> bool:
        """Brings the branch towards `goal` cached tokens, and returns whether it has got there."""
        if not branch.id and not (schedule.tokens > 0 and self._start(job, branch, schedule)):
            return False
        least = 0 if branch.cached else self.cache.shortest_first_span(branch)
        if branch.cached < goal and least <= goal and schedule.tokens > 0:
            end = max(least, min(goal, branch.cached + schedule.tokens))
            if self.worker.capabilities.whole_images:
                end = min(goal, branch.prompt.end_of_block(end))
            schedule.tokens -= end - branch.cached
            self._feed(job, branch, end, schedule)
        return branch.cached >= goal or least > goal

    def _start(self, job: Job, branch: Branch, schedule: Schedule) -> bool:
        """Finds what the branch can reuse. If it needs features that are pending, it must try again."""
        prompt, usage = branch.prompt, branch.usage
        schedule.starting[id(usage)] = usage
        parent = self.cache.start(branch, job.branches)
        if prompt.images and branch.cached <= (prompt.image_positions or [0])[-1]:
            branch.features = branch.features or self.worker.features(prompt)
            schedule.tiles -= self.worker.encode(branch.features, prompt, schedule.tiles, usage)
            if branch.features.pending:
                self.cache.release(branch)  # by the time they are ready, more of the prefix may be too
                return False
        inputs = {} if self.worker.capabilities.packs_branches else prompt.token_inputs
        if branch.features and not self.worker.capabilities.packs_branches and prompt.images:
            inputs = {**inputs, **prompt.images.inputs}
        positions = self.worker.positions(prompt)
        self._number(branch)
        self._new[branch] = NewBranch(
            branch.id, branch.cached, positions, parent.id if parent else None, inputs
        )
        usage.reused_tokens += (reused := min(branch.cached, len(prompt.ids)))
        usage.prefill_tokens += len(prompt.ids) - reused
        return True

    def _fork(self, child: Branch, parent: Branch) -> None:
        """A child whose parent has no KV starts as any other branch does."""
        if parent.id:
            self._number(child)
            self.cache.fork(child, parent)
            self.worker.fork(parent.id, child.id, parent.cached)
            child.cached, child.prefilling = parent.cached, parent.prefilling

    def _number(self, branch: Branch) -> None:
        branch.id = next(number for number in count(1) if number not in self._started)
        self._started[branch.id] = branch

    def _feed(self, job: Job, branch: Branch, end: int, schedule: Schedule) -> None:
        self.cache.extend(branch, end)
        schedule.starts.setdefault(branch, branch.cached)
        schedule.jobs[job] = branch.prefilling or schedule.jobs.get(job, False)
        if branch.prefilling:
            schedule.starting[id(branch.usage)] = branch.usage
        branch.cached = end

    def _recover(self, jobs: list[Job], error: Exception) -> None:
        """After a failed pass the KV may be half written. Jobs that shared it try again, each alone."""
        if len(jobs) == 1:
            jobs[0].fail(error)
        for job in jobs:
            job.isolated = True
        self._restart()
        self.worker.reset()

    def _release(self, branches: Iterable[Branch]) -> None:
        for branch in branches:
            self.cache.release(branch)
            if self._started.pop(branch.id, None):
                self.worker.release(branch.id)
            self._new.pop(branch, None)
            branch.id, branch.features, branch.prefilling, branch.draft = 0, None, True, []

    def _restart(self) -> None:
        """Replaces the KV cache, whatever state it is in, by an empty one within the budget."""
        if self.cache.slots > (self.worker.capabilities.slots or 0):
            self.worker.reset(shrink=True)
        self.cache = kv_cache_for(self.worker.capabilities)
        branches = [*self._started.values(), *(b for job in self.running for b in job.branches + job.dropped)]
        for branch in branches:
            branch.slots = []
        self._release(branches)
