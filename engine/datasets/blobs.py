"""A row's fields as an output holds them: in JSON's types, and with a digest in the place of each image."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

from ..prompts.images import is_inline

# An image is a whole value, or a string within the JSON that a CSV cell holds.
_CANDIDATE = re.compile(r'[^"]+')


def without_blobs(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(name): without_blobs(own) for name, own in value.items()}
    if isinstance(value, list | tuple):
        return list(map(without_blobs, value))
    if isinstance(value, bytes):
        return f"<{len(value)} bytes, sha256 {hashlib.sha256(value).hexdigest()[:16]}>"
    if isinstance(value, str):
        return _CANDIDATE.sub(_digest_if_image, value)
    return value if isinstance(value, int | float | None) else str(value)


def _digest_if_image(found: re.Match[str]) -> str:
    content = found[0].strip().replace("\\/", "/")
    return without_blobs(content.encode(errors="surrogatepass")) if is_inline(content) else found[0]
