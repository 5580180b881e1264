"""The scheduler without a model: seeded arrivals, cancellations and faults under a tight budget.

The stand-in worker keeps, for each token, the whole prefix behind it. So a slot that is read unwritten,
evicted in use or shared by mistake gives a wrong prefix.
"""

import pickle
import random
from collections import Counter
from concurrent.futures import CancelledError
from types import SimpleNamespace

import pytest

from contrafuse.prompts.prompt import Prompt
from contrafuse.runtime import kv_cache
from contrafuse.runtime.job import Branch, Job
from contrafuse.runtime.scheduler import Scheduler
from contrafuse.workers.forward_batch import Features, Output
from contrafuse.workers.worker import Budget, Capabilities, Usage

IMAGE, POISON = 0, 99
IMAGES = [SimpleNamespace(key=bytes([n]), tiles=n, inputs={}) for n in (1, 2, 7)]
BROKEN = SimpleNamespace(key=b"broken", tiles=3, inputs={})


class Worker:
    def __init__(self, **capabilities):
        self.capabilities = Capabilities(Budget(24, 3), Budget(8, 1), max_rows=6, **capabilities)
        self.kv, self.branches, self.images, self.batches = {}, {}, {}, []

    def positions(self, prompt):
        return [list(range(len(prompt.ids)))]

    def features(self, prompt):
        return self.images.setdefault(prompt.images.key, Features())

    def encode(self, features, prompt, tiles, usage):
        if prompt.images is BROKEN:
            raise ValueError("bad pixels")
        taken = min(tiles, prompt.images.tiles - len(features.tiles))
        features.tiles = dict.fromkeys(range(len(features.tiles) + taken))
        features.value, features.pending = prompt.images.key, len(features.tiles) < prompt.images.tiles
        return taken

    def run(self, batch, stage):
        batch = pickle.loads(pickle.dumps(batch))
        self.batches.append(batch)
        for new in batch.new:
            assert new.id not in self.branches
            self.branches[new.id] = SimpleNamespace(new=new, length=new.cached, prefix=(), checkpoints={})
        rows = []
        for span in batch.spans:
            branch = self.branches[span.branch]
            assert span.start == branch.length and not (span.features and span.features.pending)
            if self.capabilities.packs_branches:
                assert 0 < min(span.slots) <= max(span.slots) <= batch.slots
                branch.prefix = self.kv[span.slots[span.start - 1]] if span.start else ()
                assert all(self.kv[span.slots[at]] == branch.prefix[: at + 1] for at in range(span.start))
            elif span.start and not branch.prefix:
                branch.prefix = self.branches[branch.new.parent].checkpoints[span.start]
            for at, token in enumerate(span.tokens, span.start):
                if token == POISON:
                    raise MemoryError
                branch.prefix += (span.features.value if at in span.image_positions else token,)
                if self.capabilities.packs_branches:
                    self.kv[span.slots[at]] = branch.prefix
                rows += [branch.prefix] * (at >= span.start + len(span.tokens) - span.rows)
            branch.length = len(branch.prefix)
            if span.checkpoint:
                branch.checkpoints[branch.length] = branch.prefix
        return Output(rows, None, ()) if rows else None

    def release(self, branch):
        self.branches.pop(branch, None)

    def clear(self):
        self.images.clear()

    def reset(self, shrink=False):
        self.branches.clear()
        self.kv.clear()


class Counting(Job):
    """Its first branch is read at every step, and the others when a coin says so."""

    def __init__(self, rng, prompts, steps, max_new=None, fails_at=None):
        usage = Usage()
        super().__init__([Branch(p, list(p.ids), len(p.ids) + (max_new or steps), usage) for p in prompts], 0)
        self.rng, self.left, self.fails_at, self.wanted = rng, steps, fails_at, self.branches[:1]

    def due(self, worker):
        return self.wanted

    def update(self, output):
        for branch in self.wanted:
            images = branch.prompt.image_positions
            tokens = (branch.prompt.images.key if at in images else t for at, t in enumerate(branch.tokens))
            assert output.logits[branch.row] == tuple(tokens)
        if self.left == self.fails_at:
            raise KeyError("the caller's own fault")
        token = self.rng.randint(1, 3)
        for branch in self.branches:
            branch.tokens.append(token)
        self.wanted = [b for at, b in enumerate(self.branches) if not at or self.rng.random() < 0.3]
        self.left -= 1
        self.answering, self.finished = True, not self.left

    def result(self):
        return None


