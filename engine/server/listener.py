"""The server's socket, and its life under uvicorn."""

import os
import signal
import socket
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp

from ..errors import InputError

DRAIN_SECONDS = 600
"""How long running answers may take after SIGTERM."""


def bound(host: str, port: int) -> socket.socket:
    """Claims the port, so that a taken one shows before the model loads. It refuses connections so far."""
    try:
        # asyncio turns Nagle's delay off only on a socket that names its protocol.
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
        listener.bind(address)
    except OSError as error:
        raise InputError(f"cannot listen on {host} port {port}: {error.strerror}") from None
    return listener


def serve(app: ASGIApp, listener: socket.socket, ready: Callable[[str], None]) -> None:
    """Answers until SIGTERM or Ctrl-C, and then until the running answers have ended."""
    config = uvicorn.Config(
        app,
        access_log=False,  # A URL may hold whatever its client put there.
        log_level="warning",
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,  # A balancer reuses idle connections for a minute.
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    server = uvicorn.Server(config)
    # uvicorn raises the signal again once it has drained. This handler makes that an ordinary exit.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    listener.listen(config.backlog)
    host, port, *_ = listener.getsockname()
    ready(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
    server.run([listener])
