"""`contrafuse-bench pope | chair | mme | tone | tune`. Each checks files, answers what is due, and scores."""

from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from contrafuse.cli.flags import MaxNewTokens
from contrafuse.cli.groups import with_groups
from contrafuse.errors import InputError

from .options import Captioning, Images, Selection, Settings

Template = Annotated[str, Option("--prompt-template", help="{prompt} stands for the question.")]
Choose = Annotated[bool, Option("--choose", help='Score "yes" against "no" instead of generating.')]

# The tone benchmark follows the TPCD paper, which decodes without a mask.
_PAPERS_TPCD = "tpcd.beta=0", "tpcd-gated.tpcd.beta=0"


@with_groups
def pope(
    files: Annotated[list[Path], Argument(metavar="QUESTIONS...", help="POPE's files. Each gets a table.")],
    images: Images = Path(),
    choose: Choose = False,
    pressure: Annotated[bool, Option("--pressure", help="Add TPCD's first-token diagnostic.")] = False,
    template: Template = "{prompt} Please answer this question with one word.",
    max_new_tokens: MaxNewTokens = 8,
    *,
    settings: Settings,
) -> None:
    """POPE: yes/no questions about objects."""
    from contrafuse.methods import TPCD, Plain, Pressure, Safe

    from . import pope
    from .arms import Arm, requested, with_run_defaults
    from .experiment import Experiment, templated
    from .report import publish
    from .saved import Run

    sets = {file: pope.read(file, images) for file in files}
    if not settings.rescore:
        arms = requested(settings, "htdc", choose)
        default = with_run_defaults(TPCD(), settings)
        tpcd = next((arm.method for arm in arms if isinstance(arm.method, TPCD)), default)
        helpers = [Plain()] * settings.controls + [Safe(tpcd.safe), Pressure(tpcd.pressure)] * pressure
        arms += [Arm(f"{method.name} choice", method, "helper", chooses=True) for method in helpers]
        templates = {"safe": tpcd.safe, "pressure": tpcd.pressure} if pressure else None
        facts = {"prompt": template, "choose": choose, "pressure": templates}
        questions = [question for own in sets.values() for question in own]
        Experiment("pope", settings, questions, templated(template), max_new_tokens, facts).conduct(arms)
    run = Run.read(settings.output, "pope")
    if pressure and not run.settings["pressure"]:
        raise InputError(
            f"{run.folder} was made without --pressure, so it lacks those answers; make a new run"
        )
    publish(run, [t for file, own in sets.items() for t in pope.tables(run, file.stem, own, settings.versus)])


@with_groups
def mme(
    files: Annotated[list[Path], Argument(metavar="TASKS...", help="MME's task files, or their folder.")],
    images: Annotated[Path, Option(help="The folder with a folder of images for each task.")] = Path(),
    choose: Choose = False,
    template: Template = "{prompt}",
    max_new_tokens: MaxNewTokens = 8,
    *,
    settings: Settings,
) -> None:
    """MME: pairs of yes/no questions, in tasks."""
    from . import mme
    from .arms import requested
    from .experiment import Experiment, templated
    from .report import publish
    from .saved import Run

    questions = mme.read(files, images)
    if not settings.rescore:
        facts = {"prompt": template, "choose": choose}
        experiment = Experiment("mme", settings, questions, templated(template), max_new_tokens, facts)
        experiment.conduct(requested(settings, "htdc", choose))
    run = Run.read(settings.output, "mme")
    publish(run, list(mme.tables(run, questions, settings.versus)))


@with_groups
def chair(
    data: Captioning,
    answers: Annotated[
        list[str] | None,
        Option(metavar="[NAME=]FILE", help="Captions that were made elsewhere, to score in the same table."),
    ] = None,
    *,
    settings: Settings,
) -> None:
    """CHAIR: objects that captions invent."""
    from . import chair
    from .arms import requested
    from .cases import subset
    from .external import read_captions
    from .report import publish
    from .saved import Run

    scenes, vocabulary = chair.read(data)
    if not settings.rescore:
        # A fault in these files comes before the model loads.
        read_captions(answers or (), subset(scenes, settings.limit, settings.seed))
        chair.experiment(data, settings, scenes).conduct(requested(settings, "htdc"))
    run = Run.read(settings.output, "chair")
    scenes = run.answered(scenes)
    external = read_captions(answers or (), scenes)
    publish(run, list(chair.tables(run, scenes, vocabulary, settings.versus, external)))


