"""OpenAI-compatible servers as processes on the loopback interface, and a client that times them."""

import base64
import json
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

from contrafuse.errors import InputError

_HOST = "127.0.0.1"
_START_SECONDS = 600


class Ask(NamedTuple):
    prompt: str
    image: Path | None
    max_tokens: int


class Answered(NamedTuple):
    first_token_s: float
    prompt_tokens: int
    tokens: int


@contextmanager
def running(command: Sequence[object], log: Path) -> Iterator[int]:
    """Starts a server that takes `--host` and `--port`, and gives its port once it is healthy."""
    with socket.create_server((_HOST, 0)) as free:
        port = free.getsockname()[1]
    words = [*map(str, command), "--host", _HOST, "--port", str(port)]
    with log.open("w") as file, subprocess.Popen(words, stdout=file, stderr=file) as process:
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _is_healthy(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    last = log.read_text(errors="replace").strip().rpartition("\n")[2]
                    raise InputError(f"`{' '.join(words[:5])} …` did not start: {last}")
                time.sleep(0.2)
            yield port
        finally:
            process.kill()


def streamed(port: int, model: str, ask: Ask) -> Answered:
    """Decodes greedily. The clock starts before the image is read."""
    began, first, usage = time.perf_counter(), None, None
    parts: list[object] = [{"type": "text", "text": ask.prompt}]
    if ask.image:
        url = f"data:image/jpeg;base64,{base64.b64encode(ask.image.read_bytes()).decode()}"
        parts.insert(0, {"type": "image_url", "image_url": {"url": url}})
    body = {"model": model, "messages": [{"role": "user", "content": parts}], "max_tokens": ask.max_tokens}
    body |= {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    with closing(HTTPConnection(_HOST, port)) as connection:
        connection.request(
            "POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"}
        )
        response = connection.getresponse()
        if response.status != 200:
            raise InputError(f"a server answered with the status {response.status}: {response.read(300)!r}")
        for chunk in (json.loads(line[5:]) for line in response if line.startswith(b"data: {")):
            usage = chunk.get("usage") or usage
            if any(c["delta"].get("content") or c.get("finish_reason") for c in chunk.get("choices", ())):
                first = first or time.perf_counter() - began
    if not (first and usage):
        raise InputError("a server's stream ended without an answer or its usage")
    return Answered(first, usage["prompt_tokens"], usage["completion_tokens"])


def _is_healthy(port: int) -> bool:
    with suppress(ConnectionError), closing(HTTPConnection(_HOST, port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False
