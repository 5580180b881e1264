"""`contrafuse calibrate`: the `trigger_center` that suits a model and its user's requests."""

import json
from itertools import islice
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from contrafuse.cli import flags
from contrafuse.cli.console import busy, note
from contrafuse.errors import InputError


def calibrate(
    requests: Annotated[Path, Argument(metavar="REQUESTS", help="A file of requests, as for `run`.")],
    rate: Annotated[float, Option(min=0, max=1, help="The share of steps that should trigger.")] = 0.05,
    limit: Annotated[int, Option(min=1, help="How many of the first rows to use.")] = 200,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
    images: flags.Images = None,
    method: flags.MethodFlag = "htdc",
    settings: flags.Set = None,
    max_new_tokens: flags.MaxNewTokens = 256,
    system: flags.System = None,
    prompt_template: flags.PromptTemplate = "{prompt}",
    allow_urls: flags.AllowUrls = False,
    model: flags.Model = flags.DEFAULT_MODEL,
    revision: flags.Revision = None,
    processor: flags.Processor = None,
    dtype: flags.Dtype = None,
    device: flags.Device = None,
    backend: flags.BackendFlag = "auto",
    trust_remote_code: flags.TrustRemoteCode = False,
) -> None:
    """Find the trigger_center at which HTDC triggers on a given share of steps."""
    with busy("Reading the requests"):
        from contrafuse.analysis import require_hesitation
        from contrafuse.datasets.requests import Requests

        htdc = require_hesitation(flags.parse_method(method, settings))
        options = flags.decoding(max_new_tokens, 0) | {"processor_kwargs": flags.keywords(processor)}
        reading = Requests(images or requests.parent, htdc, 0, system, prompt_template, allow_urls)
        tasks = []
        for item in islice(reading.items(requests), limit):
            if isinstance(item.task, InputError):
                raise InputError(f"{requests}, line {item.line}: {item.task}")
            tasks.append(item.task)
    engine = flags.load_engine(
        model,
        revision=revision,
        dtype=dtype,
        device=device,
        backend=backend,
        trust_remote_code=trust_remote_code,
    )
    with busy(f"Answering {len(tasks)} requests"):
        found = engine.calibrate(tasks, rate, htdc, **options)
    if as_json:
        print(json.dumps({"trigger_center": found.trigger_center, "rate": found.rate, "steps": found.steps}))
    else:
        print(f"--set trigger_center={found.trigger_center:.6g}")
        note(f"that triggers on {found.rate:.1%} of the {found.steps:,} steps of {len(tasks)} plain answers")
