"""A request that runs in the background."""

import asyncio
import time
import weakref
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from typing import Any

from .driver import Driver
from .job import Job
from .reply import Choice, Reply, Step

_Link = Future["tuple[Step, _Link] | None"]


class Handle:
    """Iterate over it for the steps, or await it for the result. The request never waits for its consumer.

    Every iteration starts at the first step. It raises the request's error, and simply ends after `cancel`.
    """

    def __init__(self, driver: Driver, job: Job, result: Callable[[], Reply | Choice]) -> None:
        self._driver = driver
        self.prompt_tokens = job.prompt_tokens
        """The length of the request's prompt, with its image tokens."""
        self.first_step_at: float | None = None
        """When the first step came, by `time.perf_counter`."""
        self._future: Future[Reply | Choice] = Future()
        self._first = self._last = _link()
        # A handle that is kept must not keep the job, which holds the request's pixels.
        self._future.add_done_callback(partial(_abort_if_cancelled, driver, weakref.ref(job)))
        job.on_step, job.notifies_at_once = self._add, True
        driver.add(job, on_done=partial(self._finish, job, result))

    def result(self, timeout: float | None = None) -> Reply | Choice:
        """Waits for the end. It raises the request's error, `CancelledError` or `TimeoutError`."""
        self._driver.require_usable()
        return self._future.result(timeout)

    def cancel(self) -> bool:
        """Ends the request and frees its KV. Returns False if it had already ended by itself."""
        return self._future.cancel()

    def done(self) -> bool:
        return self._future.done()

    def __await__(self) -> Generator[Any, None, Reply | Choice]:
        """Cancelling the task that awaits cancels the request too."""
        self._driver.require_usable()
        return asyncio.wrap_future(self._future).__await__()

    def __iter__(self) -> Iterator[Step]:
        self._driver.require_usable()
        link = self._first
        while (found := link.result()) and not self._future.cancelled():
            step, link = found
            yield step
        self._raise_error()

    async def __aiter__(self) -> AsyncIterator[Step]:
        self._driver.require_usable()
        link = self._first
        while found := link.result() if link.done() else await asyncio.wrap_future(link):
            if self._future.cancelled():
                break
            step, link = found
            yield step
        self._raise_error()

    def _add(self, step: Step) -> None:
        self.first_step_at = self.first_step_at or time.perf_counter()
        link, self._last = self._last, _link()
        link.set_result((step, self._last))

    def _finish(self, job: Job, result: Callable[[], Reply | Choice]) -> None:
        with suppress(InvalidStateError):  # it has been cancelled
            try:
                if job.error:
                    raise job.error
                self._future.set_result(result())
            except Exception as error:
                self._future.set_exception(error)
        if not self._last.done():
            self._last.set_result(None)

    def _raise_error(self) -> None:
        if not self._future.cancelled():
            self._future.result()


def _abort_if_cancelled(driver: Driver, job: Callable[[], Job | None], future: Future[Any]) -> None:
    if future.cancelled() and (alive := job()):
        driver.abort([alive])


def _link() -> _Link:
    """Returns a future of a step and the next link, which a consumer that gives up cannot cancel."""
    link: _Link = Future()
    link.set_running_or_notify_cancel()
    return link
