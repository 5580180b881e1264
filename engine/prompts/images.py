"""Reads an image as a viewer shows it."""

import base64
import io
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any, TypeGuard
from urllib.parse import urlsplit
from urllib.request import url2pathname, urlopen

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from ..errors import InputError
from .arrays import channels_last, eight_bit

MAX_PIXELS = 2 * 89_478_485  # where Pillow itself refuses a file
MAX_REQUEST_PIXELS = 2**30
MAX_DOWNLOAD = 256 * 2**20

ImageSource = Image.Image | str | os.PathLike[str] | bytes | np.ndarray | Tensor

# How JPEG, PNG, GIF, WebP, BMP and TIFF files begin in base64. No path is this long without a dot in it.
_BASE64 = re.compile(r"(?:/9j/|iVBORw0K|R0lGOD|UklGR|Qk[0-3]|SUkqA|TU0AK)[\w+/=\r\n]{40,}\Z", re.ASCII)


def load_image(source: ImageSource, admit: Callable[[int], object] = int) -> Image.Image:
    """Returns a new, upright 8-bit RGB image, on white where the source is transparent.

    A string is a path, base64, or an http(s), file or data URL. A file is read at its first frame, and a PIL
    image at its current one. `admit` is shown the number of pixels before they are decoded, and may raise.
    """
    source = plain_source(source)
    is_named = isinstance(source, str | os.PathLike) and not is_inline(source)
    name = f"image {str(source)[:200]!r}" if is_named else "the image"
    try:
        if isinstance(source, np.ndarray | Tensor):
            array = channels_last(source)
            _check_size(array.shape[1], array.shape[0])
            source = Image.fromarray(eight_bit(array))
        if isinstance(source, Image.Image):
            return _as_shown(source, admit)
        with Image.open(_file(source)) as image:
            return _as_shown(image, admit)
    except _TooManyPixelsError:
        raise
    except UnidentifiedImageError:
        raise InputError(f"{name} is not in an image format that Pillow reads") from None
    except Image.DecompressionBombError as error:
        raise InputError(f"cannot read {name}: {str(error).partition(',')[0]}; scale it down") from None
    except (OSError, ValueError, TypeError, SyntaxError, HTTPException) as error:
        raise InputError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None


class _TooManyPixelsError(InputError):
    pass


def load_images(sources: Sequence[ImageSource]) -> Iterator[Image.Image]:
    """Loads one request's images one at a time. If they have too many pixels, their headers show it first."""
    counts: list[int] = []

    def admit(pixels: int) -> None:
        counts.append(pixels)
        if sum(counts) > MAX_REQUEST_PIXELS:
            raise _TooManyPixelsError(
                f"the first {len(counts)} images have {sum(counts):,} pixels, and the limit for a request is "
                f"{MAX_REQUEST_PIXELS:,}; use fewer or smaller images"
            )

    for source in sources if len(sources) * MAX_PIXELS > MAX_REQUEST_PIXELS else ():
        admit(_pixels_by_header(plain_source(source)))
    counts.clear()
    return (load_image(source, admit) for source in sources)


def plain_source(source: Any) -> Any:
    """Turns a file URL into its path, and an image as a dataset stores it into its bytes or else its path."""
    if isinstance(source, Mapping) and source.keys() & {"bytes", "path"}:
        source = source.get("bytes") or source.get("path") or source.get("url")
    if isinstance(source, str) and source.startswith("file:"):
        url = urlsplit(source)
        host = "" if url.netloc in ("", "localhost") else url.netloc
        return url2pathname(host + url.path)
    return source


def is_inline(source: object) -> bool:
    """Returns whether this is an image's content, and not where to find it."""
    if isinstance(source, str):
        return bool(re.match(r"data:[\w.+/;=-]*,", source) or _BASE64.match(source))
    return isinstance(source, bytes)


def _pixels_by_header(source: object) -> int:
    """Returns 0 for what can be read only once, such as a pipe or a URL, and for what loading will refuse."""
    with suppress(OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        if isinstance(source, Image.Image):
            return source.width * source.height
        if is_inline(source) or (isinstance(source, str | os.PathLike) and Path(source).is_file()):
            with Image.open(_file(source)) as image:
                return image.width * image.height
    return 0


def is_url(source: object) -> bool:
    return isinstance(source, str) and source.startswith(("http://", "https://", "data:"))


def is_path(source: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(source, str | os.PathLike) and not (is_url(source) or is_inline(source))


def _file(source: object) -> Path | io.BytesIO:
    if isinstance(source, str) and source.startswith("data:"):
        source = base64.b64decode(source.partition(",")[2])
    elif isinstance(source, str) and is_inline(source):
        source = base64.b64decode(source)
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


def _as_shown(image: Image.Image, admit: Callable[[int], object]) -> Image.Image:
    _check_size(*image.size)
    admit(image.width * image.height)
    sixteen_bit = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
    image = _upright(image)
    # `convert` would clip these modes to 0..255 without scaling them.
    if sixteen_bit:
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        image = Image.fromarray(eight_bit(np.asarray(image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _upright(image: Image.Image) -> Image.Image:
    """Returns a copy, so that the caller may reuse the original."""
    copy, orientation = image.copy(), ExifTags.Base.Orientation
    # Pillow would write the other tags back, and fail on one that a camera has given the wrong type.
    copy.info = {key: value for key, value in copy.info.items() if not str(key).endswith("exif")}
    copy.getexif()[orientation] = image.getexif().get(orientation, 1)
    ImageOps.exif_transpose(copy, in_place=True)
    return copy
