"""Runs a fused family's vision tower on any of a prompt's tiles, and puts their features together."""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..prompts.prompt import Images
from .model_view import ModelView

Inputs = Mapping[str, Any]

# Pixtral's tower takes its images together, and InstructBLIP's Q-Former reads the prompt.
_INSEPARABLE = {"image_sizes", "qformer_input_ids"}


class TiledEncoder:
    """For images whose tiles lie along the first axis, and whose features are the tiles' own, in order.

    Features are [1 + DeepStack layers, image tokens, hidden]. Tiles are numbered as in `Images.tile_keys`.
    """

    axis = 0
    """The axis along which the tensors of `select` hold their tiles."""

    def __init__(self, view: ModelView, deepstack: bool) -> None:
        self._view, self._deepstack = view, deepstack
        self._arguments = set(inspect.signature(view.inner.get_image_features).parameters)

    def keys(self, images: Images) -> dict[int, bytes]:
        """Returns the key of each tile that is not padding."""
        return {0: images.key} if _INSEPARABLE & images.inputs.keys() else dict(enumerate(images.tile_keys))

    def select(self, inputs: Inputs, tiles: list[int]) -> dict[str, Tensor]:
        """Returns the inputs that differ from tile to tile, for these tiles, unless they cannot be parted."""
        return {} if _INSEPARABLE & inputs.keys() else {"pixel_values": inputs["pixel_values"][tiles]}

    def kind(self, inputs: Inputs, selected: Inputs) -> Hashable:
        """Tiles of one kind can share a call of the tower, whichever prompts they are from."""
        shapes = [(name, x.shape[self.axis + 1 :], x.dtype, x.device) for name, x in sorted(selected.items())]
        return *shapes, repr(sorted(_tower_settings(inputs).items()))

    def encode(self, inputs: Inputs, tiles: list[int]) -> Sequence[Tensor]:
        """Returns the features of each of these tiles, from one call of the tower."""
        return self._call({**inputs, **self.select(inputs, tiles)}).tensor_split(len(tiles), dim=1)

    def join(self, inputs: Inputs, encoded: list[Tensor]) -> Tensor:
        return torch.cat(encoded, dim=1)

    def _call(self, inputs: Inputs, get_features: Callable[..., Any] | None = None) -> Tensor:
        own = self._view.on_device({name: value for name, value in inputs.items() if name in self._arguments})
        output = (get_features or self._view.inner.get_image_features)(**own, return_dict=True)
        levels = [output.pooler_output, *(output.deepstack_features if self._deepstack else ())]
        return torch.stack([_by_token(level) for level in levels])


class IdeficsEncoder(TiledEncoder):
    """Tiles lie along the second axis. Those that pad a batch are all zeros, and the model skips them."""

    axis = 1

    def keys(self, images: Images) -> dict[int, bytes]:
        # One row of pixels nearly always settles it, and a whole tile takes a millisecond to read.
        real = [
            at for at, tile in enumerate(images.inputs["pixel_values"][0]) if tile[0, 0].any() or tile.any()
        ]
        return {at: images.tile_keys[at] for at in real or [0]}

    def select(self, inputs: Inputs, tiles: list[int]) -> dict[str, Tensor]:
        return {name: inputs[name][:, tiles] for name in {"pixel_values", "pixel_attention_mask"} & {*inputs}}

    def kind(self, inputs: Inputs, selected: Inputs) -> Hashable:
        """An image that is all zeros goes alone, since beside others it would be skipped as padding."""
        pixels = selected["pixel_values"]
        return super().kind(inputs, selected) if pixels[0, 0, 0, 0].any() or pixels.any() else object()


class QwenEncoder(TiledEncoder):
    """The tower attends over a whole image, so each image counts as one tile."""

    def select(self, inputs: Inputs, tiles: list[int]) -> dict[str, Tensor]:
        grids = inputs["image_grid_thw"]
        images = inputs["pixel_values"].split(grids.prod(1).tolist())
        return {"pixel_values": torch.cat([images[at] for at in tiles]), "image_grid_thw": grids[tiles]}

    def encode(self, inputs: Inputs, tiles: list[int]) -> Sequence[Tensor]:
        own = self.select(inputs, tiles)
        features, patches = self._call({**inputs, **own}), own["image_grid_thw"].prod(1).tolist()
        return features.split_with_sizes([count * features.shape[1] // sum(patches) for count in patches], 1)


class AnyResEncoder(TiledEncoder):
    """Tiles are encoded as LLaVA encodes images. The model then arranges each image's tiles in their grid."""

    def keys(self, images: Images) -> dict[int, bytes]:
        pixels, counts = images.inputs["pixel_values"], self._tiles_by_image(images.inputs)
        if pixels.ndim == 4:
            return dict(enumerate(images.tile_keys))
        real = (image * pixels.shape[1] + at for image, count in enumerate(counts) for at in range(count))
        return {at: images.tile_keys[at] for at in real}

    def select(self, inputs: Inputs, tiles: list[int]) -> dict[str, Tensor]:
        return {"pixel_values": inputs["pixel_values"].flatten(0, -4)[tiles]}

    def encode(self, inputs: Inputs, tiles: list[int]) -> Sequence[Tensor]:
        llava = import_module("transformers.models.llava.modeling_llava").LlavaModel
        own = _tower_settings(inputs) | self.select(inputs, tiles)
        return self._call(own, llava.get_image_features.__get__(self._view.inner)).tensor_split(len(tiles), 1)

    def join(self, inputs: Inputs, encoded: list[Tensor]) -> Tensor:
        inner = self._view.inner
        by_image = torch.cat(encoded).split(self._tiles_by_image(inputs))
        wanted = [
            n for n in inspect.signature(inner.pack_image_features).parameters if n.startswith("vision_")
        ]
        settings = {name: inputs.get(name, getattr(inner.config, name)) for name in wanted}
        packed, _ = inner.pack_image_features(
            by_image, inputs["image_sizes"], image_newline=inner.image_newline, **settings
        )
        return _by_token(packed)[None]

    def _tiles_by_image(self, inputs: Inputs) -> list[int]:
        """OneVision does not tile the images of a prompt that has several."""
        inner = self._view.inner
        if any(count > 1 for count in inputs.get("batch_num_images", ())):
            return [1] * len(inputs["image_sizes"])
        count = import_module(type(inner).__module__).image_size_to_num_patches
        grid = inner.config.image_grid_pinpoints, inner.config.vision_config.image_size
        return [count(size, *grid) for size in inputs["image_sizes"]]


def encoder_for(view: ModelView, deepstack: bool) -> TiledEncoder:
    """Chooses by the image inputs that the model takes."""
    if "image_grid_thw" in view.arguments:
        return QwenEncoder(view, deepstack)
    if "pixel_attention_mask" in view.arguments:
        return IdeficsEncoder(view, deepstack)
    return (AnyResEncoder if hasattr(view.inner, "pack_image_features") else TiledEncoder)(view, deepstack)


def _tower_settings(inputs: Inputs) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name.startswith("vision_")}


def _by_token(features: Any) -> Tensor:
    """Releases of transformers return a tensor, or a list with one for each image."""
    return torch.cat([part.flatten(0, -2) for part in tree_leaves(features)])
