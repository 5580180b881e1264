"""A client's images. They come from the body or from a listed host, and never from a file."""

import base64
import io
import time
import urllib.request
from collections.abc import Collection
from http.client import HTTPException

from PIL import Image, UnidentifiedImageError

from ..chat_request import ImageUrl
from ..errors import InputError
from ..prompts.images import load_image
from .settings import MAX_BODY_BYTES

MAX_IMAGES = 16
MAX_PIXELS = 100_000_000
"""For all the images of a request."""
MAX_ASPECT = 100
"""A processor that scales the shorter side up would make a thinner image enormous."""
FETCH_SECONDS = 30

# Pillow reads some other formats by starting another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
_LOW_DETAIL = (512, 512)


class RequestImages:
    """Opens the images of one request, within its limits. Only their headers are read."""

    def __init__(self, hosts: Collection[str]) -> None:
        self._hosts = hosts
        self._count = self._pixels = self._fetched = 0
        self._deadline = time.monotonic() + FETCH_SECONDS

    def open(self, given: ImageUrl) -> Image.Image:
        self._count += 1
        if self._count > MAX_IMAGES:
            raise InputError(f"the request has over {MAX_IMAGES} images; send fewer")
        try:
            image = Image.open(io.BytesIO(self._content(given.url)), formats=_FORMATS)
        except UnidentifiedImageError:
            raise InputError(f"image {self._count} is none of {', '.join(_FORMATS)}") from None
        except (OSError, ValueError, HTTPException, Image.DecompressionBombError) as error:
            raise InputError(f"cannot read image {self._count}: {error!s:.300}") from None
        self._pixels += image.width * image.height
        if self._pixels > MAX_PIXELS or max(image.size) > MAX_ASPECT * min(image.size):
            raise InputError(
                f"image {self._count} has {image.width} × {image.height} pixels; a request may have "
                f"{MAX_PIXELS:,} in all, and no side {MAX_ASPECT} times the other"
            )
        return image

    def _content(self, url: str) -> bytes:
        if url.startswith("data:"):
            return base64.b64decode(url.partition(",")[2])
        if not url.lower().startswith(("http://", "https://")):
            raise ValueError("its URL must start with data:, http:// or https://")
        content = bytearray()
        with _opener(self._hosts).open(url, timeout=FETCH_SECONDS) as response:
            while piece := response.read1(2**16):
                self._fetched += len(piece)
                if self._fetched > MAX_BODY_BYTES or time.monotonic() > self._deadline:
                    raise ValueError(
                        f"a request may fetch {MAX_BODY_BYTES:,} bytes, in {FETCH_SECONDS} seconds"
                    )
                content += piece
        return bytes(content)


def in_detail(image: Image.Image, detail: str) -> Image.Image:
    """As at OpenAI, low detail means that the image is scaled down to fit 512 × 512 pixels."""
    if detail == "low":
        image = load_image(image)
        image.thumbnail(_LOW_DETAIL)
    return image


class _ListedHosts(urllib.request.BaseHandler):
    """Sees every request before it connects, so also each one that a redirect makes."""

    def __init__(self, hosts: Collection[str]) -> None:
        self._hosts = {host.lower() for host in hosts}

    def default_open(self, request: urllib.request.Request) -> None:
        # This is the very text that the connection is made to, so no two parsers can disagree about it.
        if request.type not in ("http", "https") or request.host.lower() not in self._hosts:
            raise ValueError(
                "this server does not fetch from that host; send a data: URL, "
                "or have its operator add --allow-image-host"
            )


def _opener(hosts: Collection[str]) -> urllib.request.OpenerDirector:
    return urllib.request.build_opener(_ListedHosts(hosts))
