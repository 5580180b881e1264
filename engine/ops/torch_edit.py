"""What an attention edit adds to the scores of image keys, in torch."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..errors import InputError
from ..rules import AttentionEdit


def gain_bias(scores: Tensor, mean_gain: Tensor | float, own_gain: Tensor | float) -> Tensor:
    """Returns the two built-in terms, for scores whose first axis is the heads."""
    sizes = scores.abs()
    return mean_gain * sizes.mean(0) + own_gain * sizes


def edit_bias(scores: Tensor, images: Tensor, edit: AttentionEdit, layer: int, first_step: int) -> Tensor:
    """Returns all that the edit adds to the float32 scores [heads, queries, keys] of successive steps.

    `images` is bool [queries, keys], and marks the image keys that each query sees.
    """
    bias = torch.where(images, gain_bias(scores, edit.mean_gain, edit.own_gain), 0)
    if edit.bias is not None:
        for query, seen in enumerate(images):
            if len(keys := seen.nonzero()[:, 0]):
                added = _call(edit.bias, scores[:, query].index_select(1, keys), layer, first_step + query)
                bias[:, query].index_add_(1, keys, added)
    return bias


def _call(function: Callable[[Tensor, int, int], Tensor], scores: Tensor, layer: int, step: int) -> Tensor:
    """Every fault of the caller's function becomes an InputError, so that no backend is blamed for it."""
    culprit, shape = f"the attention edit's bias, in layer {layer} at step {step},", scores.shape
    try:
        result = function(scores, layer, step)
    except Exception as error:
        raise InputError(f"{culprit} raised {type(error).__name__}: {error}") from error
    wanted = f"return a real tensor that broadcasts to [heads, image keys], here {list(shape)}"
    if not isinstance(result, Tensor | int | float):
        raise InputError(f"{culprit} returned {type(result).__name__}; {wanted}")
    try:
        bias = torch.as_tensor(result, dtype=torch.float32, device=scores.device).expand(shape)
    except RuntimeError as error:
        raise InputError(
            f"{culprit} returned the shape {list(torch.as_tensor(result).shape)}; {wanted}"
        ) from error
    if not (bias < torch.inf).all():
        raise InputError(f"{culprit} returned NaN or +inf; return finite values, or -inf to hide a key")
    return bias
