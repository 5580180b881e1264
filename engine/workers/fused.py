"""The fused worker: branches packed into one forward pass, over KV storage in which they share prefixes."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch

from ..errors import InputError
from ..ops import contract
from ..ops.contract import STATIC_TOKENS, Backend
from ..prompts.prompt import Prompt
from .decoder import Decoder
from .edited_launches import EditedSpan
from .executor import Executor
from .families import FAMILIES
from .feature_cache import FeatureCache
from .forward_batch import Features, ForwardBatch, NewBranch, Output, Span
from .kv_storage import KVStorage
from .model_view import ModelView
from .program import Packed
from .tile_runner import TileRunner
from .vision import encoder_for
from .worker import Budget, Capabilities, Drafting, Encoding, Stage, Usage, max_rows

# Running answers pause for two or three tiles of a photograph, which has 13 to 17. With none waiting, the
# budget only bounds the activations.
CPU_BUDGETS = Budget(tokens=2048, tiles=17), Budget(tokens=256, tiles=2)
GPU_BUDGETS = Budget(tokens=2048, tiles=64), Budget(tokens=2048, tiles=3)
_DRAFTING_TOKENS = 16
"""The most in a pass with drafts. On a GPU, it is the smallest tile of the tensor cores."""


class FusedWorker:
    name = "fused"

    def __init__(
        self, view: ModelView, decoder: Decoder, backend: Backend, images: FeatureCache, kv_bytes: int
    ) -> None:
        if decoder.has_experts:
            # Their module waits for the device, rounds by the size of the pass, and reads more per token.
            backend = replace(backend, graphs=False, invariant=None, invariant_tokens=0, token_cost=0.5)
        self._view, self._decoder, self._backend, self._images = view, decoder, backend, images
        self._together = backend.tower.tiles_together if backend.tower else None
        self._storage = KVStorage(decoder)
        self._executor: Executor | None = None
        self._branches: dict[int, NewBranch] = {}
        self._mapped: dict[int, int] = {}
        """For each branch, how many of its slots the storage's table lists."""
        rounds = decoder.head.weight.dtype != torch.float32
        self._invariant = rounds and backend.invariant is not None
        self.capabilities = Capabilities(
            *(CPU_BUDGETS if view.device.type == "cpu" else GPU_BUDGETS),
            max_rows(len(decoder.head.weight)),
            slots=kv_bytes // self._storage.slot_bytes,
            separate_prefill=rounds and not self._invariant,
            batches_tiles=self._together is None,
            whole_images=decoder.bidirectional,
            drafting=Drafting(
                backend.invariant_tokens or _DRAFTING_TOKENS,
                # The shorter the read of the weights, the more a token's arithmetic shows beside it.
                backend.token_cost * 2 / decoder.head.weight.itemsize,
                any_size=not rounds,
                invariant=bool(backend.invariant_tokens),
            ),
        )

    @cached_property
    def _tiles(self) -> TileRunner:
        encoder = encoder_for(self._view, FAMILIES[self._view.family].deepstack)
        return TileRunner(encoder, self._images, self._decoder.embedding, self._together)

    def positions(self, prompt: Prompt) -> list[list[int]]:
        if self._decoder.bidirectional and prompt.end_of_block(len(prompt.ids) - 1) == len(prompt.ids):
            raise InputError("the prompt ends in the middle of an image; use the chat template")
        return self._view.positions(prompt)[-self._decoder.position_axes :]

    def features(self, prompt: Prompt) -> Features:
        return self._images.find(prompt)

    def encode(self, features: Features, prompt: Prompt, tiles: int, usage: Usage) -> int:
        taken = self._tiles.encode(features, prompt, tiles, usage) if features.pending else 0
        if not features.pending and features.value.shape[1] != len(prompt.image_positions):
            raise InputError(
                f"the prompt has {len(prompt.image_positions)} image tokens, but its images make "
                f"{features.value.shape[1]}; build input_ids and pixel_values in one call of the processor"
            )
        return taken

    def encode_together(self, encodings: Sequence[Encoding], tiles: int) -> int:
        return self._tiles.encode_together(encodings, tiles)

    def run(self, batch: ForwardBatch, stage: Stage | None) -> Output | None:
        for branch in batch.new:
            self._branches[branch.id], self._mapped[branch.id] = branch, 0
        if grown := [span for span in batch.spans if len(span.slots) > self._mapped[span.branch]]:
            self._map(grown, batch.slots)
        assert self._executor
        packed = _pack(batch.spans, self._decoder.bidirectional)
        return self._executor.run(packed, batch.layers, stage, self._invariant and batch.prefill)

    def fork(self, parent: int, child: int, cached: int) -> None:
        self._branches[child], self._mapped[child] = (
            self._branches[parent]._replace(id=child, cached=cached),
            0,
        )

    def release(self, branch: int) -> None:
        self._branches.pop(branch, None)

    def clear(self) -> None:
        self._images.clear()

    def reset(self, shrink: bool = False) -> None:
        self._branches.clear()
        # The storage is kept unless it failed to grow, since a traceback may still hold its memory.
        if self._executor and not shrink:
            self._executor.prefills.clear()
        else:
            self._storage, self._executor = KVStorage(self._decoder), None

    def _map(self, spans: Sequence[Span], highest_slot: int) -> None:
        """Lists the branches' new slots in the table, and works out the rotations of their positions."""
        size = (
            1 + highest_slot,
            1 + max(span.branch for span in spans),
            max(len(span.slots) for span in spans),
        )
        if not self._storage.fits(*size):
            self._executor = None
            self._storage.grow(*size)
            self._executor = Executor(self._decoder, self._backend, self._storage)
        slots: list[int] = []
        positions: list[list[int]] = [[] for _ in range(self._decoder.position_axes)]
        for span in spans:
            branch, start, end = self._branches[span.branch], self._mapped[span.branch], len(span.slots)
            row = self._storage.table[branch.id, start:end]
            row.copy_(torch.tensor(span.slots[start:], dtype=torch.int32), non_blocking=True)
            if span.edit:
                images = set(span.image_positions)
                is_image = torch.tensor([at in images for at in range(start, end)], dtype=torch.int32)
                self._storage.images[branch.id, start:end].copy_(is_image, non_blocking=True)
            self._mapped[branch.id] = end
            start = max(start, branch.cached)
            slots += span.slots[start:]
            for packed, axis in zip(positions, branch.positions_between(start, end), strict=True):
                packed += axis
        self._storage.place(slots, positions)


