"""Errors in the form that OpenAI's clients read."""

import logging
import traceback
from dataclasses import dataclass
from typing import Any

import torch
from starlette.responses import JSONResponse

from ..chat_request import FieldError
from ..errors import InputError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


@dataclass
class ApiError(Exception):
    """Clients try again after 408, 429 and 5xx, so a fault in a request has none of those."""

    status: int
    message: str
    param: str | None = None
    code: str | None = None

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, InputError):
            return cls(400, str(error), error.args[1] if isinstance(error, FieldError) else None)
        # An exception's message may quote a prompt, so the log gets only its kind and its place.
        frames = "".join(traceback.format_tb(error.__traceback__))
        logging.getLogger("contrafuse").error("a request failed with %s:\n%s", type(error).__name__, frames)
        if isinstance(error, torch.OutOfMemoryError | MemoryError):
            return cls(503, "the server ran out of memory; try again, or send fewer or smaller images")
        return cls(500, f"the server failed with {type(error).__name__}; its log says where")

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        return JSONResponse(self.body(), self.status, headers)
