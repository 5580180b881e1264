"""Tries a backend on one device and model: its step, its decoder ops, and the graphs that replay them.

Its passes have sizes that requests have too, so most of what it compiles and times would be needed anyway.
"""

import random
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from ..ops import torch_backend
from ..ops.audit import Audit, MismatchError, relative_error, tensors_in
from ..ops.contract import Backend, Launch
from ..ops.torch_step import keyword_probabilities
from ..rules import AttentionEdit, Confidence, Decision, Hesitation, Lens, Margin, Row, Rules
from .decoder import Decoder
from .feature_cache import FeatureCache
from .forward_batch import ForwardBatch, NewBranch, Output, Span
from .fused import FusedWorker
from .model_view import ModelView

# The model's first layers stand for all. A lens needs three.
_LAYERS = (0, 1, 2)

# Each pass lists its spans as (branch, tokens). The prefill has a long span and a short one. Two-branch
# steps, one-branch steps and catch-ups then take turns, so that each graph replays after others were
# captured, on other tokens and far from the positions that it saw. No pass needs padding.
_PASSES = (
    ((1, 176), (2, 16)),
    ((1, 1), (2, 1)),
    ((1, 1),),
    ((1, 5), (2, 11)),
    ((2, 1), (1, 1)),
    ((2, 1),),
    ((2, 7), (1, 9)),
    ((1, 1), (2, 1)),
    ((1, 1), (2, 1)),
    ((1, 6), (2, 10)),
    ((2, 1), (1, 1)),
    ((1, 2), (2, 2)),
    ((2, 3), (1, 1)),
    ((2, 2), (1, 2)),
)
# The mean and own gains of the edited branches, by pass. They apply in one layer, to a span's last tokens.
_GAINS = {
    0: {1: (0.5, 0.0), 2: (0.0, 0.5)},
    8: {1: (1.0, 0.5)},
    9: {1: (0.0, 1.0), 2: (0.5, 0.5)},
    10: {1: (0.0, -1.0), 2: (1.0, 0.0)},
}
_VERIFYING = (11, 12, 13)
"""These passes read every token, as one with drafts does."""
_EDITED_TOKENS = 7
_IMAGES = {1: (*range(3, 70), *range(90, 150)), 2: range(3, 14)}
_SHARED = 8
"""The second branch starts with this many tokens of the first, in the same slots."""
_SLOTS = 208
_WINDOW = 40
_BLOCKS = {1: (range(3, 70), range(90, 150)), 2: (range(10, 14),)}

# Its signal varies smoothly with the logits, so no rounding can tip it over a threshold.
_HESITATION = Hesitation(
    _LAYERS,
    keyword_temperature=10,
    update_floor=0,
    spike_threshold=0,
    trigger_center=0,
    trigger_temperature=1,
)
_STEP_TOLERANCE = 0.01
"""Absolute, so that tokens and flags must be equal. Under TF32 the definition's signal is off by less."""


class SelfCheck:
    """Without a decoder, as for the transformers worker, it checks the step alone."""

    def __init__(self, view: ModelView, decoder: Decoder | None, vocabulary: int) -> None:
        self._view, self._vocabulary, self.device = view, vocabulary, view.device
        self._decoder = decoder and _shortened(decoder)
        self._lens = decoder.lens(torch.empty(0)) if decoder else Lens(torch.empty(0), *_readable_head(view))
        """Each check gives it states."""
        shapes = tuple((tensor.shape, tensor.dtype) for tensor in tensors_in((self._decoder, self._lens)))
        kind = decoder and (decoder.head_dim, decoder.gelu, decoder.bidirectional, decoder.layers[0].window)
        self.key: Hashable = (view.device, view.dtype, vocabulary, kind, shapes)
        """Checks with equal keys run the same kernels."""

    def run(self, backend: Backend) -> bool:
        """Raises if the backend fails. Returns False if the model's own NaN left some of it unjudged."""
        with (
            torch.inference_mode(),
            torch.autocast(self.device.type, enabled=False),
            torch.cuda.device(self.device if self.device.type == "cuda" else -1),
        ):
            conclusive = self._check_step(backend)
            return (not self._decoder or self._check_passes(backend, self._decoder)) and conclusive

    def _check_step(self, backend: Backend) -> bool:
        """Uses noise for logits and states, since a model's own can be as near a tie as they like."""
        generator = torch.Generator().manual_seed(0)

        def noise(*shape: int) -> Tensor:
            values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
            return values.to(self.device, torch.float32 if self._decoder else self._view.dtype)

        width = self._vocabulary if self._lens.head is None else self._lens.head.shape[1]
        lens = replace(self._lens, states=noise(len(_LAYERS), 2, width))
        output = Output(3 * noise(2, self._vocabulary), lens, _LAYERS)
        rows = [
            Row(0),
            Row(0, ((1, 1.0),), beta=0.1),
            Row(1, ((0, 4.0), (1, 0.5)), plausible_k=200, hysteresis=0.1),
            Row(1, ((0, 2.0),), trigger=Margin(100.0)),
            Row(0, ((1, 2.0),), trigger=Confidence(0.0)),
        ]
        self._compare_steps(backend, rows, output, dense=False)
        rows.append(Row(1, plausible_k=200, trigger=_HESITATION))
        _, keywords = keyword_probabilities(output.logits[1:].float(), Rules(rows[-1:], self.device), lens)
        if not keywords.isfinite().all():
            return False
        self._compare_steps(backend, rows, output, dense=True)
        return True

    def _compare_steps(self, backend: Backend, rows: Sequence[Row], output: Output, dense: bool) -> None:
        actual, expected = (self._step(one, rows, dense) for one in (backend, torch_backend.BACKEND))
        for step in (actual, expected):
            step.bind(output)()
        if not actual.agrees_with(expected):
            raise MismatchError("the step differs from its definition")

    def _check_passes(self, backend: Backend, decoder: Decoder) -> bool:
        """Runs each pass twice: eagerly with every op audited, and as a request's pass would run."""
        audit = Audit(decoder, decoder.embedding.dtype)
        audited, unaudited = (
            FusedWorker(self._view, decoder, one, FeatureCache(0, self.device), kv_bytes=0)
            for one in (audit.wrap(backend), backend)
        )
        step, eager_step = (self._step(backend, [_rule(0, 1)], dense=True) for _ in range(2))
        for turn, batch in enumerate(_batches(decoder)):
            for one in (step, eager_step):
                one.rules.load([_rule(turn, len(batch.spans))])
            expected, actual = audited.run(batch, None), unaudited.run(batch, step)
            assert expected and actual
            eager_step.bind(actual)()
            if audit.conclusive and not (
                relative_error(actual.logits, expected.logits) <= audit.tolerance
                and step.agrees_with(eager_step)
            ):
                raise MismatchError("a replayed pass differs from the same ops run one by one")
        return audit.conclusive

    def _step(self, backend: Backend, rows: Sequence[Row], dense: bool) -> "_Step":
        return _Step(backend, Rules(rows, self.device), self._vocabulary if dense else None)


