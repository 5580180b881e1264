"""The fused decoder, written once over the ops and bound to buffers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..ops.contract import Attention, Backend, Launch, Packing, Span, bucket
from .decoder import Decoder
from .edited_launches import EditedLaunches, EditedSpan
from .forward_batch import Output
from .kv_storage import KVStorage
from .worker import Stage


@dataclass
class Packed:
    """The tokens of one forward pass, side by side, on the host."""

    tokens: list[int] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    reads: list[int] = field(default_factory=list)
    """Where the tokens stand that get a row of logits."""
    image_positions: list[int] = field(default_factory=list)
    features: list[Tensor] = field(default_factory=list)
    """The image tokens' features, in runs of [1 + DeepStack layers, tokens, hidden]."""
    edited: list[EditedSpan] = field(default_factory=list)

    @property
    def capturable(self) -> bool:
        """Whether the pass needs neither image features nor a caller's bias function."""
        return not self.features and all(one.edit.bias is None for one in self.edited)


class Buffers(NamedTuple):
    """Activations for some number of tokens. Smaller passes use the first rows."""

    stream: Tensor
    qkv: Tensor
    mixed: Tensor
    gated: Tensor
    cos: Tensor
    sin: Tensor

    @classmethod
    def allocate(cls, decoder: Decoder, tokens: int) -> "Buffers":
        layer, like = decoder.layers[0], decoder.embedding
        return cls(
            like.new_empty(tokens, like.shape[1], dtype=torch.float32),
            like.new_empty(tokens, sum(len(linear.weight) for linear in layer.qkv)),
            like.new_empty(tokens, len(layer.qkv[0].weight)),
            like.new_empty(tokens, len(layer.gate.weight)),
            *(like.new_empty(tokens, decoder.head_dim // 2, dtype=torch.float32) for _ in range(2)),
        )

    def first(self, tokens: int) -> "Buffers":
        return Buffers(*(buffer[:tokens] for buffer in self))


class Program:
    """Every layer, for a fixed number of tokens. Fewer tokens are padded."""

    def __init__(self, decoder: Decoder, backend: Backend, storage: KVStorage, buffers: Buffers) -> None:
        self._decoder, self._stream = decoder, buffers.stream
        stream, qkv, mixed, gated, cos, sin = buffers
        # One tensor, so that a pass costs one upload. Its rows are padded to keep them 16-byte aligned.
        self._indices = storage.table.new_zeros(5, -(-len(stream) // 4) * 4)
        self._tokens, self._slots, rows, indices, self._reads = self._indices[:, : len(stream)]
        self._rotations = list(zip(storage.rotations, (cos, sin), strict=True))
        self._packing = packing = Packing(storage.table, rows, indices, cos, sin, [])
        attentions = [
            Attention(keys, values, layer.scale, layer.q_norm, layer.k_norm)
            for layer, keys, values in zip(decoder.layers, storage.keys, storage.values, strict=True)
        ]
        self._edited = EditedLaunches(backend, qkv, packing, attentions, storage.images, mixed)
        self._layers = [
            (
                backend.norm_project(stream, layer.attention_norm, layer.qkv, qkv),
                backend.attend(qkv, packing, attention, mixed),
                backend.project_add(mixed, layer.output, stream),
                backend.norm_gate(stream, layer.mlp_norm, layer.gate, layer.up, gated),
                backend.project_add(gated, layer.down, stream),
            )
            for layer, attention in zip(decoder.layers, attentions, strict=True)
        ]

    def load(self, packed: Packed) -> dict[int, Launch]:
        """Returns the launches that take the place of the attention in the layers that the pass edits."""
        rows = [span.row for span in packed.spans for _ in range(span.fresh)]
        indices = [span.cached + at for span in packed.spans for at in range(span.fresh)]
        width = self._indices.shape[1]
        lines = [packed.tokens, packed.slots, rows, indices, packed.reads]
        padded = torch.tensor([line + [0] * (width - len(line)) for line in lines], dtype=torch.int32)
        self._indices.copy_(padded, non_blocking=True)
        self._packing.spans = packed.spans
        return self._edited.load(packed.edited) if packed.edited else {}

    def run(
        self, taps: Mapping[int, Tensor], edited: Mapping[int, Launch], images: Packed | None = None
    ) -> None:
        """Leaves the output of each layer that `taps` names in its tensor, for the tokens that are read."""
        stream = self._stream
        stream.copy_(F.embedding(self._tokens, self._decoder.embedding))
        for by_slot, by_token in self._rotations:
            torch.index_select(by_slot, 0, self._slots, out=by_token)
        deepstack: list[Tensor] = []
        if images:
            where = torch.tensor(images.image_positions, device=stream.device)
            embeddings, *deepstack = torch.cat(images.features, dim=1)
            stream[where] = embeddings.float()
        reads = self._reads[: max((states.shape[0] for states in taps.values()), default=0)]
        for layer, (project, attend, add_attention, gate, add_mlp) in enumerate(self._layers):
            project()
            edited.get(layer, attend)()
            add_attention()
            gate()
            add_mlp()
            if layer < len(deepstack):
                stream[where] += deepstack[layer]
            if layer in taps:
                torch.index_select(stream, 0, reads, out=taps[layer])


class Readout:
    """The head and the stage that follows it, for a fixed number of rows. `layers` ends with the last."""

    def __init__(
        self,
        decoder: Decoder,
        backend: Backend,
        layers: tuple[int, ...],
        states: Tensor,
        logits: Tensor,
        stage: Stage | None,
    ) -> None:
        self.taps = dict(zip(layers, states, strict=True))
        self.output = Output(
            logits,
            decoder.lens(states),
            layers,
            states,
            partial(_head, decoder, backend),
        )
        self._launches: list[Launch] = [
            backend.norm_project(states[-1], decoder.norm, [decoder.head], logits)
        ]
        if stage:
            self._launches.append(stage.bind(self.output))

    def run(self) -> None:
        for launch in self._launches:
            launch()


def _head(decoder: Decoder, backend: Backend, states: Tensor, norm: bool) -> Tensor:
    padded = F.pad(states, (0, 0, 0, bucket(len(states), backend) - len(states)))
    logits = padded.new_zeros(len(padded), len(decoder.head.weight))
    if norm:
        backend.norm_project(padded, decoder.norm, [decoder.head], logits)()
    else:
        backend.project_add(padded.to(decoder.head.dtype), decoder.head, logits)()
    return logits[: len(states)]
