"""A row's fields as an output holds them: in JSON's types, and with a digest in the place of each image."""

import hashlib
from collections.abc import Mapping
from typing import Any

from ..prompts.images import is_inline


def without_blobs(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(name): without_blobs(own) for name, own in value.items()}
    if isinstance(value, list | tuple):
        return list(map(without_blobs, value))
    if is_inline(value):
        content = value if isinstance(value, bytes) else value.encode(errors="surrogatepass")
        return f"<{len(content)} bytes, sha256 {hashlib.sha256(content).hexdigest()[:16]}>"
    return value if isinstance(value, str | int | float | None) else str(value)
