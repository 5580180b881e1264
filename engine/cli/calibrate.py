"""`contrafuse calibrate`: the `trigger_center` that suits a model and its user's requests."""

import json
from itertools import islice
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..decoding import GREEDY
from ..errors import InputError
from .console import busy, note
from .groups import AnswerOptions, ModelOptions, RowOptions, with_groups


@with_groups
def calibrate(
    requests: Annotated[Path, Argument(metavar="REQUESTS", help="A file of requests, as for `run`.")],
    rate: Annotated[float, Option(min=0, max=1, help="The share of steps that should trigger.")] = 0.05,
    limit: Annotated[int, Option(min=1, help="How many of the first rows to use.")] = 200,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
    *,
    rows: RowOptions,
    answer: AnswerOptions,
    source: ModelOptions,
) -> None:
    """Find the trigger_center at which HTDC triggers on a given share of steps."""
    with busy("Reading the requests"):
        from ..analysis import require_hesitation

        htdc = require_hesitation(answer.resolve())
        options = GREEDY.options(answer.max_new_tokens) | source.prompting
        tasks = []
        for item in islice(rows.reader(requests, htdc, answer.system).items(requests), limit):
            if isinstance(item.task, InputError):
                raise InputError(f"{requests}{f', line {item.line}' if item.line else ''}: {item.task}")
            tasks.append(item.task)
    if not tasks:
        raise InputError(f"{requests} has no rows")
    engine = source.load()
    with busy(f"Answering {len(tasks)} requests"):
        found = engine.calibrate(tasks, rate, htdc, **options)
    if as_json:
        print(json.dumps({"trigger_center": found.trigger_center, "rate": found.rate, "steps": found.steps}))
    else:
        print(f"--set trigger_center={found.trigger_center:.6g}")
        note(f"that triggers on {found.rate:.1%} of the {found.steps:,} steps of {len(tasks)} plain answers")
