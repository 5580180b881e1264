"""`contrafuse run`: a file of requests in, a resumable file of answers out."""

import os
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ..datasets.results import Summary, stored_at
from ..errors import InputError
from . import flags
from .console import busy, note
from .groups import AnswerOptions, ModelOptions, RowOptions, SamplingOptions, with_groups

_USUAL_TRIGGER_RATE = 0.005, 0.3


@with_groups
def run(
    requests: Annotated[
        Path, Argument(metavar="REQUESTS", help="A folder of images, JSON, CSV, Parquet or a saved dataset.")
    ],
    output: Annotated[
        Path, Option("--output", "-o", help="JSON lines, or .csv. If it exists, the run resumes.")
    ],
    *,
    rows: RowOptions,
    answer: AnswerOptions,
    retry_errors: Annotated[
        bool, Option("--retry-errors", help="Answer the rows that failed again.")
    ] = False,
    logprobs: flags.Logprobs = None,
    response_format: flags.ResponseFormat = None,
    sampling: SamplingOptions,
    seed: flags.Seed = 0,
    source: ModelOptions,
    max_batch: flags.MaxBatch = 32,
    cache_bytes: flags.CacheBytes = None,
    ray: Annotated[bool, Option("--ray", help="Start a local Ray, with one engine an actor.")] = False,
    ray_address: Annotated[str | None, Option(help="Join this Ray cluster instead.")] = None,
    actors: Annotated[
        int | None, Option(min=1, help="Engines under Ray. Default: one a GPU, or else one a machine.")
    ] = None,
) -> None:
    """Answer every image of a folder, or row of a file. Run it again to resume."""
    if not requests.exists():
        raise InputError(f"{requests} does not exist")
    if any(own.exists() and own.samefile(requests) for own in (output, stored_at(output))):
        raise InputError(f"the output {output} is the input; name another file")
    if actors and not (ray or ray_address):
        raise InputError("--actors needs --ray or --ray-address")
    with busy("Starting"):
        from ..datasets import running
        from ..methods.registry import describe

        version = running.defaults_version(output)
        resolved = flags.parse_method(answer.method, answer.settings, version)
    reading = rows.reader(
        requests, resolved, answer.system, seed=seed, decoding=sampling.decoding, defaults_version=version
    )
    options = sampling.decoding.options(answer.max_new_tokens, logprobs, version)
    options |= source.prompting | flags.response_format(response_format)
    stored = {
        "model": source.model,
        "revision": source.revision,
        "dtype": source.dtype,
        "quantize": source.quantize,
        "method": describe(resolved),
        "seed": seed,
        "system": answer.system,
        "prompt_template": rows.prompt_template,
        **({"prompt": rows.prompt} if rows.prompt is not None else {}),
        **({"fields": reading.columns.mapped} if rows.field else {}),
        # From the output's folder, so that a run resumes after the whole tree has moved.
        "images": os.path.relpath(reading.images.resolve(), output.resolve().parent),
    }
    capacity = {"max_batch": max_batch, "cache_bytes": cache_bytes}
    items = partial(reading.items, requests)
    if ray or ray_address:
        from ..integrations.ray_data import Actors

        pool = Actors(source.model, source.loading | capacity, options, actors, ray_address)
        summary = running.run_with(pool, items, stored | options, output, retry_errors=retry_errors)
    else:
        load = partial(source.load, **capacity)
        summary = running.run(load, items, stored, output, options=options, retry_errors=retry_errors)
    _report(summary, output, getattr(resolved, "trigger", None) == "hesitation")
    raise typer.Exit(1 if summary.errors else 0)


def _report(summary: Summary, output: Path, hesitates: bool) -> None:
    facts = [f"{summary.rows - summary.errors:,} of {summary.rows:,} rows answered in {output}"]
    if summary.cut_off:
        facts.append(f"{summary.cut_off:,} cut off by --max-new-tokens")
    rate = summary.triggered_steps / max(summary.steps, 1)
    if summary.triggered_steps:
        facts.append(f"{rate:.1%} of steps contrasted")
    note(" · ".join(facts))
    low, high = _USUAL_TRIGGER_RATE
    if hesitates and summary.steps and not low <= rate <= high:
        note(
            f"warning: HTDC triggered on {rate:.1%} of steps, outside the usual {low:.1%} to {high:.0%}; "
            "`contrafuse calibrate` finds a trigger_center for this model and data"
        )
    if summary.errors:
        note(f"error: {summary.errors:,} failed (see --retry-errors); the first is {summary.first_error}")