class _Step:
    """The fused step with outputs of its own, as a stage."""

    def __init__(self, backend: Backend, rules: Rules, vocabulary: int | None) -> None:
        self._backend, self.rules = backend, rules
        self._record = rules.table.new_full((rules.extent.rows, len(Decision._fields)), torch.nan)
        self._scores = (
            rules.table.new_full((rules.extent.rows, vocabulary), torch.nan) if vocabulary else None
        )

    def bind(self, output: Output) -> Launch:
        logits, lens = output.logits, output.lens if self.rules.extent.layers else None
        return self._backend.step(logits, logits, self.rules, lens, self._scores, self._record)

    def agrees_with(self, other: "_Step") -> bool:
        pairs = zip(
            tensors_in((self._record, self._scores)), tensors_in((other._record, other._scores)), strict=True
        )
        return all(torch.allclose(ours, theirs, rtol=0, atol=_STEP_TOLERANCE) for ours, theirs in pairs)


def _shortened(decoder: Decoder) -> Decoder:
    """Keeps the first layers. Of those with a window, the first gets one that the passes outgrow."""
    first, *rest = (decoder.layers * len(_LAYERS))[: len(_LAYERS)]
    return replace(decoder, layers=(first._replace(window=first.window and _WINDOW), *rest))


def _rule(turn: int, rows: int) -> Row:
    """Returns a rule whose record and scores differ from those of every other turn's."""
    trigger = replace(_HESITATION, trigger_center=-turn / 4)
    return Row(0, ((rows - 1, 1.0 + turn),), plausible_k=200 - turn, trigger=trigger)


def _batches(decoder: Decoder) -> Iterator[ForwardBatch]:
    draws = random.Random(0)
    order = draws.sample(range(1, 2 * _SLOTS + 1), 2 * _SLOTS)
    slots = {1: order[:_SLOTS], 2: order[:_SHARED] + order[_SLOTS:]}
    lengths = {1: 0, 2: _SHARED}
    new = [NewBranch(branch, cached, [[0]] * decoder.position_axes) for branch, cached in lengths.items()]
    for turn, sizes in enumerate(_PASSES):
        batch = ForwardBatch(new, layers=_LAYERS, slots=len(order), prefill=bool(new))
        for branch, size in sizes:
            tokens = draws.choices(range(len(decoder.embedding)), k=size)
            span = Span(
                branch, lengths[branch], tokens, slots[branch], size if turn in _VERIFYING else 1, _LAYERS
            )
            span = span._replace(blocks=_BLOCKS[branch])
            lengths[branch] += size
            if gains := _GAINS.get(turn, {}).get(branch):
                span = span._replace(
                    image_positions=_IMAGES[branch],
                    edit=AttentionEdit((1,), *gains),
                    edit_start=lengths[branch] - _EDITED_TOKENS,
                )
            batch.spans.append(span)
        yield batch
        new = []


def _readable_head(view: ModelView) -> tuple[Tensor | None, Tensor | None]:
    """Returns the head's weight and bias. Without rows to read, a lens holds logits."""
    head = view.model.get_output_embeddings()
    if type(head) is nn.Linear and type(head.weight.data) is Tensor and head.weight.device == view.device:
        return head.weight, head.bias
    return None, None
