"""Splits a processor's padded batch into the prompts that each row would have had alone."""

from bisect import bisect_left
from collections.abc import Mapping
from itertools import accumulate, groupby, pairwise
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from .prompt import Images, Prompt

TOKEN_INPUTS = ("token_type_ids", "mm_token_type_ids", "cross_attention_mask")
_CANNOT_SPLIT = "cannot tell which pixel_values belong to which row; use chat, or one row a call"
_KNOWN_INPUTS = {
    *("pixel_values", "pixel_attention_mask", "image_grid_thw", "image_sizes", "batch_num_images"),
    *("aspect_ratio_ids", "aspect_ratio_mask", "qformer_input_ids", "qformer_attention_mask"),
}


def split(inputs: Mapping[str, Any], image_token: int | None) -> list[Prompt]:
    """Returns each row without its masked tokens. The image inputs are views of the given ones."""
    given = {name: value for name, value in inputs.items() if value is not None}
    for name in given:
        if "video" in name:
            raise InputError(f"{name}: video is not supported; pass frames as images")
    given.pop("labels", None)  # PaliGemma's processor returns them, and generating never reads them
    ids = given.pop("input_ids", None)
    if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.is_floating_point() or not ids.numel():
        raise InputError(
            "input_ids must be a [batch, tokens] tensor; call the processor with return_tensors='pt'"
        )
    mask = _mask(given.pop("attention_mask", None), ids)
    if "pixel_values" in given and image_token is not None and (ids.cpu()[~mask] == image_token).any():
        raise InputError(
            "attention_mask hides image tokens, which is not supported; keep them all, or leave the image out"
        )
    token_inputs = {name: _per_token(name, given.pop(name), ids) for name in TOKEN_INPUTS if name in given}
    rows = [tuple(row[kept].tolist()) for row, kept in zip(ids.cpu(), mask, strict=True)]
    row_inputs = [
        {name: value[at, kept][None] for name, value in token_inputs.items()} for at, kept in enumerate(mask)
    ]
    if not given:
        return [Prompt(row, image_token, None, own) for row, own in zip(rows, row_inputs, strict=True)]
    if "pixel_values" not in given:
        raise InputError(f"{', '.join(given)}: not supported without pixel_values")
    if image_token is not None and not any(image_token in row for row in rows):
        raise InputError("pixel_values were given, but input_ids hold no image token; use the chat template")

    prompts = []
    shares = [given] if len(rows) == 1 else _shares(given, rows, image_token)
    for row, share, own in zip(rows, shares, row_inputs, strict=True):
        if share is None:
            prompts.append(Prompt(row, image_token))
            continue
        if (read := share.pop("qformer_attention_mask", None)) is not None:
            share["qformer_input_ids"] = share["qformer_input_ids"][:, read[0].bool()]
        if "cross_attention_mask" in own:
            own["cross_attention_mask"] = own["cross_attention_mask"][:, :, : share["pixel_values"].shape[1]]
        prompts.append(Prompt(row, image_token, Images(share, tokens=row.count(image_token)), own))
    return prompts


def _has_known_layout(inputs: Mapping[str, Any]) -> bool:
    """Returns whether the image inputs hold RGB tiles or Qwen's patches, and nothing that we cannot read."""
    pixels, tensors = inputs["pixel_values"], {name for name, x in inputs.items() if isinstance(x, Tensor)}
    if not isinstance(pixels, Tensor) or tensors - _KNOWN_INPUTS:
        return False
    return pixels.ndim == 2 if "image_grid_thw" in inputs else pixels.ndim >= 4 and pixels.shape[-3] == 3


def hidden_tokens(inputs: Mapping[str, Any]) -> set[int]:
    """Returns the tokens that are masked after a row's first kept one, in inputs that `split` accepts."""
    if inputs.get("attention_mask") is None:
        return set()
    kept = inputs["attention_mask"].cpu() == 1
    return set(inputs["input_ids"].cpu()[~kept & (kept.cumsum(1) > 0)].tolist())


def _per_token(name: str, value: object, ids: Tensor) -> Tensor:
    if not isinstance(value, Tensor) or value.shape[:2] != ids.shape:
        raise InputError(f"{name} must be a tensor with an entry for each of input_ids, {tuple(ids.shape)}")
    return value.cpu()


