"""Converts an array of any dtype, range and layout to an 8-bit image, or says why it is not one."""

import numpy as np
from torch import Tensor

_CHANNELS = range(1, 5)
# Fractions that reach just over 1 are an overshoot or a high dynamic range, which 0..255 would show as black.
_DIMMEST_PEAK = 16


def channels_last(source: np.ndarray | Tensor) -> np.ndarray:
    """Returns [height, width] or [height, width, 2 to 4], which may share the source's memory.

    Where both ends could be the channels, they are an array's last axis and a tensor's first.
    """
    if isinstance(source, Tensor):
        array = (source.float() if source.is_floating_point() else source).numpy(force=True)
    else:
        array = np.asarray(source)
    if array.ndim == 2:
        return array
    first, last = (array.ndim == 3 and array.shape[axis] in _CHANNELS for axis in (0, -1))
    if not (first or last):
        raise ValueError(
            f"its shape is {array.shape}; give one image as [height, width], or with 1 to 4 channels "
            "first or last"
        )
    if first and (isinstance(source, Tensor) or not last):
        array = np.moveaxis(array, 0, -1)
    return array[..., 0] if array.shape[-1] == 1 else array


def eight_bit(array: np.ndarray) -> np.ndarray:
    """Scales floats in 0..1, booleans and 16-bit values to 0..255, and keeps other numbers in that range."""
    kind = array.dtype.kind
    if array.dtype == np.uint8:
        return array
    if kind not in "biuf":
        raise ValueError(f"its dtype is {array.dtype}; give integers or floats")
    low, high = float(array.min()), float(array.max())
    if not np.isfinite([low, high]).all():
        raise ValueError("it holds NaN or infinite values; replace them")
    if kind in "bf" and low >= -0.5 / 255 and high <= 255.5 / 255:
        return np.asarray(np.rint(array.astype(np.float32) * 255).clip(0, 255), np.uint8)
    if kind == "u" and array.itemsize == 2 and high > 255:
        return np.asarray(array >> 8, np.uint8)
    if low >= -0.5 and high < 255.5 and (high >= _DIMMEST_PEAK or not (array % 1).any()):
        return np.asarray(np.rint(array), np.uint8)
    raise ValueError(
        f"its {array.dtype.name} values run from {low:g} to {high:g}; "
        "scale or clip them to floats in 0..1, or to uint8"
    )
