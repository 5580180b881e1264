"""Lets many threads share one scheduler."""

import atexit
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress

import torch

from ..errors import InputError
from .job import Job
from .scheduler import Scheduler


class Driver:
    """Whoever waits for a job steps everyone's, so a plain call runs on its caller's thread.

    A thread of the driver's own lives for as long as there are background jobs.
    """

    def __init__(self, scheduler: Scheduler, device: torch.device) -> None:
        self.scheduler, self.device = scheduler, device
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._turnstile = threading.Lock()
        """Held by a thread that must have the lock next, which those that step would otherwise keep."""
        self._local = threading.local()
        self._background: set[Job] = set()
        self._background_lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def add(self, job: Job, background: bool = False) -> None:
        """A background job runs whether or not anybody waits for it."""
        if not background:
            return self.scheduler.add(job)
        with self._background_lock:
            self._background.add(job)
            self.scheduler.add(job)
            if not self._thread:
                self._thread = threading.Thread(target=self._serve, name="contrafuse", daemon=True)
                atexit.register(self._stop)
                self._thread.start()
        return None

    def abort(self, jobs: Iterable[Job]) -> None:
        """Frees the jobs' KV now, or at the end of the pass that is under way."""
        for job in jobs:
            self.scheduler.abort(job)
        with suppress(InputError):  # the step from which this was called will retire them
            self._exclusively(self.scheduler.retire, timeout=0)

    def run_until(self, ready: Callable[[], object]) -> None:
        self.require_usable()
        while not ready():
            with self._turnstile:
                pass
            # This never waits long, since the thread that is stepping may finish our job for us.
            self._exclusively(self.scheduler.step, timeout=0.002)

    def between_steps(self, work: Callable[[], None]) -> None:
        with self._turnstile:
            self._exclusively(work, timeout=-1)

    def require_usable(self) -> None:
        """Refuses a wait that could never end."""
        if self._process != os.getpid():
            raise InputError(
                "this request belongs to the process that this one was forked from; ask again here"
            )
        if getattr(self._local, "busy", False):
            raise InputError("an engine cannot be called from its own streamer, processor or criterion")

    @contextmanager
    def inside(self) -> Iterator[None]:
        """Marks this thread as working for the engine, which it then cannot call."""
        try:
            self._local.busy = True
            yield
        finally:
            self._local.busy = False

    def _exclusively(self, work: Callable[[], list[Job] | None], timeout: float) -> None:
        self.require_usable()
        try:
            if not self._lock.acquire(timeout=timeout):
                return
            self._local.busy = True
            with (
                torch.inference_mode(),
                torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext(),
            ):
                try:
                    self._announce(work() or [])
                except BaseException as error:
                    cause = (
                        error
                        if isinstance(error, Exception)
                        else InterruptedError("another call was interrupted")
                    )
                    self._announce(self.scheduler.interrupt(cause))
                    raise
        finally:
            self._local.busy = False
            # This runs whether or not we hold the lock, since Ctrl-C can come just after the acquire.
            with suppress(RuntimeError):
                self._lock.release()

    def _announce(self, ended: list[Job]) -> None:
        for job in ended:
            self._background.discard(job)
            if job.on_done:
                job.on_done()

    def _serve(self) -> None:
        while True:
            with suppress(BaseException):  # the running jobs have been given the error
                self.run_until(lambda: not self._background)
            with self._background_lock:
                if not self._background:
                    atexit.unregister(self._stop)
                    self._thread = None
                    return

    def _stop(self) -> None:
        """Ends the thread before the interpreter does, which would kill it in the middle of a kernel."""
        if (thread := self._thread) and thread.is_alive():
            self.abort(list(self._background))
            thread.join()
