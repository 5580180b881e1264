"""What every command shows: progress and errors on standard error, results on standard output."""

import io
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from ..errors import InputError

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def application(summary: str) -> typer.Typer:
    app = typer.Typer(
        add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False
    )
    app.callback(help=summary)(lambda: None)
    return app


def launch(app: typer.Typer) -> None:
    """A fault in the input is one line and exit status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # an answer may hold what the locale cannot spell
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(app(standalone_mode=False))
    except (InputError, OSError, MemoryError) as error:
        message = str(error) or "out of memory"
    except (typer.Abort, KeyboardInterrupt):
        sys.exit(130)
    except typer.TyperException as error:
        message = error.format_message()
        if message.startswith("Usage:"):
            print(message)
            sys.exit(2)
    except RuntimeError as error:
        import torch

        if not isinstance(error, torch.OutOfMemoryError):
            raise
        message = f"{str(error).partition('. ')[0]}; use a smaller model or dtype, or fewer requests at once"
    note(f"error: {' '.join(message.split())}")
    sys.exit(2)


def printable(text: str) -> str:
    """Control characters spelled out, so that neither an answer nor a file name can drive the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


@contextmanager
def busy(doing: str) -> Iterator[None]:
    """A spinner on a terminal. Elsewhere nothing, so that logs hold only results and errors."""
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    console = Console(stderr=True)
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    ) as progress:
        progress.add_task(printable(doing), total=None)
        yield
