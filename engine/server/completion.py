"""One chat completion, from its body to its last token. It never waits for its client to read."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator
from concurrent.futures import Future
from typing import Any

from ..runtime.handle import Handle
from ..runtime.reply import Reply
from .answer import Answer, Piece
from .faults import ApiError
from .question import Question
from .service import Service


class Completion:
    def __init__(self, service: Service, arrived: float) -> None:
        self._service, self._arrived = service, arrived
        self._id, self._created = f"chatcmpl-{uuid.uuid4().hex}", int(time.time())
        self._question: Question
        self._handles: list[Handle] = []
        self._answers: list[Answer] = []
        self._prompt_tokens = 0
        self._chunks: asyncio.Queue[dict[str, Any] | None] = asyncio.Queue()
        self.begun = asyncio.Event()
        """It is set at a stream's first chunk, or else at the end."""
        self.streams = False
        """Whether there are chunks."""
        self.error: ApiError | None = None

    async def run(self, body: bytearray) -> None:
        """Cancelling this frees all that the request holds in the engine."""
        service, metrics = self._service, self._service.metrics
        try:
            with metrics.waiting.track_inprogress():
                self._question = await asyncio.wrap_future(service.parsers.submit(service.question, body))
                body.clear()
                await service.turns.acquire()
            submitting = service.readers.submit(self._submit)
            try:
                with metrics.running.track_inprogress():
                    await asyncio.wrap_future(submitting)
                    await self._follow_all()
            finally:
                service.turns.release()
                submitting.add_done_callback(self._cancel)
        except Exception as error:
            self.error = ApiError.of(error)
            # Its frames hold the body and the images, in cycles that only the collector would free.
            error.__traceback__ = error.__context__ = error.__cause__ = None

    def end(self, cancelled: bool) -> None:
        """Is called once `run` has ended, in whatever way, or if it never started."""
        if cancelled:
            self.error = ApiError(499, "the client has gone")
        self._service.metrics.requests.labels(self.error.status if self.error else 200).inc()
        self._chunks.put_nowait(None)
        self.begun.set()

    def whole(self) -> dict[str, Any]:
        logprobs = self._question.request.logprobs
        choices = [answer.choice("message", answer.pieces, logprobs, last=True) for answer in self._answers]
        return self._envelope("chat.completion", choices, self._usage()) | self._method()

    async def chunks(self) -> AsyncIterator[list[dict[str, Any]]]:
        """Gives those that are ready together. A fault after the first chunk becomes the last."""
        ready: list[dict[str, Any]] = []
        while chunk := await self._chunks.get():
            ready.append(chunk)
            if self._chunks.empty():
                yield ready
                ready = []
        if self.error:
            ready.append(self.error.body())
        elif self._question.request.stream_options.include_usage:
            ready.append(self._envelope("chat.completion.chunk", [], self._usage()))
        yield ready

    def _submit(self) -> None:
        for task in self._question.tasks():
            self._handles.append(self._service.engine.submit(task))

    def _cancel(self, submitting: Future[None]) -> None:
        """It waits for `_submit` to end, since a thread cannot be stopped halfway."""
        while self._handles:
            self._handles.pop().cancel()

    async def _follow_all(self) -> None:
        stops, self._prompt_tokens = self._question.request.stop, self._handles[0].prompt_tokens
        self._answers = [Answer(at, stops, self._service.vocabulary) for at in range(len(self._handles))]
        try:
            async with asyncio.TaskGroup() as group:
                for handle, answer in zip(self._handles, self._answers, strict=True):
                    group.create_task(self._follow(handle, answer))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _follow(self, handle: Handle, answer: Answer) -> None:
        metrics, request = self._service.metrics, self._question.request
        try:
            if not request.stream:
                await handle  # Waking for each step would take time from decoding.
            async for step in handle:
                self._send(answer, answer.add(step))
            reply = handle.result()
            assert isinstance(reply, Reply)
            metrics.reuse(reply.stats)
            self._send(answer, answer.finish(reply.finish_reason))
            first = handle.first_step_at or self._arrived
            metrics.time(first - self._arrived, len(answer.steps), time.perf_counter() - first)
        finally:
            metrics.count(answer.steps)

    def _send(self, answer: Answer, piece: Piece) -> None:
        request, last = self._question.request, answer.finish_reason is not None
        if request.stream and (any(piece) or last or piece is answer.pieces[0]):
            chunk = self._envelope(
                "chat.completion.chunk", [answer.choice("delta", [piece], request.logprobs, last)]
            )
            self._chunks.put_nowait(chunk if self.streams else chunk | self._method())
            self.streams = True
            self.begun.set()

    def _envelope(self, kind: str, choices: list[dict[str, Any]], usage: object = None) -> dict[str, Any]:
        about = {
            "id": self._id,
            "object": kind,
            "created": self._created,
            "model": self._service.defaults.name,
        }
        return about | {"choices": choices, "usage": usage}

    def _method(self) -> dict[str, Any]:
        return {"contrafuse": {"method": self._question.described}}

    def _usage(self) -> dict[str, int]:
        prompt, answers = self._prompt_tokens, sum(len(answer.steps) for answer in self._answers)
        return {"prompt_tokens": prompt, "completion_tokens": answers, "total_tokens": prompt + answers}
