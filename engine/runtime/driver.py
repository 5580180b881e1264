"""Lets many threads share one scheduler."""

import atexit
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch

from ..errors import InputError
from ..ops.openmp import release_threads
from .job import Job
from .scheduler import Scheduler

_POLL_SECONDS = 0.002
# A client's next request often follows at once, and new threads take some 10 ms to spread over the cores.
_LINGER_SECONDS = 0.5


class Driver:
    """Whoever waits for a job steps everyone's, so a plain call runs on its caller's thread.

    For as long as there are background jobs, a thread of the driver's own does the stepping instead.
    """

    def __init__(self, scheduler: Scheduler, device: torch.device) -> None:
        self.scheduler, self.device = scheduler, device
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._priority = threading.Lock()
        """A thread holds this to get the lock next, which one that steps would otherwise take again."""
        self._local = threading.local()
        self._stream: torch.cuda.Stream | None = None
        self._background: dict[Job, Callable[[], object]] = {}
        self._background_lock = threading.Condition(threading.Lock())
        self._thread: threading.Thread | None = None
        self._exiting = False
        release_threads()  # the thread that loaded the model need not be the one that runs it

    @property
    def in_callback(self) -> bool:
        """Whether this thread is running a caller's code for the engine, and so cannot wait for it."""
        return getattr(self._local, "busy", False)

    def add(self, job: Job, on_done: Callable[[], object] | None = None) -> None:
        """With `on_done`, the job runs in the background, whether or not anybody waits for it."""
        if not on_done:
            self.scheduler.add(job)
            return
        if self.device.type == "cpu":
            release_threads()
        with self._background_lock:
            if self._exiting:
                raise RuntimeError("the engine takes no more requests, since the interpreter is exiting")
            if not self._thread:
                thread = threading.Thread(target=self._serve, name="contrafuse", daemon=True)
                thread.start()
                self._thread = thread
                atexit.register(self._stop)
            self._background[job] = on_done
            self.scheduler.add(job)
            self._background_lock.notify()

    def abort(self, jobs: Iterable[Job]) -> None:
        """Frees the jobs' KV now, or at the end of the pass that is under way."""
        for job in jobs:
            self.scheduler.abort(job)
        if not self.in_callback and self._process == os.getpid():
            self._exclusively(self.scheduler.retire, timeout=0)

    def run_until(self, ready: Callable[[], object]) -> None:
        self.require_usable()
        while not ready():
            if not self._background or self._thread is threading.current_thread():
                with self._priority:
                    pass
                # This never waits long, since another thread that is stepping may finish our job for us.
                self._exclusively(self.scheduler.step, timeout=_POLL_SECONDS)
            else:
                time.sleep(_POLL_SECONDS)

    def between_steps(self, work: Callable[[], None]) -> None:
        self.require_usable()
        with self._priority:
            self._exclusively(work, timeout=-1)

    def require_usable(self) -> None:
        """Refuses a wait that could never end."""
        if self._process != os.getpid():
            raise InputError("this request belongs to the process that this one was forked from; ask again")
        if self.in_callback:
            raise InputError("an engine cannot be called from its own streamer, processor or criterion")

    def call_back(self, callback: Callable[[], object]) -> None:
        try:
            self._local.busy = True
            callback()
        finally:
            self._local.busy = False

    def _exclusively(self, work: Callable[[], list[Job] | None], timeout: float) -> None:
        try:
            if not self._lock.acquire(timeout=timeout):
                return
            self._local.busy = True
            try:
                with self._torch_state():
                    self._announce(work() or [])
            except BaseException as error:
                interrupted = InterruptedError("another call was interrupted")
                self.scheduler.interrupt(error if isinstance(error, Exception) else interrupted)
                self._announce([job for job in list(self._background) if job.done])
                raise
        finally:
            # Ctrl-C can land in any Python call, so none comes before the release, which always runs.
            self._local.busy = False
            try:  # noqa: SIM105
                self._lock.release()
            except RuntimeError:
                pass

    @contextmanager
    def _torch_state(self) -> Iterator[None]:
        """Keeps what is set on the thread that happens to step out of the caches that everyone shares."""
        with torch.inference_mode(), ExitStack() as stack:
            if self.scheduler.worker.capabilities.packs_branches and torch.is_autocast_enabled(
                self.device.type
            ):
                stack.enter_context(torch.autocast(self.device.type, enabled=False))
            if self.device.type == "cuda":
                stack.enter_context(torch.cuda.device(self.device))
                previous, self._stream = self._stream, torch.cuda.current_stream()
                if previous is not None and previous != self._stream:
                    self._stream.wait_stream(previous)
            yield

    def _announce(self, ended: list[Job]) -> None:
        for job in ended:
            if on_done := self._background.get(job):
                on_done()
                del self._background[job]

    def _serve(self) -> None:
        while True:
            with self._background_lock:
                if not self._background_lock.wait_for(lambda: self._background, _LINGER_SECONDS):
                    atexit.unregister(self._stop)
                    self._thread = None
                    return
            with suppress(BaseException):  # the running jobs have been given the error
                self.run_until(lambda: not self._background)

    def _stop(self) -> None:
        """Ends the thread before the interpreter does, which would kill it in the middle of a kernel."""
        if (thread := self._thread) and thread.is_alive():
            with self._background_lock:
                self._exiting = True
            self.abort(list(self._background))
            thread.join()
