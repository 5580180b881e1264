"""The fused runner: branches packed into one forward pass over a pool in which they share their prefix."""

import inspect
from bisect import bisect_left
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..errors import InputError, NotFiniteError
from ..ops.contract import Backend, Span
from ..prompts.prompt import Prompt
from .decoder import Decoder
from .executor import Executor
from .families import FAMILIES
from .pool import SlotPool
from .program import Chunk
from .runner import Branch, Output, Stage, nearest, preparing
from .shell import Features, Shell
from .storage import Storage

CHUNK_TOKENS = 2048
"""Longer prefills are cut, which bounds their activations."""
_MOST_IDLE = 1 << 17


@dataclass
class _Seat:
    """What the runner holds for an admitted branch."""

    reserved: int
    row: int
    keys: list[Hashable] = field(default_factory=list)
    positions: list[list[int]] = field(default_factory=list)
    features: Features | None = None
    slots: list[int] = field(default_factory=list)


class FusedRunner:
    name = "fused"
    packs = True

    def __init__(self, shell: Shell, decoder: Decoder, backend: Backend, cache_bytes: int) -> None:
        self._shell, self._decoder, self._backend = shell, decoder, backend
        self._deepstack = FAMILIES[shell.model.config.model_type].deepstack
        self._image_arguments = set(inspect.signature(shell.inner.get_image_features).parameters)
        self._storage = Storage(decoder)
        self._executor: Executor | None = None
        self._budget = cache_bytes // self._storage.slot_bytes
        self.reset()

    def reset(self) -> None:
        self._seats: dict[Branch, _Seat] = {}
        self.pool = SlotPool()
        # Sound tensors are kept, since a traceback may hold them and new ones would come on top.
        if self._executor and self._storage.slots <= 1 + self._budget:
            self.pool.grow(self._storage.slots - 1)
            self._executor.prefills.clear()
        else:
            self._storage, self._executor = Storage(self._decoder), None

    def clear(self) -> None:
        self.pool.clear()
        self._shell.clear()

    def admit(self, branches: Sequence[Branch]) -> bool:
        # One more than its own tokens: a branch computes its last prompt token even where it is shared.
        needs = [len(b.prompt.ids) + b.room + 1 - nearest(branches, at)[1] for at, b in enumerate(branches)]
        if self._seats and self._reserved() + sum(needs) > self._budget:
            return False
        taken = {seat.row for seat in self._seats.values()}
        rows = (row for row in count(1) if row not in taken)
        self._seats.update(
            {branch: _Seat(need, next(rows)) for branch, need in zip(branches, needs, strict=True)}
        )
        return True

    def release(self, branches: Sequence[Branch]) -> None:
        for branch in branches:
            self.pool.release(self._seats.pop(branch).slots)
        if not self._seats and self.pool.capacity > self._budget:
            self.reset()

    def extend(self, branches: Sequence[Branch], stage: Stage) -> Output:
        if new := [branch for branch in branches if not branch.cached]:
            for branch in new:
                with preparing(branch):
                    self._prepare(branch)
            self._make_room()
            self._start(new)
        assert self._executor
        output = self._executor.run(list(self._pack(branches)), stage)
        for branch in branches:
            branch.cached = len(branch.tokens)
        return output

    def _reserved(self) -> int:
        return sum(seat.reserved for seat in self._seats.values())

    def _prepare(self, branch: Branch) -> None:
        """Everything that can fail for one branch alone."""
        seat, prompt = self._seats[branch], branch.prompt
        seat.keys = list(prompt.ids)
        if prompt.images and prompt.image_positions:
            # The index is a trie, so keying the first image token keys all that follows.
            seat.keys[prompt.image_positions[0]] = (prompt.images.key, *sorted(prompt.token_inputs))
            if len(self.pool.match(seat.keys)) <= prompt.image_positions[-1]:
                self._features(branch)
        positions = self._shell.positions(prompt).view(-1, len(prompt.ids))[-self._decoder.position_axes :]
        seat.positions = [
            [*axis, *range(axis[-1] + 1, axis[-1] + 1 + branch.room)] for axis in positions.tolist()
        ]

    def _features(self, branch: Branch) -> Tensor:
        seat = self._seats[branch]
        seat.features = seat.features or self._shell.features(branch, lambda: self._encode(branch.prompt))
        features: Tensor = seat.features.value
        if features.shape[1] != len(branch.prompt.image_positions):
            raise InputError(
                f"the prompt has {len(branch.prompt.image_positions)} image tokens, but its images make "
                f"{features.shape[1]}; build input_ids and pixel_values in one call of the processor"
            )
        return features

    def _encode(self, prompt: Prompt) -> Tensor:
        """[1 + DeepStack layers, image tokens, hidden]"""
        assert prompt.images
        inputs = {
            name: value for name, value in prompt.images.inputs.items() if name in self._image_arguments
        }
        output = self._shell.inner.get_image_features(**self._shell.placed(inputs), return_dict=True)
        levels = [output.pooler_output, *(output.deepstack_features if self._deepstack else ())]
        joined = [torch.cat([part.flatten(0, -2) for part in tree_leaves(level)]) for level in levels]
        features = torch.stack(joined).to(self._decoder.embedding)
        if not features.isfinite().all():  # before they can reach a prefix that another request shares
            raise NotFiniteError("image features")
        return features

    def _make_room(self) -> None:
        """Grows the pool for what is reserved and, within the budget, so as to keep idle prefixes."""
        reserved, capacity = self._reserved(), self.pool.capacity
        wanted = max(reserved, min(reserved + self.pool.idle, self._budget, _MOST_IDLE))
        if wanted > capacity:
            capacity = max(wanted, min(max(2 * capacity, 1024), self._budget))
        rows = 1 + max(seat.row for seat in self._seats.values())
        longest = max(len(branch.prompt.ids) + branch.room for branch in self._seats)
        if not self._storage.fits(1 + capacity, rows, longest):
            self._executor = None
            self._storage.grow(1 + capacity, rows, longest)
            self._executor = Executor(self._decoder, self._backend, self._storage)
            self.pool.grow(capacity)

    def _start(self, branches: Sequence[Branch]) -> None:
        slots: list[int] = []
        positions: list[list[int]] = [[] for _ in range(self._decoder.position_axes)]
        for branch in branches:
            seat = self._seats[branch]
            seat.slots, branch.cached = self.pool.claim(seat.keys, branch.room)
            row = self._storage.table[seat.row, : len(seat.slots)]
            row.copy_(torch.tensor(seat.slots, dtype=torch.int32), non_blocking=True)
            slots += seat.slots[branch.cached :]
            for packed, axis in zip(positions, seat.positions, strict=True):
                packed += axis[branch.cached :]
            branch.usage.reused_tokens += branch.cached
            branch.usage.prefill_tokens += len(branch.prompt.ids) - branch.cached
        self._storage.place(slots, positions)

    def _pack(self, branches: Sequence[Branch]) -> Iterator[Chunk]:
        """In order, so that a shared prefix is never computed after a branch that reads it."""
        chunk, counted = Chunk(), set[int]()
        for branch in branches:
            start = branch.cached
            while start < len(branch.tokens):
                if len(chunk.tokens) == CHUNK_TOKENS:
                    yield chunk
                    chunk, counted = Chunk(), set()
                end = min(len(branch.tokens), start + CHUNK_TOKENS - len(chunk.tokens))
                self._add(chunk, branch, start, end)
                branch.usage.forward_passes += id(branch.usage) not in counted
                counted.add(id(branch.usage))
                start = end
            chunk.ends.append(len(chunk.tokens) - 1)
        yield chunk

    def _add(self, chunk: Chunk, branch: Branch, start: int, end: int) -> None:
        seat, pictured = self._seats[branch], branch.prompt.image_positions
        first, last = bisect_left(pictured, start), bisect_left(pictured, end)
        if first < last:
            chunk.pictured += [len(chunk.tokens) + at - start for at in pictured[first:last]]
            chunk.features.append(self._features(branch)[:, first:last])
        chunk.tokens += branch.tokens[start:end]
        chunk.spans.append(Span(seat.row, start, end - start))
        chunk.slots += seat.slots[start:end]
