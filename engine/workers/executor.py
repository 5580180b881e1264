"""Runs packed tokens through the fused decoder: on kept bindings and, where a pass is small, on graphs."""

import torch
from torch import Tensor

from ..lru import LRU
from ..ops.contract import STATIC_TOKENS, Backend, bucket
from .decoder import Decoder
from .forward_batch import Output
from .graphs import graphs_for
from .kv_storage import KVStorage
from .program import Buffers, Packed, Program, Readout
from .worker import Stage

# The prefills whose bindings are kept hold buffers for this many tokens together. Where lengths are not
# padded, only the pieces of a long prompt recur.
_PADDED_TOKENS, _UNPADDED_TOKENS = 4096, 512


class Executor:
    """It is bound to the KV storage's tensors, so it is valid until they grow."""

    def __init__(self, decoder: Decoder, backend: Backend, storage: KVStorage) -> None:
        self._decoder, self._backend, self._storage = decoder, backend, storage
        self._buffers = Buffers.allocate(decoder, STATIC_TOKENS)
        self._states, self._logits = self._outputs(len(decoder.layers), STATIC_TOKENS)
        self._programs: LRU[Program] = LRU(48)
        self.prefills: LRU[Program] = LRU(_PADDED_TOKENS if backend.capturable else _UNPADDED_TOKENS)
        self._readouts: LRU[Readout] = LRU(256)
        self._graphs = graphs_for(backend, decoder.embedding.device)

    def run(
        self, packed: Packed, layers: tuple[int, ...], stage: Stage | None, invariant: bool
    ) -> Output | None:
        """`invariant` asks for the ops whose result for a token does not depend on the others."""
        program = self._program(len(packed.tokens), invariant)
        readout = self._readout(len(packed.reads), layers, stage) if packed.reads else None
        edited = program.load(packed)
        images = packed if packed.features else None

        def work() -> None:
            program.run(readout.taps if readout else {}, edited, images)
            if readout:
                readout.run()

        if self._graphs and readout and len(packed.tokens) <= STATIC_TOKENS and packed.capturable:
            self._graphs.run((program, readout, *edited), work)
        else:
            work()
        return readout.output if readout else None

    def _program(self, tokens: int, invariant: bool) -> Program:
        size = bucket(tokens, self._backend)
        small = size <= STATIC_TOKENS
        kept = self._programs if small else self.prefills
        if program := kept.get((size, invariant)):
            return program
        buffers = self._buffers.first(size) if small else Buffers.allocate(self._decoder, size)
        backend = (self._backend.invariant if invariant else None) or self._backend
        program = Program(self._decoder, backend, self._storage, buffers)
        return kept.put((size, invariant), program, 1 if small else size)

    def _readout(self, reads: int, layers: tuple[int, ...], stage: Stage | None) -> Readout:
        rows = reads if reads > STATIC_TOKENS else bucket(reads, self._backend)
        if readout := self._readouts.get((rows, layers, stage)):
            return readout
        tapped = tuple(sorted({*layers, len(self._decoder.layers) - 1}))
        if reads > STATIC_TOKENS:
            return Readout(self._decoder, self._backend, tapped, *self._outputs(len(tapped), rows), stage)
        states = self._states.flatten(0, 1)[: len(tapped) * rows].unflatten(0, (len(tapped), rows))
        readout = Readout(self._decoder, self._backend, tapped, states, self._logits[:rows], stage)
        return self._readouts.put((rows, layers, stage), readout)

    def _outputs(self, layers: int, rows: int) -> tuple[Tensor, Tensor]:
        head = self._decoder.head.weight
        vocabulary, hidden = head.shape
        states = head.new_empty(layers, rows, hidden, dtype=torch.float32)
        return states, head.new_empty(rows, vocabulary, dtype=torch.float32)
