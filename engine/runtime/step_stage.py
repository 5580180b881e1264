"""The fused step on static buffers, as the stage that follows a forward pass."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from ..lru import LRU
from ..ops.contract import Backend, Launch, bucket
from ..rules import Decision, Extent, Hesitation, Row, Rules
from ..workers.forward_batch import Output


class StepStage:
    """Decides each row of its rules. It reads nothing on the host, so a CUDA graph can hold it."""

    def __init__(self, backend: Backend, rules: Rules, scores: Tensor | None, mains: Tensor | None) -> None:
        self._backend, self.rules, self.scores, self._mains = backend, rules, scores, mains
        self._fresh = None if mains is None else mains.new_empty(len(mains), 1, dtype=torch.bool)
        self.record = rules.table.new_empty(rules.extent.rows, len(Decision._fields))

    def restore(self, saved: Mapping[int, Tensor]) -> None:
        """Makes these rows of the main logits those of an earlier pass, as probes need."""
        assert self._mains is not None and self._fresh is not None
        fresh = torch.tensor([[row not in saved] for row in range(len(self._fresh))])
        self._fresh.copy_(fresh, non_blocking=True)
        for row, logits in saved.items():
            self._mains[row] = logits

    def bind(self, output: Output) -> Launch:
        logits, lens = output.logits, output.lens if self.rules.extent.layers else None
        if self._mains is None or self._fresh is None:
            return self._backend.step(logits, logits, self.rules, lens, self.scores, self.record)
        mains, fresh = self._mains[: len(logits)], self._fresh[: len(logits)]
        step = self._backend.step(mains, logits, self.rules, lens, self.scores, self.record)

        def launch() -> None:
            torch.where(fresh, logits.float(), mains, out=mains)
            step()

        return launch


class StepStages:
    """Hands out the same stage for rules of the same sizes, so that a worker can keep its binding."""

    def __init__(self, backend: Backend, device: torch.device, vocabulary: int) -> None:
        self._backend, self._device, self._vocabulary = backend, device, vocabulary
        self._stages: LRU[StepStage] = LRU(256)
        self._buffers: dict[tuple[str, int], Tensor] = {}

    def load(
        self, rows: Sequence[Row], logit_rows: int, dense: bool, saved: Mapping[int, Tensor]
    ) -> StepStage:
        """Returns a stage with these rules. `dense` asks for the scores, and `saved` is for `restore`."""
        rows = [*rows, *[Row(0)] * (bucket(len(rows), self._backend) - len(rows))]
        restored = bucket(logit_rows, self._backend) if saved else 0
        key = (Extent.of(rows), dense, restored)
        if stage := self._stages.get(key):
            stage.rules.load(rows)
        else:
            scores = self._buffer("scores", len(rows)) if dense else None
            mains = self._buffer("mains", restored) if saved else None
            stage = self._stages.put(key, StepStage(self._backend, Rules(rows, self._device), scores, mains))
        if saved:
            stage.restore(saved)
        return stage

    def _buffer(self, use: str, rows: int) -> Tensor:
        """Stages never run at once, so those of like size share memory."""
        key = (use, 1 << (rows - 1).bit_length())
        if key not in self._buffers:
            self._buffers[key] = torch.empty(
                key[1], self._vocabulary, dtype=torch.float32, device=self._device
            )
        return self._buffers[key][:rows]


@lru_cache(maxsize=64)
def trigger_for_lens(trigger: Hesitation, layers: tuple[int, ...]) -> Hesitation:
    """Returns the trigger for a lens that holds only these of the decoder's layers."""
    return replace(trigger, layers=tuple(map(layers.index, trigger.layers)))
