"""The fused decoder, written once over the ops and bound to buffers."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..ops.contract import Attention, Backend, Launch, Linear, Norm, Packing, Span, bucket
from ..ops.torch_decoder import normalize
from .decoder import Decoder, GatedMLP, Layer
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
    last: dict[int, int] = field(default_factory=dict)
    """For each token that attends to later ones, the index of the last of those in its branch."""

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
    update: Tensor
    """A block's output on its way to a norm. It is all zeros between blocks."""
    rotations: Tensor

    @classmethod
    def allocate(cls, decoder: Decoder, tokens: int) -> "Buffers":
        layer, like = decoder.layers[0], decoder.embedding
        inner = max(
            (len(one.mlp.gate.weight) for one in decoder.layers if isinstance(one.mlp, GatedMLP)), default=0
        )
        return cls(
            like.new_empty(tokens, like.shape[1], dtype=torch.float32),
            like.new_empty(tokens, sum(len(linear.weight) for linear in layer.qkv)),
            like.new_empty(tokens, len(layer.qkv[0].weight)),
            like.new_empty(tokens, inner),
            like.new_empty(tokens, like.shape[1] if layer.post_norms[0] else 0, dtype=torch.float32),
            like.new_empty(len(decoder.ropes), 2, tokens, decoder.head_dim // 2, dtype=torch.float32),
        )

    def first(self, tokens: int) -> "Buffers":
        return Buffers._make([*(buffer[:tokens] for buffer in self[:-1]), self.rotations[:, :, :tokens]])


class Program:
    """Every layer, for a fixed number of tokens. Fewer tokens are padded."""

    def __init__(self, decoder: Decoder, backend: Backend, storage: KVStorage, buffers: Buffers) -> None:
        self._decoder, self._backend, self._buffers = decoder, backend, buffers
        stream, qkv, mixed, *_, rotations = buffers
        # One tensor, so that a pass costs one upload. Its rows are padded to keep them 16-byte aligned.
        self._indices = storage.table.new_zeros(5 + decoder.bidirectional, -(-len(stream) // 4) * 4)
        self._tokens, self._slots, rows, self._positions, self._reads, *last = self._indices[:, : len(stream)]
        self._rotations = [
            pair
            for tables in zip(storage.rotations, rotations, strict=True)
            for pair in zip(*tables, strict=True)
        ]
        cos, sin = rotations[0]
        self._packing = Packing(
            storage.table, rows, self._positions, cos, sin, [], last=next(iter(last), None)
        )
        # These differ in their angles alone, and share the lists that each pass rewrites.
        by_rope = [replace(self._packing, cos=cos, sin=sin) for cos, sin in rotations]
        sites = [
            (
                by_rope[layer.rope],
                Attention(
                    keys, values, layer.scale, layer.q_norm, layer.k_norm, layer.window, decoder.rope_order
                ),
            )
            for layer, keys, values in zip(decoder.layers, storage.keys, storage.values, strict=True)
        ]
        self._edited = EditedLaunches(backend, qkv, sites, storage.images, mixed)
        self._layers = [
            (
                backend.norm_project(stream, layer.attention_norm, layer.qkv, qkv),
                backend.attend(qkv, *site, mixed),
                [*self._addition(mixed, layer.output, layer.post_norms[0]), *self._mlp(layer)],
            )
            for layer, site in zip(decoder.layers, sites, strict=True)
        ]

    def load(self, packed: Packed) -> dict[int, Launch]:
        """Returns the launches that take the place of the attention in the layers that the pass edits."""
        rows = [span.row for span in packed.spans for _ in range(span.fresh)]
        indices = [span.cached + at for span in packed.spans for at in range(span.fresh)]
        width = self._indices.shape[1]
        lines = [packed.tokens, packed.slots, rows, indices, packed.reads]
        if self._decoder.bidirectional:
            lines.append([packed.last.get(at, index) for at, index in enumerate(indices)])
        padded = torch.tensor([line + [0] * (width - len(line)) for line in lines], dtype=torch.int32)
        self._indices.copy_(padded, non_blocking=True)
        self._packing.spans[:] = packed.spans
        return self._edited.load(packed.edited) if packed.edited else {}

    def run(
        self, taps: Mapping[int, Tensor], edited: Mapping[int, Launch], images: Packed | None = None
    ) -> None:
        """Leaves the output of each layer that `taps` names in its tensor, for the tokens that are read."""
        decoder, stream = self._decoder, self._buffers.stream
        stream.copy_(F.embedding(self._tokens, decoder.embedding))
        if decoder.embedding_scale != 1:
            stream *= decoder.embedding_scale
        if self._buffers.update.numel():  # A pass that was cut short may have left something in it.
            self._buffers.update.zero_()
        growth = None
        if decoder.query_growth:
            beta, length = decoder.query_growth
            growth = 1 + beta * (self._positions[:, None] // length).log1p()
        for by_slot, by_token in self._rotations:
            torch.index_select(by_slot, 0, self._slots, out=by_token)
        deepstack: list[Tensor] = []
        if images:
            where = torch.tensor(images.image_positions, device=stream.device)
            embeddings, *deepstack = torch.cat(images.features, dim=1)
            stream[where] = embeddings.float()
        reads = self._reads[: max((states.shape[0] for states in taps.values()), default=0)]
        for layer, (project, attend, rest) in enumerate(self._layers):
            project()
            if growth is not None:
                self._buffers.qkv[:, : self._buffers.mixed.shape[1]] *= growth
            edited.get(layer, attend)()
            for launch in rest:
                launch()
            if layer < len(deepstack):
                stream[where] += deepstack[layer]
            if layer in taps:
                torch.index_select(stream, 0, reads, out=taps[layer])

    def _mlp(self, layer: Layer) -> list[Launch]:
        stream, gated = self._buffers.stream, self._buffers.gated
        if not isinstance(mlp := layer.mlp, GatedMLP):
            return [partial(_add_experts, stream, layer.mlp_norm, mlp)]
        gate = self._backend.norm_gate_gelu if self._decoder.gelu else self._backend.norm_gate
        return [
            gate(stream, layer.mlp_norm, mlp.gate, mlp.up, gated),
            *self._addition(gated, mlp.down, layer.post_norms[1]),
        ]

    def _addition(self, x: Tensor, linear: Linear, norm: Norm | None) -> list[Launch]:
        """Adds a block's last projection to the stream, through a norm if it has one."""
        backend, stream, update = self._backend, self._buffers.stream, self._buffers.update
        if norm is None:
            return [backend.project_add(x, linear, stream)]
        return [backend.project_add(x, linear, update), backend.norm_add(update, norm, stream)]


def _add_experts(stream: Tensor, norm: Norm, experts: nn.Module) -> None:
    stream += experts(normalize(stream, norm).to(norm.weight.dtype)[None])[0]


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
