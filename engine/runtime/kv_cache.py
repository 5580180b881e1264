"""The scheduler's account of the KV cache: what a branch can reuse, and whether a job fits."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from ..prompts.prompt import Prompt
from ..workers.worker import Capabilities
from .job import Branch, Job
from .pool import SlotPool

BLOCK = 64
"""A branch gets slots for this many tokens at a time, so it holds few that it may never use."""


class CacheUse(NamedTuple):
    """The KV cache, in tokens."""

    in_use: int = 0
    kept: int = 0
    """Of prompts that no request holds now, and that a later one may reuse."""
    budget: int = 0


class PagedCache:
    """For a worker with KV slots. A branch reuses the longest prefix that any request has computed."""

    def __init__(self, slots: int) -> None:
        self.pool = SlotPool(slots)
        self._keys: dict[Branch, list[Hashable]] = {}

    @property
    def slots(self) -> int:
        return self.pool.capacity

    @property
    def use(self) -> CacheUse:
        return CacheUse(self.pool.in_use, self.pool.idle, self.pool.budget)

    def fits(self, jobs: Iterable[Job]) -> bool:
        """Counts the tokens that the jobs have now, in lazy branches too, and no future ones."""
        return sum(_slots_needed(job.branches) for job in jobs) <= self.pool.budget

    def start(self, branch: Branch, siblings: Sequence[Branch]) -> Branch | None:
        """Sets `cached`. Another request's last prompt token is never reused, since it may need logits."""
        keys = self._keys[branch] = _prefix_keys(branch.prompt)
        reusable = len(keys) - 1
        if branch.scope:
            keys[reusable:] = [(branch.scope, token) for token in branch.tokens[reusable:]]
            reusable = len(keys) - branch.rows
        elif branch.edit:  # its KV differs from the last prompt token on
            keys[-1] = object()
        branch.slots = self.pool.match(keys[:reusable])
        branch.cached = len(branch.slots)
        self.pool.retain(branch.slots)
        return None

    def has_images(self, prompt: Prompt) -> bool:
        """Returns whether the KV of all the prompt's image tokens is there to be reused."""
        return len(self.pool.match(_prefix_keys(prompt)[:-1])) > (prompt.image_positions or [0])[-1]

    def fork(self, child: Branch, parent: Branch) -> None:
        child.slots, self._keys[child] = parent.slots[: parent.cached], self._keys[parent]
        self.pool.retain(child.slots)

    def shortest_first_span(self, branch: Branch) -> int:
        """Returns the fewest tokens that the branch's first pass must take."""
        return 0

    def extend(self, branch: Branch, end: int) -> None:
        """Gives the branch slots for its first `end` tokens, which the next pass will fill."""
        if end > len(branch.slots):
            branch.slots = branch.slots + self.pool.allocate(_padded(branch) - len(branch.slots))
        if branch.cached < len(keys := self._keys[branch]):
            self.pool.index(keys, branch.slots, branch.cached, min(end, len(keys)))

    def cuts(self, branch: Branch, start: int) -> dict[int, bool]:
        """Returns where a span from `start` must be cut, and whether the cache is to be copied there."""
        return {}

    def release(self, branch: Branch) -> None:
        self.pool.release(branch.slots)
        branch.slots, branch.cached = [], 0
        self._keys.pop(branch, None)


class ForkedCache:
    """For a worker that keeps a cache for each branch. A branch starts from a copy of a sibling's."""

    slots = 0
    use = CacheUse()

    def __init__(self, worker: Capabilities) -> None:
        self._worker = worker
        self._checkpoints: dict[Branch, set[int]] = {}

    def fits(self, jobs: Iterable[Job]) -> bool:
        return sum(len(job.branches) for job in jobs) <= self._worker.max_branches

    def start(self, branch: Branch, siblings: Sequence[Branch]) -> Branch | None:
        """Sets `cached`, and returns the sibling whose cache the branch starts from."""
        forks = {other: self._fork(branch, other) for other in siblings if other is not branch}
        usable = (o for o, at in forks.items() if at in self._checkpoints.get(o, ()) and at <= o.cached)
        parent = max(usable, key=forks.__getitem__, default=None)
        branch.cached = forks[parent] if parent else 0
        self._checkpoints[branch] = {at for other, at in forks.items() if not other.id and at > branch.cached}
        return parent

    def has_images(self, prompt: Prompt) -> bool:
        return False

    def fork(self, child: Branch, parent: Branch) -> None:
        self._checkpoints[child] = set()

    def shortest_first_span(self, branch: Branch) -> int:
        """A model takes all its images in its first pass, and some attend both ways within one."""
        prompt = branch.prompt
        if not self._worker.causal or (prompt.images and not prompt.image_positions):
            return len(prompt.ids)
        return prompt.image_positions[-1] + 1 if prompt.images else 0

    def extend(self, branch: Branch, end: int) -> None:
        """Does nothing, since the worker's caches grow by themselves."""

    def cuts(self, branch: Branch, start: int) -> dict[int, bool]:
        prompt, length = branch.prompt, len(branch.prompt.ids)
        cuts: dict[int, bool] = {}
        if not self._worker.causal:
            cuts = dict.fromkeys(range(max(start, length), branch.cached), False)
        elif not start and prompt.image_token in branch.tokens[length:]:
            cuts[length] = False  # beside the pixels, a generated image token would be taken for an image's
        return cuts | dict.fromkeys(self._checkpoints[branch], True)

    def release(self, branch: Branch) -> None:
        branch.cached = 0
        self._checkpoints.pop(branch, None)

    def _fork(self, branch: Branch, other: Branch) -> int:
        """Returns how many leading tokens either of the two could take from the other."""
        one, two = branch.prompt, other.prompt
        shared = min(one.common_prefix(two), len(one.ids) - 1, len(two.ids) - 1)
        # What follows a fork attends under an explicit mask, which a short prefix does not pay for.
        least = max(
            self.shortest_first_span(branch),
            self.shortest_first_span(other),
            max(len(one.ids), len(two.ids)) // 8,
        )
        return shared if shared >= least else 0


def kv_cache_for(worker: Capabilities) -> PagedCache | ForkedCache:
    return ForkedCache(worker) if worker.slots is None else PagedCache(worker.slots)


def _prefix_keys(prompt: Prompt) -> list[Hashable]:
    keys = list[Hashable](prompt.ids)
    if prompt.images and prompt.image_positions:
        # The index is a trie, so keying the first image token keys all that follows.
        count = len(prompt.image_positions)
        keys[prompt.image_positions[0]] = (prompt.images.key, count, *sorted(prompt.token_inputs))
    return keys


def _padded(branch: Branch) -> int:
    return min((len(branch.tokens) // BLOCK + 2) * BLOCK, branch.max_length)


def _slots_needed(branches: Sequence[Branch]) -> int:
    total = 0
    for at, branch in enumerate(branches):
        if branch.shared_tokens is None:
            earlier = (branch.prompt.common_prefix(other.prompt) for other in branches[max(at - 8, 0) : at])
            branch.shared_tokens = min(max(earlier, default=0), len(branch.prompt.ids) - 1)
        total += _padded(branch) - branch.shared_tokens
    return total
