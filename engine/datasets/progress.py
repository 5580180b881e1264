"""How far a run is, on standard error: a bar on a terminal, and a line now and then in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_LOG_SECONDS = 30


@contextmanager
def progress(label: str | None, done: int, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the number of rows done. Without a label, nothing is shown."""
    console = Console(stderr=True, quiet=label is None, markup=False, highlight=False, emoji=False)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    logged = time.monotonic()
    with Progress(
        *columns,
        TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=2,
        speed_estimate_period=300,
        disable=label is None or not console.is_terminal,
    ) as bar:
        task = bar.add_task(label or "", completed=done, total=total)

        def show(now: int) -> None:
            nonlocal logged
            bar.update(task, completed=now)
            if not console.is_terminal and time.monotonic() - logged > _LOG_SECONDS:
                logged = time.monotonic()
                console.print(f"{label}: {now:,} of {total:,} rows")

        yield show
