"""Runs the page's benchmarks, and writes their tables between the page's marks."""

from pathlib import Path
from typing import Annotated

import typer

from contrafuse.cli.console import launch
from contrafuse.errors import InputError

from .runs import INPUTS, RUNS, measure
from .tables import filled

_PLOTTED = "photograph.png"

app = typer.Typer(add_completion=False)


@app.command()
def page(
    figures: Annotated[Path, typer.Argument(help="The folder of the JSON files.")],
    pages: Annotated[list[Path], typer.Argument(exists=True, help="The Markdown files to fill.")],
    inputs: Annotated[Path | None, typer.Option(help=f"Holds {', '.join(INPUTS)}. Else none runs.")] = None,
    only: Annotated[str, typer.Option(help="The benchmarks to run, with commas.")] = ",".join(RUNS),
) -> None:
    names = only.split(",")
    if unknown := set(names) - RUNS.keys():
        raise InputError(f"--only: there is no benchmark {min(unknown)!r}; choose from {', '.join(RUNS)}")
    if inputs:
        if missing := [name for name in INPUTS if not (inputs / name).exists()]:
            raise InputError(f"{inputs} has no {', '.join(missing)}; the page says what each is")
        for name in names:
            measure(name, inputs, figures)
    for plot in set(figures.glob("*.png")) - {figures / _PLOTTED}:
        plot.unlink()
    for path in pages:
        path.write_text(filled(path.read_text(encoding="utf-8"), figures), encoding="utf-8")


launch(app)
