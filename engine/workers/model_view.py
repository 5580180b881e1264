"""A private view of the user's model, which the engine may change without patching the original."""

import copy
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import internals
from ..prompts.prompt import Prompt
from ..qformer import language_model_of


class ModelView:
    """Shares every weight and submodule with the model, but has its own attributes.

    So the model is never patched, and state that transformers keeps on it (`rope_deltas`) is left alone.
    """

    def __init__(self, model: Any) -> None:
        self.family: str = model.config.model_type
        self.model: Any = shallow(language_model_of(model))
        self.inner: Any = self.model
        """The module that encodes images."""
        self.embeds_images = language_model_of(model) is not model
        """Whether `model` knows nothing of images, and has to be given their features as embeddings."""
        if self.embeds_images:
            self.inner = shallow(model)
        elif model.base_model is not model:
            self.inner = shallow(model.base_model)
            setattr(self.model, model.base_model_prefix, self.inner)
        self.device = input_device(model)
        self.dtype: torch.dtype = model.dtype
        self.arguments = frozenset(inspect.signature(type(self.model).forward).parameters)

    def replace_tower(self, change: Callable[[Any], nn.Module]) -> None:
        tower = self.inner.get_encoder(modality="image")
        for name, child in list(self.inner.named_children()):
            if child is tower:
                setattr(self.inner, name, change(tower))

    def decoder_layers(self) -> nn.ModuleList | None:
        depth = self.model.config.get_text_config().num_hidden_layers
        lists = (one for one in self.model.get_decoder().modules() if isinstance(one, nn.ModuleList))
        return next((layers for layers in lists if len(layers) == depth), None)

    def private(self, module: nn.Module) -> Any:
        """Swaps a submodule, and those above it, for shallow copies, and returns the submodule's copy.

        Returns None if a replaced `forward` above it would go on calling the original.
        """
        path = next(name for name, candidate in self.model.named_modules() if candidate is module)
        parent = self.model
        for name in path.split("."):
            if "forward" in vars(parent) and "_hf_hook" not in vars(parent):
                return None
            if parent._modules[name] is not self.inner:
                parent._modules[name] = shallow(parent._modules[name])
            parent = parent._modules[name]
        return parent

    def positions(self, prompt: Prompt) -> list[list[int]]:
        """Returns the position ids that transformers gives the prompt, for each axis."""
        ids = torch.tensor([prompt.ids])
        inputs = {**prompt.token_inputs, **(prompt.images.untransformed if prompt.images else {})}
        inputs = {k: v.cpu() if "pixel" not in k and isinstance(v, Tensor) else v for k, v in inputs.items()}
        inputs["attention_mask"] = torch.ones_like(ids)
        positions = internals.position_ids(self.model, ids, inputs)
        return positions.reshape(-1, len(prompt.ids)).tolist()  # type: ignore[no-any-return]

    def on_device(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the inputs on the model's device, with the pixels in its dtype."""
        return {
            name: value.to(self.device, self.dtype if name == "pixel_values" else None)
            if isinstance(value, Tensor)
            else value
            for name, value in inputs.items()
        }


def input_device(model: Any) -> torch.device:
    """Returns where the model's inputs go. An offloaded model's own device can be "meta"."""
    if model.device.type != "meta":
        return torch.device(model.device)
    placed = [place for place in getattr(model, "hf_device_map", {}).values() if place not in ("cpu", "disk")]
    return torch.device(placed[0] if placed else "cpu")


def shallow(module: nn.Module) -> Any:
    """Returns a copy with the same children and parameters, whose own children and hooks can be changed."""
    twin = copy.copy(module)
    state = vars(twin)
    state.update(
        {name: copy.copy(value) for name, value in state.items() if name == "_modules" or "hooks" in name}
    )
    if "_hf_hook" in state and isinstance(state.get("forward"), partial):
        # accelerate binds its wrapper to the original module.
        state["forward"] = partial(state["forward"].func, twin)
        state["_old_forward"] = partial(type(module).forward, twin)
    return twin
