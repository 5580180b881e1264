"""The options that all four benchmarks take."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from contrafuse.cli import flags


@dataclass(frozen=True)
class Settings:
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
    model: flags.Model = flags.DEFAULT_MODEL
    revision: flags.Revision = None
    processor: flags.Processor = None
    dtype: flags.Dtype = None
    device: flags.Device = None
    backend: flags.BackendFlag = "auto"
    max_batch: Annotated[int, Option(min=1, help="Requests that are decoded together.")] = 32
    trust_remote_code: flags.TrustRemoteCode = False


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of `Settings` in place of the command's first parameter."""
    own = list(inspect.signature(command).parameters.values())[1:]
    shared = inspect.signature(Settings).parameters.values()
    parameters = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in (*own, *shared)]

    @wraps(command)
    def gather(**values: Any) -> None:
        command(Settings(**{field.name: values.pop(field.name) for field in fields(Settings)}), **values)

    gather.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    gather.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gather
