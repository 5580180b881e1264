"""The options that all four benchmarks take."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from contrafuse.cli import flags
from contrafuse.cli.groups import ModelOptions


@dataclass(frozen=True)
class Settings(ModelOptions):
    output: Annotated[Path, Option("--output", "-o", help="A folder for the answers and the report.")]
    methods: Annotated[
        list[str] | None,
        Option(
            "--method", help=f"Repeat it, or use commas: {flags.METHOD_NAMES}. Default: htdc; tone: tpcd."
        ),
    ] = None
    fixed: Annotated[
        list[str] | None, Option("--set", metavar="METHOD.KEY=VALUE", help="A parameter of a method.")
    ] = None
    sweeps: Annotated[
        list[str] | None, Option("--sweep", metavar="METHOD.KEY=A,B", help="One row for each value.")
    ] = None
    controls: Annotated[bool, Option(help="Add the rows that test a cheaper explanation of a gain.")] = True
    limit: Annotated[int | None, Option(min=1, help="Use only this many images, drawn by --seed.")] = None
    rescore: Annotated[bool, Option("--rescore", help="Score the saved answers, without the model.")] = False
    versus: Annotated[str, Option(help="The row from which differences are taken.")] = "plain"
    temperature: flags.Temperature = 0.0
    seed: Annotated[int, Option(min=0, help="For noise, sampling, random controls and --limit.")] = 0
    max_batch: Annotated[int, Option(min=1, help="Requests that are decoded together.")] = 32
