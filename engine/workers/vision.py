"""Runs a fused family's vision tower a few tiles at a time, so that decoding can go on in between."""

import inspect
from collections.abc import Callable, Mapping
from importlib import import_module
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .model_view import ModelView

Inputs = Mapping[str, Any]


class TiledEncoder:
    """For images whose tiles lie along the first axis, and whose features are the tiles' own, in order.

    Features are [1 + DeepStack layers, image tokens, hidden].
    """

    def __init__(self, view: ModelView, deepstack: bool) -> None:
        self._view, self._deepstack = view, deepstack
        self._arguments = set(inspect.signature(view.inner.get_image_features).parameters)

    def count(self, inputs: Inputs) -> int:
        """Returns how many tiles can be encoded independently. Pixtral's tower takes its images together."""
        return 1 if "image_sizes" in inputs else len(inputs["pixel_values"])

    def encode(self, inputs: Inputs, tiles: slice) -> Tensor:
        if self.count(inputs) > 1:
            inputs = {**inputs, **self._select(inputs, tiles)}
        return self._call(self._view.inner.get_image_features, inputs)

    def join(self, inputs: Inputs, encoded: list[Tensor]) -> Tensor:
        return torch.cat(encoded, dim=1)

    def _select(self, inputs: Inputs, tiles: slice) -> Inputs:
        return {"pixel_values": inputs["pixel_values"][tiles]}

    def _call(self, get_features: Callable[..., Any], inputs: Inputs) -> Tensor:
        own = {name: value for name, value in inputs.items() if name in self._arguments}
        output = get_features(**self._view.on_device(own), return_dict=True)
        levels = [output.pooler_output, *(output.deepstack_features if self._deepstack else ())]
        return torch.stack([_by_token(level) for level in levels])


class IdeficsEncoder(TiledEncoder):
    """Tiles lie along the second axis. Those that pad a batch are all zeros, and come last."""

    def count(self, inputs: Inputs) -> int:
        pixels = inputs["pixel_values"][0]
        # One row of pixels nearly always settles it, and a whole tile takes a millisecond to read.
        real = (n for n in range(len(pixels), 0, -1) if pixels[n - 1, 0, 0].any() or pixels[n - 1].any())
        return next(real, 1)

    def _select(self, inputs: Inputs, tiles: slice) -> Inputs:
        return {
            name: inputs[name][:, tiles] for name in ("pixel_values", "pixel_attention_mask") & inputs.keys()
        }


class QwenEncoder(TiledEncoder):
    """The tower attends over a whole image, so each image counts as one tile."""

    def count(self, inputs: Inputs) -> int:
        return len(inputs["image_grid_thw"])

    def _select(self, inputs: Inputs, tiles: slice) -> Inputs:
        grids = inputs["image_grid_thw"]
        starts = [0, *accumulate(grids.prod(1).tolist())]
        patches = inputs["pixel_values"][starts[tiles.start] : starts[tiles.stop]]
        return {"pixel_values": patches, "image_grid_thw": grids[tiles]}


class AnyResEncoder(TiledEncoder):
    """Tiles are encoded as LLaVA encodes images. The model then arranges each image's tiles in their grid."""

    def count(self, inputs: Inputs) -> int:
        return sum(self._tiles_by_image(inputs))

    def encode(self, inputs: Inputs, tiles: slice) -> Tensor:
        pixels, counts = inputs["pixel_values"], self._tiles_by_image(inputs)
        if pixels.ndim == 5:
            pixels = [tile for image, count in zip(pixels, counts, strict=True) for tile in image[:count]]
        llava = import_module("transformers.models.llava.modeling_llava").LlavaModel
        as_llava = llava.get_image_features.__get__(self._view.inner)
        return self._call(as_llava, {"pixel_values": torch.stack(list(pixels[tiles]))})

    def join(self, inputs: Inputs, encoded: list[Tensor]) -> Tensor:
        inner, counts = self._view.inner, self._tiles_by_image(inputs)
        by_image = torch.cat(encoded, dim=1)[0].unflatten(0, (sum(counts), -1)).split(counts)
        wanted = inspect.signature(inner.pack_image_features).parameters
        settings = {name: getattr(inner.config, name) for name in wanted if name.startswith("vision_")}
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


def _by_token(features: Any) -> Tensor:
    """Releases of transformers return a tensor, or a list with one for each image."""
    return torch.cat([part.flatten(0, -2) for part in tree_leaves(features)])
