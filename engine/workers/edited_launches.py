"""The attention launches of a fused pass in which some tokens are edited."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.contract import Attention, Backend, Edits, Launch, Packing, Span
from ..ops.torch_decoder import attend_biased, visible
from ..ops.torch_edit import edit_bias
from ..rules import AttentionEdit


class EditedSpan(NamedTuple):
    """Adjacent packed tokens from `token` on, all under one edit. The first one's query is that of `step`."""

    token: int
    span: Span
    edit: AttentionEdit
    step: int


class EditedLaunches:
    """Belongs to one program. A layer is bound when it is first edited."""

    def __init__(
        self,
        backend: Backend,
        qkv: Tensor,
        sites: Sequence[tuple[Packing, Attention]],
        images: Tensor,
        out: Tensor,
    ) -> None:
        """`sites` has each layer's arguments. All the packings share one `edited`."""
        self._backend, self._qkv, self._edited = backend, qkv, sites[0][0].edited
        self._sites, self._images, self._out = sites, images, out
        # An even number of tokens keeps every layer's gains 16-byte aligned.
        self._gains = qkv.new_zeros(len(sites), len(qkv) + len(qkv) % 2, 2, dtype=torch.float32)
        self._loaded: object = None
        self._bound: dict[int, Launch] = {}

    def load(self, spans: Sequence[EditedSpan]) -> dict[int, Launch]:
        """Returns the attention's launch for each edited layer, in rising order."""
        built_in = [one for one in spans if one.edit.bias is None]
        self._edited.clear()
        self._edited.update({one.token: one.span for one in built_in})
        self._load_gains(built_in)
        layers = sorted(set().union(*(one.edit.layers for one in spans)))
        launches = {layer: self._bound.get(layer) or self._bind(layer) for layer in layers}
        if custom := [one for one in spans if one.edit.bias is not None]:
            return {layer: partial(self._attend_custom, layer, custom) for layer in layers}
        return launches

    def _load_gains(self, spans: Sequence[EditedSpan]) -> None:
        """Successive steps mostly have the same gains, and then nothing is uploaded."""
        wanted = [(one.token, one.span.fresh, one.edit) for one in spans]
        if wanted != self._loaded:
            gains = torch.zeros_like(self._gains, device="cpu")
            for token, count, edit in wanted:
                pair = gains.new_tensor([edit.mean_gain, edit.own_gain])
                gains[list(edit.layers), token : token + count] = pair
            self._gains.copy_(gains, non_blocking=True)
            self._loaded = wanted

    def _bind(self, layer: int) -> Launch:
        edits = Edits(self._images, self._gains[layer, : len(self._qkv)])
        launch = self._backend.attend_edited(self._qkv, *self._sites[layer], edits, self._out)
        return self._bound.setdefault(layer, launch)

    def _attend_custom(self, layer: int, spans: Sequence[EditedSpan]) -> None:
        """The backend attends for every token. Torch then does so again for those with a bias function."""
        self._bound[layer]()
        for token, span, edit, step in spans:
            if layer in edit.layers:
                length = span.cached + span.fresh
                seen = visible(*self._sites[layer], slice(token, token + span.fresh), range(length))
                images = seen & self._images[span.row, :length].bool()
                bias = partial(edit_bias, images=images, edit=edit, layer=layer, first_step=step)
                attend_biased(self._qkv, token, span, *self._sites[layer], bias, self._out)
