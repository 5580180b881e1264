"""Reads the outputs of a transformers decoder's layers, for the last few tokens only."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..rules import Lens
from .alterations import foreign_code
from .model_view import ModelView, shallow

_FINAL_NORMS = ("norm", "final_layernorm", "final_layer_norm", "embedding_norm", "ln_f")


class LayerTaps:
    """Hooks private copies of the layers. `output_hidden_states` would keep every state of a whole prompt."""

    def __init__(self, view: ModelView) -> None:
        self._view, text = view, view.model.get_decoder()
        self._depth: int = view.model.config.get_text_config().num_hidden_layers
        layers: Any = view.decoder_layers()
        self._norm: Any = next((getattr(text, name) for name in _FINAL_NORMS if hasattr(text, name)), None)
        self._wanted: Sequence[int] = ()
        self._rows = 0
        self._recorded: dict[int, Tensor] = {}
        self._layers: Any = layers and view.private(layers)
        for at, layer in enumerate(self._layers or ()):
            self._layers[at] = shallow(layer)
            self._layers[at].register_forward_hook(partial(self._record, at))

    def run(self, forward: Callable[..., Any], layers: Sequence[int], rows: int) -> tuple[Any, Tensor]:
        """Returns a pass's output, and these layers' outputs as [layers, batch × last rows, hidden]."""
        if self._norm is None:
            raise InputError(
                f"reading a layer needs the final norm of {type(self._view.model.get_decoder()).__name__}; "
                "use another trigger or method"
            )
        self._wanted, self._rows = layers, rows
        # Where the layers' hooks cannot be reached, transformers collects the states. It gives the last one
        # only after the norm, so that is caught on its way into the norm.
        catch = None if self._layers else self._norm.register_forward_pre_hook(self._record_last)
        try:
            output = forward(output_hidden_states=not self._layers)
            inner = () if self._layers else output.hidden_states[-self._depth : -1]
            self._recorded |= {
                at: self._last_rows(state) for at, state in enumerate(inner, self._depth - 1 - len(inner))
            }
            return output, torch.stack([self._recorded[at].to(self._view.device) for at in layers])
        finally:
            self._wanted, self._recorded = (), {}
            if catch:
                catch.remove()

    def head(self, states: Tensor, norm: bool) -> Tensor:
        logits: Tensor = self._view.model.get_output_embeddings()(self._norm(states) if norm else states)
        return logits.to(self._view.device, torch.float32)

    def lens(self, states: Tensor) -> Lens:
        head, device = self._view.model.get_output_embeddings(), self._view.device
        states = self._norm(states)
        plain = type(head) is nn.Linear and type(head.weight.data) is Tensor and not foreign_code(head)
        if plain and head.weight.device == device:
            return Lens(states.to(device), head.weight, head.bias)
        # An adapted, hooked or quantised head has no rows to read.
        return Lens(head(states).to(device), None)

    def _record_last(self, norm: nn.Module, inputs: Any) -> None:
        self._record(self._depth - 1, norm, inputs, inputs[0])

    def _record(self, at: int, module: nn.Module, inputs: Any, output: Any) -> None:
        """Also stands in for the next layer, since Mllama skips some layers when there is no image."""
        if wanted := [layer for layer in (at, at + 1) if layer in self._wanted]:
            hidden = output[0] if isinstance(output, tuple) else output
            self._recorded.update(dict.fromkeys(wanted, self._last_rows(hidden).clone()))

    def _last_rows(self, hidden: Tensor) -> Tensor:
        """Some models keep several streams, of which the first is the output."""
        return (hidden[0] if hidden.ndim > 3 else hidden)[:, -self._rows :].flatten(0, 1)
