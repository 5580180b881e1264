"""The routes."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from .completion import Completion
from .faults import ApiError
from .guard import Guard
from .service import Service
from .settings import MAX_BODY_BYTES, Access

BODY_SECONDS = 60

# nginx would otherwise hold a stream back until its buffer is full.
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
# FastAPI's own telemetry records the messages of exceptions, which may quote a prompt.
_NO_TELEMETRY: Any = dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)


def application(service: Service, access: Access) -> FastAPI:
    app = FastAPI(openapi_url=None, telemetry=_NO_TELEMETRY)
    app.add_middleware(Guard, access=access)
    model = {"id": service.defaults.name, "object": "model", "created": int(time.time()), "owned_by": "local"}
    running: set[asyncio.Task[None]] = set()  # The event loop holds its tasks only weakly.

    @app.exception_handler(HTTPException)
    async def unknown_route(request: Request, error: HTTPException) -> Response:
        routes = "POST /v1/chat/completions, and GET /v1/models, /health and /metrics"
        return ApiError(error.status_code, f"{error.detail}: this server has {routes}").response()

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [model]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        unknown = ApiError(404, f"this server has only the model {model['id']!r}", "model", "model_not_found")
        return JSONResponse(model) if name == model["id"] else unknown.response()

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        completion = Completion(service, time.perf_counter())
        try:
            body = await _admitted_body(request, service)
        except ApiError as error:
            service.metrics.requests.labels(error.status).inc()
            return error.response()
        work, watch = asyncio.create_task(completion.run(body)), asyncio.create_task(_disconnect(request))

        def end(work: asyncio.Task[None]) -> None:
            watch.cancel()
            running.discard(work)
            service.leave()
            completion.end(work.cancelled())

        running.add(work)
        work.add_done_callback(end)
        watch.add_done_callback(lambda _: work.cancel())
        # The status waits for the first token, so that a fault up to then is not hidden behind a 200.
        await completion.begun.wait()
        if completion.streams:
            return StreamingResponse(_events(completion), 200, _STREAM_HEADERS, "text/event-stream")
        return completion.error.response() if completion.error else JSONResponse(completion.whole())

    return app


async def _admitted_body(request: Request, service: Service) -> bytearray:
    """Takes a place in the queue and reads the body. If that fails, the place is given back."""
    too_large = ApiError(413, f"the body is over the limit of {MAX_BODY_BYTES:,} bytes; send smaller images")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    service.enter()
    body, whole = bytearray(), False
    try:
        with service.metrics.waiting.track_inprogress():
            async with asyncio.timeout(BODY_SECONDS):
                async for piece in request.stream():
                    body += piece
                    if len(body) > MAX_BODY_BYTES:
                        raise too_large
        whole = True
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, f"the whole body did not arrive within {BODY_SECONDS} seconds") from None
    finally:
        if not whole:
            service.leave()
    return body


async def _disconnect(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


async def _events(completion: Completion) -> AsyncIterator[str]:
    async for chunks in completion.chunks():
        yield "".join(f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n" for chunk in chunks)
    yield "data: [DONE]\n\n"