def _pack(spans: Sequence[Span], bidirectional: bool) -> Packed:
    packed = Packed()
    for span in spans:
        offset, end = len(packed.tokens) - span.start, span.start + len(span.tokens)
        first, last = bisect_left(span.image_positions, span.start), bisect_left(span.image_positions, end)
        if span.features and first < last:
            packed.image_positions += [offset + at for at in span.image_positions[first:last]]
            packed.features.append(span.features.value[:, first:last])
        packed.tokens += span.tokens
        for block in span.blocks if bidirectional else ():
            own = range(max(block.start, span.start), min(block.stop, end))
            packed.last |= {offset + at: own.stop - 1 for at in own}
        packed.slots += span.slots[span.start : end]
        packed.spans.append(contract.Span(span.branch, span.start, len(span.tokens)))
        packed.reads += range(offset + end - span.rows, offset + end)
        if span.edit:
            # In pieces, since torch holds all the scores of one at a time.
            for start in range(end - span.edited, end, STATIC_TOKENS):
                piece = contract.Span(span.branch, start, min(STATIC_TOKENS, end - start))
                packed.edited.append(
                    EditedSpan(offset + start, piece, span.edit, start - span.edit_start + 1)
                )
    for at in packed.image_positions:  # The placeholder need not have an embedding.
        packed.tokens[at] = 0
    return packed