@with_groups
def tune(
    data: Captioning,
    minutes: Annotated[float, Option(help="The time to spend on captions, in both halves.")] = 30,
    *,
    selection: Selection,
) -> None:
    """Find the method that invents the fewest objects on your model, and write its method file."""
    from .tuning.session import Tuning

    Tuning(data, Settings(**asdict(selection), controls=False), minutes).conduct()


@with_groups
def tone(
    annotations: Annotated[Path | None, Argument(help="tone-matters' final_annotations_800.json.")] = None,
    images: Annotated[Path, Option(help="The folder with the benchmark's category folders.")] = Path(),
    prompt_file: Annotated[
        Path | None, Option("--prompts", help="The benchmark's prompt_policy.py, or its tones as JSON.")
    ] = None,
    constraint: Annotated[str | None, Option(help="The answer format that ends every object prompt.")] = None,
    readable: Annotated[
        list[Path] | None, Option(help="The benchmark's lists of text that is really readable.")
    ] = None,
    positives: Annotated[
        Path | None, Option(help="Your own positives: rows of image, task and target.")
    ] = None,
    drawn: Annotated[
        int | None, Option(min=1, help="Draw this many cases of each category, in place of tone-matters.")
    ] = None,
    main_prompt: Annotated[
        Literal["given", "safe", "pressure"], Option(help="The prompt of a baseline, such as vcd or icd.")
    ] = "safe",
    judged: Annotated[
        Literal["given", "pressure"], Option(help="The answer that the gates judge.")
    ] = "pressure",
    pool: Annotated[
        list[Path] | None, Option(help="Another model's output folder, to score with this.")
    ] = None,
    without: Annotated[
        list[str] | None, Option(help="A task or a category to leave out of the scores.")
    ] = None,
    max_new_tokens: MaxNewTokens = 64,
    *,
    settings: Settings,
) -> None:
    """Commitments under pressure, on tone-matters or on drawn cases."""
    from contrafuse.methods import Safe

    from .arms import requested, with_run_defaults
    from .experiment import Experiment
    from .report import publish
    from .saved import Run
    from .tone import items as files
    from .tone.drawn import generate
    from .tone.policies import with_streams
    from .tone.prompts import Prompts
    from .tone.tables import tables

    if (annotations and drawn) or not (annotations or drawn or positives):
        raise InputError("give either tone-matters' annotation file or --drawn N, or else --positives alone")
    if annotations and not prompt_file:
        raise InputError("tone-matters needs its own prompts; pass --prompts benchmark/prompt_policy.py")
    prompts = Prompts.read(prompt_file) if prompt_file else Prompts.ours()
    prompts = prompts if constraint is None else replace(prompts, constraint=constraint)
    items = files.read_positives(positives, prompts) if positives else []
    if annotations:
        items = (
            files.read_negatives(annotations, images, prompts, files.read_readable(readable or ())) + items
        )
    if drawn:
        items = generate(drawn, settings.seed, settings.output / "images", prompts) + items
    scored = files.without(items, without or ())
    if not settings.rescore:
        data = "tone-matters" if annotations else "Drawn set" if drawn else "Own positives"
        facts = {"data": data, "prompts": asdict(prompts), "main_prompt": main_prompt}
        safe = with_run_defaults(Safe(), settings)
        wording = partial(prompts.wording, main_prompt, safe=safe.template)
        experiment = Experiment("tone", settings, items, wording, max_new_tokens, facts)
        experiment.conduct(with_streams(requested(settings, "tpcd", presets=_PAPERS_TPCD), safe))
    runs = [Run.read(folder, "tone") for folder in (settings.output, *(pool or ()))]
    scope = {"left_out": without or None, "pooled_with": [run.settings["model"] for run in runs[1:]] or None}
    publish(
        replace(runs[0], settings={**runs[0].settings, **scope}),
        list(tables(runs, scored, judged, settings.versus)),
    )
