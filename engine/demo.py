"""Draws a simple scene to ask about: `python -m contrafuse.demo scene.png`."""

from pathlib import Path
from typing import Annotated

import typer

from .cli.console import launch
from .errors import InputError
from .scene import scene


def _save(path: Annotated[Path, typer.Argument(help="Such as scene.png.")]) -> None:
    """Draw a simple scene to ask about."""
    try:
        scene().save(path)
    except ValueError as error:
        raise InputError(f"cannot write {str(path)!r}: {error}; end the name with .png") from error


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command()(_save)
    launch(app)
