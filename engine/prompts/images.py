"""Reads an image as a viewer shows it."""

import base64
import io
import os
from collections.abc import Iterable, Iterator
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from ..errors import InputError
from .arrays import channels_last, eight_bit

MAX_PIXELS = 2 * 89_478_485  # where Pillow itself refuses a file
MAX_REQUEST_PIXELS = 2**30
MAX_DOWNLOAD = 256 * 2**20

ImageSource = Image.Image | str | os.PathLike[str] | bytes | np.ndarray | Tensor


def load_image(source: ImageSource) -> Image.Image:
    """Returns a new, upright 8-bit RGB image, on white where the source is transparent.

    A string is a path, or an http(s) or data URL. A file is read at its first frame, and a PIL image at its
    current one.
    """
    name = f"image {str(source)[:200]!r}" if isinstance(source, str | os.PathLike) else "the image"
    try:
        if isinstance(source, np.ndarray | Tensor):
            array = channels_last(source)
            _check_size(array.shape[1], array.shape[0])
            source = Image.fromarray(eight_bit(array))
        if isinstance(source, Image.Image):
            return _as_shown(source)
        with Image.open(_file(source)) as image:
            return _as_shown(image)
    except UnidentifiedImageError:
        raise InputError(f"{name} is not in an image format that Pillow reads") from None
    except Image.DecompressionBombError as error:
        raise InputError(f"cannot read {name}: {str(error).partition(',')[0]}; scale it down") from None
    except (OSError, ValueError, TypeError, SyntaxError, HTTPException) as error:
        raise InputError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None


def load_images(sources: Iterable[ImageSource]) -> Iterator[Image.Image]:
    """Loads one request's images one at a time, and refuses them once they have too many pixels."""
    pixels = 0
    for count, image in enumerate(map(load_image, sources), 1):
        pixels += image.width * image.height
        if pixels > MAX_REQUEST_PIXELS:
            raise InputError(
                f"the first {count} images have {pixels:,} pixels, and the limit for a request is "
                f"{MAX_REQUEST_PIXELS:,}; use fewer or smaller images"
            )
        yield image


def is_url(source: object) -> bool:
    return isinstance(source, str) and source.startswith(("http://", "https://", "data:"))


def _file(source: object) -> Path | io.BytesIO:
    if isinstance(source, str) and source.startswith("data:"):
        source = base64.b64decode(source.partition(",")[2])
    elif isinstance(source, str) and is_url(source):
        with urlopen(source, timeout=60) as response:
            source = response.read(MAX_DOWNLOAD + 1)
        if len(source) > MAX_DOWNLOAD:
            raise ValueError(f"it is larger than the limit of {MAX_DOWNLOAD:,} bytes")
    if not isinstance(source, str | os.PathLike | bytes):
        raise ValueError(f"expected a PIL image, an array, a path or a URL, not {type(source).__name__}")
    return io.BytesIO(source) if isinstance(source, bytes) else Path(source)


def _check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise ValueError(f"it has {width} × {height} pixels; the limit is 1 to {MAX_PIXELS:,}")


def _as_shown(image: Image.Image) -> Image.Image:
    _check_size(*image.size)
    sixteen_bit = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
    image = ImageOps.exif_transpose(image)  # This always copies, so the caller may reuse the original.
    # `convert` would clip these modes to 0..255 without scaling them.
    if sixteen_bit:
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        image = Image.fromarray(eight_bit(np.asarray(image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
