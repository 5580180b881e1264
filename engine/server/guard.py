"""Turns away web pages, foreign host names and wrong keys, before any body is read."""

from secrets import compare_digest

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from .faults import ApiError
from .settings import Access


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._key = app, access.api_key
        self._names = {"localhost", "127.0.0.1", "::1", access.host.lower(), *map(_name, access.names)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> ApiError | None:
        headers, (own_address, _) = Headers(scope=scope), scope["server"]
        # A page can point a name of its own at this address. Its requests then count as its own origin's.
        if _name(headers.get("host", "")) not in {*self._names, own_address}:
            return ApiError(403, "this server does not go by that Host; its operator can add --allow-host")
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            return ApiError(403, "this server answers no web page")
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if self._key and scope["path"] != "/health":
            is_right = compare_digest(key.strip().encode("latin-1"), self._key.encode())
            if scheme.lower() != "bearer" or not is_right:
                return ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
        return None


def _name(host: str) -> str:
    """Returns the name or the address without its port."""
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return name.lower()