def _mask(given: object, ids: Tensor) -> Tensor:
    if given is None:
        return torch.ones(ids.shape, dtype=torch.bool)
    mask = _per_token("attention_mask", given, ids)
    kept = mask == 1
    if mask.ndim != 2 or not (kept | (mask == 0)).all() or not kept.any(1).all():
        raise InputError(
            f"attention_mask must have the shape {tuple(ids.shape)}, hold only 0 and 1, "
            "and keep a token in every row"
        )
    return kept


def _shares(
    given: dict[str, Any], rows: list[tuple[int, ...]], image_token: int | None
) -> list[dict[str, Any] | None]:
    """Returns each row's part of the image inputs, or None for a row without an image."""
    if not _has_known_layout(given):
        raise InputError(_CANNOT_SPLIT)
    pixels, grids = given["pixel_values"], given.get("image_grid_thw")
    groups = [int(size) for size in given.get("batch_num_images", ()) if size]
    # Qwen-style inputs list the patches of all images along the first axis.
    sizes = [1] * len(pixels) if grids is None else grids.prod(1).tolist()
    offsets = [0, *accumulate(sizes)]
    if image_token is None or (pixels.ndim > 4 and "image_sizes" not in given):
        bounds = list(range(len(rows) + 1))
    elif "image_sizes" in given and pixels.ndim > 4:
        bounds = [0, *accumulate(_count_images(rows, image_token, len(pixels), groups))]
    else:
        # An image's tokens are in proportion to its patches, or for Pixtral to its area.
        areas = torch.as_tensor(given["image_sizes"]).prod(1).tolist() if "image_sizes" in given else sizes
        tokens, marks = [0, *accumulate(row.count(image_token) for row in rows)], [0, *accumulate(areas)]
        ends = [count * marks[-1] / tokens[-1] for count in tokens]
        bounds = [bisect_left(marks, end) for end in ends] if set(ends) <= set(marks) else []
    if not bounds or bounds[-1] != len(sizes):
        raise InputError(_CANNOT_SPLIT)

    shares: list[dict[str, Any] | None] = []
    for start, end in pairwise(bounds):
        share: dict[str, Any] = {
            name: value[start:end] if isinstance(value, Tensor | list) and len(value) == len(sizes) else value
            for name, value in given.items()
        }
        share["pixel_values"] = pixels[offsets[start] : offsets[end]]
        if groups:
            firsts = accumulate(groups, initial=0)
            own = [size for size, first in zip(groups, firsts, strict=False) if start <= first < end]
            share["batch_num_images"] = torch.tensor(own)
        share = _unpadded(share) if start < end and pixels.ndim > 4 else share
        shares.append(_cropped(share) if share["pixel_values"].numel() else None)
    return shares


def _count_images(rows: list[tuple[int, ...]], image_token: int, total: int, groups: list[int]) -> list[int]:
    """Counts each row's images by the first rule that gives `total`, where images differ in their tokens."""
    runs = [sum(token == image_token for token, _ in groupby(row)) for row in rows]
    listed = iter(groups)
    readings = [min(count, 1) for count in runs], runs, [count and next(listed, 0) for count in runs]
    return next((counts for counts in readings if sum(counts) == total), runs)


def _unpadded(share: dict[str, Any]) -> dict[str, Any]:
    """Drops the all-zero tiles that pad a batch. Noise would turn them into image."""
    pixels = share["pixel_values"]
    real = pixels.flatten(2).any(2).any(0).nonzero()
    tiles = int(real[-1]) + 1 if len(real) else 0
    return {
        name: value[:, :tiles]
        if isinstance(value, Tensor) and name != "image_sizes" and value.shape[:2] == pixels.shape[:2]
        else value
        for name, value in share.items()
    }


def _cropped(share: dict[str, Any]) -> dict[str, Any]:
    """Drops the margins that pad a row's images to the size of another row's."""
    pixels, mask = share["pixel_values"], share.get("pixel_attention_mask")
    if mask is not None:
        real = mask.flatten(0, -3).any(0).nonzero()
        height, width = (real.amax(0) + 1).tolist()
        share = {**share, "pixel_attention_mask": mask[..., :height, :width]}
    elif "image_sizes" in share and pixels.ndim == 4:
        height, width = torch.as_tensor(share["image_sizes"]).amax(0).tolist()
    else:
        return share
    return {**share, "pixel_values": pixels[..., :height, :width]}
