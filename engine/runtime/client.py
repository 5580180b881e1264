"""Runs a stream of jobs for one caller, and holds only a window of it."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any, TypeVar

from .driver import Driver
from .job import Job

# Each job holds its pixels, so no more are made while this many prompt tokens wait for their first answer.
_BACKLOG_TOKENS = 2048

AnyJob = TypeVar("AnyJob", bound=Job)


def run_jobs(
    driver: Driver, jobs: Iterable[AnyJob | Exception], background: bool = False
) -> Generator[tuple[int, AnyJob | Exception], None, None]:
    """Gives each job with its index as it finishes, or why it could not be made or run.

    The jobs' notifications are delivered on the caller's thread. Closing this aborts the jobs that remain.
    """
    numbered, more = enumerate(jobs), True
    live: dict[int, AnyJob] = {}

    def wants_more() -> bool:
        if not more or len(live) >= driver.scheduler.max_batch:
            return False
        return sum(job.prompt_tokens for job in live.values() if not job.answering) < _BACKLOG_TOKENS

    try:
        while more or live:
            driver.run_until(
                lambda: wants_more() or any(job.done or job.notifications for job in live.values())
            )
            for index, job in list(live.items()):
                done = job.done
                if job.notifications:
                    _deliver(driver, job)
                if done:
                    # The error's traceback holds the job, so a job that kept its error would outlive this.
                    error, job.error = live.pop(index).error, None
                    yield index, error or job
            if wants_more():
                index, made = next(numbered, (0, None))
                if isinstance(made, Exception):
                    yield index, made
                elif more := made is not None:
                    live[index] = made
                    driver.add(made, (lambda: None) if background else None)
    finally:
        driver.abort(live.values())


def _deliver(driver: Driver, job: Job) -> None:
    try:
        while job.notifications:
            driver.call_back(job.notifications.popleft())
    except Exception as error:
        job.fail(error)
        job.notifications = deque(maxlen=0)
        driver.abort([job])


def ordered(results: Generator[tuple[int, Any], None, None]) -> list[Any]:
    """Returns the results by index. It raises the first error, which aborts the rest."""
    found = {}
    with closing(results):
        for index, result in results:
            if isinstance(result, Exception):
                raise result
            found[index] = result
    return [found[index] for index in range(len(found))]


@contextmanager
def ending_streamer(streamer: Any) -> Iterator[None]:
    """Ends a streamer whatever happens, so that a thread which reads it is not left waiting."""
    try:
        yield
    finally:
        if streamer is not None:
            streamer.end()
