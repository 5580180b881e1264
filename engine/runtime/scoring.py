"""The fused step on static buffers, as the stage that follows a forward pass."""

from collections.abc import Container, Sequence

import torch
from torch import Tensor

from ..lru import LRU
from ..ops.contract import Backend, Launch, bucket
from ..rules import Decision, Extent, Hesitation, Row, Rules
from ..workers.runner import Output


class StepStage:
    def __init__(
        self,
        backend: Backend,
        rules: Rules,
        first_layer: int | None,
        held: Tensor | None,
        scores: Tensor | None,
    ) -> None:
        self._backend, self.rules, self.first_layer = backend, rules, first_layer
        self.watched: Container[int] = ()
        self.held = held
        """For a catch-up pass: the main logits, which the pass before it computed."""
        self.scores = scores
        self.record = rules.table.new_empty(rules.extent.rows, len(Decision._fields))

    def bind(self, output: Output) -> Launch:
        main = output.logits if self.held is None else self.held
        lens = None if self.first_layer is None else output.lens
        return self._backend.step(main, output.logits, self.rules, lens, self.scores, self.record)


class Scorer:
    """Hands out the same stage for rows of the same sizes, so that runners can keep its binding."""

    def __init__(self, backend: Backend, device: torch.device, vocabulary: int) -> None:
        self._backend, self.device, self._vocabulary = backend, device, vocabulary
        self._stages: LRU[StepStage] = LRU(256)
        self._buffers: dict[tuple[str, int], Tensor] = {}

    def stage(self, rows: Sequence[Row], dense: bool, mains: Sequence[Tensor] = ()) -> StepStage:
        """`dense` asks for the scores. `mains`, if given, are the main logits that the rows name."""
        rows = [*rows, *[Row(0)] * (bucket(len(rows), self._backend) - len(rows))]
        lenses = {row.main: row.trigger.layers[0] for row in rows if isinstance(row.trigger, Hesitation)}
        first_layer = min(lenses.values(), default=None)
        key = (Extent.of(rows), first_layer, dense, bool(mains))
        if stage := self._stages.get(key):
            stage.rules.load(rows)
        else:
            held = self._buffer("held", len(rows)) if mains else None
            scores = self._buffer("scores", len(rows)) if dense else None
            stage = StepStage(self._backend, Rules(rows, self.device), first_layer, held, scores)
            self._stages.put(key, stage)
        stage.watched = lenses
        if stage.held is not None:
            for kept, main in zip(stage.held, mains, strict=False):
                kept.copy_(main)
        return stage

    def _buffer(self, use: str, rows: int) -> Tensor:
        """Stages never run at once, so those of like size share memory."""
        key = (use, 1 << (rows - 1).bit_length())
        if key not in self._buffers:
            self._buffers[key] = torch.empty(
                key[1], self._vocabulary, dtype=torch.float32, device=self.device
            )
        return self._buffers[key][:rows]
