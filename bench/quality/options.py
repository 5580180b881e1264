"""The options that the benchmarks share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from contrafuse.cli import flags
from contrafuse.cli.groups import ModelOptions, SamplingOptions

Images = Annotated[Path, Option(help="The folder of the images.")]


@dataclass(frozen=True)
class Selection(ModelOptions):
    """Which methods answer about which images, and where that is saved."""

    output: Annotated[Path, Option("--output", "-o", help="A folder for the answers and the report.")]
    methods: Annotated[
        list[str] | None,
        Option(
            "--method",
            help=f"Repeat it, or use commas: {flags.METHOD_NAMES}. "
            "Default: htdc; tone: tpcd; tune: its own table.",
        ),
    ] = None
    fixed: Annotated[
        list[str] | None, Option("--set", metavar="METHOD.KEY=VALUE", help="A parameter of a method.")
    ] = None
    sweeps: Annotated[
        list[str] | None, Option("--sweep", metavar="METHOD.KEY=A,B", help="One row for each value.")
    ] = None
    limit: Annotated[int | None, Option(min=1, help="Use only this many images, drawn by --seed.")] = None
    seed: Annotated[int, Option(min=0, help="For noise, sampling, random controls and drawing images.")] = 0
    max_batch: Annotated[int, Option(min=1, help="Requests that are decoded together.")] = 32


@dataclass(frozen=True)
class Settings(SamplingOptions, Selection):
    controls: Annotated[bool, Option(help="Add the rows that test a cheaper explanation of a gain.")] = True
    rescore: Annotated[bool, Option("--rescore", help="Score the saved answers, without the model.")] = False
    versus: Annotated[str, Option(help="The row from which differences are taken.")] = "plain"


@dataclass(frozen=True)
class Captioning:
    """CHAIR's files, and how a caption is asked for."""

    truth: Annotated[Path, Argument(help="COCO's instances file, or else rows of image and objects.")]
    synonyms: Annotated[Path, Option(help="CHAIR's synonyms.txt.")]
    captions: Annotated[Path | None, Option(help="COCO's captions file, which goes with its instances.")] = (
        None
    )
    images: Images = Path()
    prompt: Annotated[str, Option(help="The request for a caption.")] = (
        "Please describe this image in detail."
    )
    max_new_tokens: flags.MaxNewTokens = 512