def scheduler_for(max_batch=5, **capabilities):
    return Scheduler(
        Worker(**capabilities), SimpleNamespace(prepare=lambda jobs, batch: None, constrains=False), max_batch
    )


def text(*ids):
    return Prompt(ids, IMAGE)


def random_job(rng):
    """Returns a job, and the error that it should end with if nobody cancels it."""
    fault = rng.choice([None] * 9 + [ValueError, MemoryError, KeyError])
    images = BROKEN if fault is ValueError else rng.choice([None, *IMAGES])
    start = (1, *[IMAGE] * (2 * images.tiles if images else 0))
    prompts = []
    for _ in range(rng.randint(1, 3)):
        words = [rng.randint(1, 2) for _ in range(rng.choice([0, 1, 3, 30]))] + [POISON] * (
            fault is MemoryError
        )
        prompts.append(Prompt((*start, *words), IMAGE, images))
    steps = rng.choice([1, 3, 25])
    return Counting(rng, prompts, steps, fails_at=rng.randint(1, steps) if fault is KeyError else None), fault


WORKERS = {
    "tight": {"slots": 90},
    "no memory": {"slots": 0},
    "separate prefill": {"slots": 150, "separate_prefill": True},
    "forked": {"max_branches": 6},
    "not causal": {"max_branches": 6, "causal": False},
}


@pytest.mark.parametrize("kind", WORKERS)
@pytest.mark.parametrize("seed", range(12))
def test_no_slot_leaks_no_job_starves_and_each_ends_once(kind, seed, monkeypatch):
    monkeypatch.setattr(kv_cache, "BLOCK", 2)
    rng, scheduler = random.Random(seed), scheduler_for(**WORKERS[kind])
    fates, ended, oldest_for = {}, Counter(), Counter()
    for step in range(20_000):
        if step < 150 and rng.random() < 0.4:
            job, fates[job] = random_job(rng)
            scheduler.add(job)
        live = [job for job in fates if not job.done]
        if live and rng.random() < 0.03:
            scheduler.abort(job := rng.choice(live))
            fates[job] = CancelledError
            ended.update(scheduler.retire())
            assert job.done and not any(branch.slots or branch.id for branch in job.dropped)
        elif rng.random() < 0.01:
            scheduler.clear()
        ended.update(scheduler.step())

        oldest_for.update(live[:1])
        assert len(scheduler.running) <= 5
        if scheduler.worker.capabilities.packs_branches:
            held = {slot for job in scheduler.running for branch in job.branches for slot in branch.slots}
            assert scheduler.cache.pool.in_use == len(held)
        if step >= 150 and not live:
            break
    assert ended == dict.fromkeys(fates, 1) and not scheduler.worker.branches
    assert {job: job.error and type(job.error) for job in fates} == fates
    assert max(oldest_for.values()) < 150  # the longest job takes about 60 passes alone


def test_a_long_prompt_goes_in_pieces_between_the_steps_of_a_running_answer():
    rng, scheduler = random.Random(0), scheduler_for(slots=1000)
    scheduler.add(running := Counting(rng, [text(1, 2)], 40))
    scheduler.step()
    scheduler.add(arriving := Counting(rng, [Prompt((1, *[IMAGE] * 14, *[2] * 60), IMAGE, IMAGES[2])], 1))
    passes = 0
    while not arriving.done:
        scheduler.step()
        passes += 1
        assert running.left == 39 - passes
    assert passes == 6 + 10  # a tile in each of seven, and eight tokens in each from the last of those on
    assert max(sum(len(span.tokens) for span in batch.spans) for batch in scheduler.worker.batches) <= 8 + 2


def test_a_generous_limit_makes_nobody_wait():
    rng, scheduler = random.Random(0), scheduler_for(slots=700)
    for first in range(1, 6):
        scheduler.add(Counting(rng, [text(first, 2)], 3, max_new=100_000))
    assert [len(scheduler.step()) for _ in range(3)] == [0, 0, 5]


def test_jobs_that_outgrow_the_cache_are_preempted_youngest_first(monkeypatch):
    monkeypatch.setattr(kv_cache, "BLOCK", 2)
    rng, scheduler = random.Random(0), scheduler_for(slots=60)
    jobs = [Counting(rng, [text(first, 2)], 40) for first in (1, 2, 3)]
    for job in jobs:
        scheduler.add(job)
    ended, widths = [], []
    while len(ended) < 3:
        ended += scheduler.step()
        widths.append(len(scheduler.running))
        assert scheduler.cache.slots <= 60
    assert ended == jobs and not any(job.error for job in jobs)
    assert list(dict.fromkeys(widths)) == [3, 2, 1, 0]
