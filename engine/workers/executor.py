"""Runs chunks through the fused decoder: on kept bindings and, where a pass is small, on graphs."""

from collections.abc import Sequence

import torch

from ..lru import LRU
from ..ops.contract import STATIC_TOKENS, Backend, bucket
from .decoder import Decoder
from .graphs import graphs_for
from .program import Buffers, Chunk, Program, Readout
from .runner import Output, Stage
from .storage import Storage

_PREFILL_TOKENS = 4096
"""The prefills whose bindings are kept hold buffers for this many tokens together."""


class Executor:
    """Valid until the storage grows."""

    def __init__(self, decoder: Decoder, backend: Backend, storage: Storage) -> None:
        self._decoder, self._backend, self._storage = decoder, backend, storage
        self._buffers = Buffers.allocate(decoder, STATIC_TOKENS)
        self._states, self._logits = self._outputs(STATIC_TOKENS)
        self._programs: LRU[Program] = LRU(48)
        # Unpadded, their lengths would seldom recur.
        self.prefills: LRU[Program] = LRU(_PREFILL_TOKENS if backend.capturable else 0)
        self._readouts: LRU[Readout] = LRU(256)
        self._graphs = graphs_for(backend, decoder.embedding.device)

    def run(self, chunks: Sequence[Chunk], stage: Stage) -> Output:
        readout = self._readout(sum(len(chunk.ends) for chunk in chunks), stage)
        if len(chunks) == 1 and len(chunks[0].tokens) <= STATIC_TOKENS and not chunks[0].features:
            program = self._program(chunks[0])

            def work() -> None:
                program.run(readout.states, readout.first_layer)
                readout.run()

            if self._graphs:
                self._graphs.run((program, readout), work)
            else:
                work()
            return readout.output

        done = 0
        for chunk in chunks:
            states = readout.states[:, done : done + len(chunk.ends)]
            self._program(chunk).run(states, readout.first_layer, chunk)
            done += len(chunk.ends)
        readout.run()
        return readout.output

    def _program(self, chunk: Chunk) -> Program:
        size = bucket(len(chunk.tokens), self._backend)
        small = size <= STATIC_TOKENS
        kept = self._programs if small else self.prefills
        if not (program := kept.get(size)):
            buffers = self._buffers.first(size) if small else Buffers.allocate(self._decoder, size)
            program = Program(self._decoder, self._backend, self._storage, buffers)
            kept.put(size, program, 1 if small else size)
        program.load(chunk)
        return program

    def _readout(self, branches: int, stage: Stage) -> Readout:
        if branches > STATIC_TOKENS:
            return Readout(self._decoder, self._backend, *self._outputs(branches), stage)
        rows = bucket(branches, self._backend)
        if readout := self._readouts.get((rows, stage)):
            return readout
        layers, _, hidden = self._states.shape
        states = self._states.view(-1, hidden)[: layers * rows].view(layers, rows, hidden)
        readout = Readout(self._decoder, self._backend, states, self._logits[:rows], stage)
        return self._readouts.put((rows, stage), readout)

    def _outputs(self, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
        head = self._decoder.head.weight
        vocabulary, hidden = head.shape
        states = head.new_empty(len(self._decoder.layers), rows, hidden, dtype=torch.float32)
        return states, head.new_empty(rows, vocabulary, dtype=torch.float32)
