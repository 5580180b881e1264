"""Feeds a stream of work through the loop, holding only a window of it."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any

from .job import Job
from .loop import Loop

# Jobs made before they are asked for. Each holds its pixels.
_AHEAD = 4


def serve(
    loop: Loop, makers: Iterable[Callable[[], Job]], in_thread: bool
) -> Generator[tuple[int, Job | Exception], None, None]:
    """Each job with its index, as it finishes; or why it could not be made or run.

    Jobs are made ahead of the model, on a second thread if `in_thread`. Closing this cancels the rest.
    """
    numbered = enumerate(makers)
    making: deque[tuple[int, Callable[[], Job]]] = deque()
    running: dict[int, Job] = {}
    worker = ThreadPoolExecutor(1, "contrafuse-prepare")
    futures: dict[int, Future[Job]] = {}

    def hungry() -> bool:
        """Whether to take the next job, which must not hold up those under way."""
        if not making or len(running) >= loop.max_batch or (running and loop.is_backed_up()):
            return False
        return not running or not in_thread or futures[making[0][0]].done()

    try:
        while True:
            for index, make in islice(numbered, _AHEAD - len(making)):
                if in_thread:
                    futures[index] = worker.submit(make)
                making.append((index, futures[index].result if in_thread else make))
            if hungry():
                index, make = making.popleft()
                futures.pop(index, None)
                try:
                    running[index] = make()
                except Exception as error:
                    yield index, error
                else:
                    loop.submit(running[index])
            elif running:
                loop.run_until(lambda: hungry() or any(job.done for job in running.values()))
                for index in [index for index, job in running.items() if job.done]:
                    job = running.pop(index)
                    yield index, job.error or job
            elif not making:
                return
    finally:
        loop.cancel(running.values())
        worker.shutdown(wait=False, cancel_futures=True)


def ordered(results: Generator[tuple[int, Any], None, None]) -> list[Any]:
    """The results by index. Raises the first error, which cancels the rest."""
    found = {}
    with closing(results):
        for index, result in results:
            if isinstance(result, Exception):
                raise result
            found[index] = result
    return [found[index] for index in range(len(found))]


def finish(loop: Loop, jobs: Sequence[Job]) -> None:
    ordered(serve(loop, [partial(jobs.__getitem__, at) for at in range(len(jobs))], in_thread=False))
