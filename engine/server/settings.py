"""What the operator decides. It imports nothing heavy, so a fault in it is found before the model loads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from ipaddress import ip_address
from typing import TYPE_CHECKING, Any

from ..errors import InputError

if TYPE_CHECKING:
    from ..methods.registry import AnyMethod

MAX_BODY_BYTES = 32 * 2**20
MAX_VALUES = 250_000
"""A parsed value takes fifty times the bytes of its text, so commas and brackets are counted first."""


@dataclass(frozen=True)
class Access:
    """Who may ask, and where the server may fetch images from."""

    host: str = "127.0.0.1"
    api_key: str | None = field(default=None, repr=False)
    keyless: bool = False
    """The operator has waived the key on an address that other machines reach."""
    names: Sequence[str] = ()
    """Further names by which clients may call this server."""
    image_hosts: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not (self.api_key or self.keyless or _is_loopback(self.host)):
            raise InputError(
                f"other machines can reach --host {self.host!r}, so it needs a key; "
                "set CONTRAFUSE_API_KEY, or waive that with --no-api-key"
            )
        for name in (*self.names, *self.image_hosts):
            if not name or any(mark in name for mark in "/*@ "):
                raise InputError(f"{name!r} is not a host; give one name or address, as in example.com")


@dataclass(frozen=True)
class Defaults:
    """What a request gets where it says nothing."""

    name: str
    """The model's name in the protocol."""
    method: "AnyMethod"
    options: Mapping[str, Any]
    """Those of `Engine.chat`, apart from sampling."""
    sampling: Mapping[str, Any]
    """`temperature`, `top_k` and `top_p`."""
    system: str | None = None


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
