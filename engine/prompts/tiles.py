"""Digests of a prompt's image inputs, tile by tile, so that every pixel is read once."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

PER_TILE = ("pixel_values", "pixel_attention_mask", "image_grid_thw")
# These say how the tiles' features are arranged, and do not change them.
_ARRANGEMENT = ("image_sizes", "batch_num_images")


def tile_keys(inputs: Mapping[str, Any]) -> list[bytes]:
    """Returns a key for each tile, along the leading axes of the pixels. An unknown layout is one tile."""
    settings = {name: inputs[name] for name in sorted(inputs.keys() - {*PER_TILE, *_ARRANGEMENT})}
    shared = digest(settings)
    return [digest((shared, tile)) for tile in _tiles(*map(inputs.get, PER_TILE))]


def digest(tree: Any) -> bytes:
    """Covers the structure of nested containers, and the shape, dtype and content of their tensors."""
    leaves, structure = tree_flatten(tree)
    state = hashlib.sha256(str(structure).encode())
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            state.update(f"{leaf.shape}{leaf.dtype}".encode())
            state.update(leaf.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        else:
            state.update(f"{leaf!r},".encode())
    return state.digest()


def _tiles(pixels: Any, masks: Any, grids: Any) -> list[Any]:
    if isinstance(pixels, Tensor) and grids is None and pixels.ndim >= 4:
        if masks is None:
            return list(pixels.flatten(0, -4))
        if masks.shape[:-2] == pixels.shape[:-3]:
            return list(zip(pixels.flatten(0, -4), masks.flatten(0, -3), strict=True))
    if isinstance(pixels, Tensor) and isinstance(grids, Tensor) and masks is None:
        patches = grids.prod(-1).flatten().tolist()
        if sum(patches) == len(pixels):
            return list(zip(pixels.split(patches), grids.flatten(0, -2), strict=True))
    return [(pixels, masks, grids)]
