"""The options of the commands that measure speed."""

from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from contrafuse.cli import flags
from contrafuse.cli.console import busy, note
from contrafuse.cli.groups import ModelOptions, with_groups
from contrafuse.decoding import GREEDY, Decoding
from contrafuse.errors import InputError

from ..output import reserve, write_json
from .instructions import restrict_torch
from .settings import (
    METHODS,
    PROMPT,
    SAMPLING_PEERS,
    TEXT_METHODS,
    InstructionSet,
    Interface,
    Quantization,
    Settings,
    ShapeName,
    public_name,
)

_SHAPE_RATES = (0.0, 5.3, 20.0)
Listed = list[str] | None
Parameters = Annotated[Listed, Option("--set", metavar="KEY=VALUE", help="For each method that has it.")]
Rounds = Annotated[int, Option(min=1, help="Timed turns for each entrant, after a warm-up.")]
Output = Annotated[Path, Option("--output", "-o", help="Where to write the figures as JSON.")]


def listing(name: str, text: str) -> Any:
    return Option(name, metavar="A,B", help=text)


def split(values: Sequence[str] | None) -> tuple[str, ...]:
    """An option that may be repeated, or hold a list with commas."""
    items = (item.strip() for value in values or () for item in value.split(","))
    return tuple(dict.fromkeys(filter(None, items)))


def latency(
    model: Annotated[
        str | None, Option(help=f"On the Hub, or a folder. Default: {flags.DEFAULT_MODEL}.")
    ] = None,
    shape: Annotated[ShapeName | None, Option(help="Instead, an architecture with random weights.")] = None,
    methods: Annotated[
        Listed, listing("--method", f"Default: {', '.join(METHODS)}. Also any other name, or module:Name.")
    ] = None,
    parameters: Parameters = None,
    trigger_rates: Annotated[
        Listed, listing("--trigger-rate", "Percentages to set HTDC's threshold for. With --shape: 0,5.3,20.")
    ] = None,
    peers: Annotated[
        Listed, listing("--peer", "generate, loop and batched (the default); compiled, llama; or none.")
    ] = None,
    twins: Annotated[
        Listed, listing("--also", "Time the engine with logprobs, through submit, or with drafts as well.")
    ] = None,
    images: Annotated[
        Listed, Option("--image", help="A file or URL; may be repeated. Default: a drawing.")
    ] = None,
    image_count: Annotated[
        int | None, Option(min=0, help="Images in a request, reusing those given.")
    ] = None,
    prompt: Annotated[str, Option(help="The question.")] = PROMPT,
    prompt_tokens: Annotated[
        int | None, Option(min=1, help="Lengthen the prompt to this with words.")
    ] = None,
    new_tokens: Annotated[int | None, Option(min=1, help="Default: 64, or 128 with --shape.")] = None,
    batch: Annotated[int, Option(min=1, max=1000, help="Requests at once, each with its own image.")] = 1,
    interface: Annotated[
        Interface, Option(help="With chat, everyone's preprocessing is timed.")
    ] = "generate",
    temperature: flags.Temperature = GREEDY.temperature,
    top_k: flags.TopK = GREEDY.top_k,
    top_p: flags.TopP = GREEDY.top_p,
    repetition_penalty: flags.RepetitionPenalty = GREEDY.repetition_penalty,
    num_beams: Annotated[int, Option(min=1, help="Time beam search, and greedy decoding beside it.")] = 1,
    backends: Annotated[Listed, listing("--backend", "auto (the default), triton, native or torch.")] = None,
    runners: Annotated[Listed, listing("--runner", "auto (the default) or transformers.")] = None,
    quantize: Annotated[Quantization | None, Option(help="Also time the engine with such weights.")] = None,
    draft_tokens: Annotated[
        int | None, Option(min=0, help="Default: the engine's own, or 0 with --shape, whose answers loop.")
    ] = None,
    instruction_set: Annotated[
        InstructionSet | None,
        Option(help="Of the native ops. avx2 also limits torch, and defaults to float32."),
    ] = None,
    rounds: Rounds = 3,
    warm: Annotated[bool, Option("--warm", help="Also time a repeated request, with warm caches.")] = False,
    memory: Annotated[bool, Option(help="Measure each entrant's peak in a process of its own.")] = True,
    output: Output = Path("latency.json"),
    revision: flags.Revision = None,
    processor: flags.Processor = None,
    template_arg: flags.TemplateArg = None,
    dtype: flags.Dtype = None,
    device: flags.Device = None,
    trust_remote_code: flags.TrustRemoteCode = False,
) -> None:
    """Time the engine beside transformers and llama.cpp, in turns. A plot goes beside the JSON."""
    decoding = Decoding(temperature, top_k, top_p, repetition_penalty, num_beams)
    count = len(images or [None]) if image_count is None else image_count
    rivals = split(peers) or (*SAMPLING_PEERS, *(["batched"] if decoding == GREEDY else []))
    settings = Settings(
        model=model or (None if shape else flags.DEFAULT_MODEL),
        shape=shape,
        revision=revision,
        trust_remote_code=trust_remote_code,
        dtype=dtype or ("float32" if instruction_set == "avx2" else None),
        device=device,
        processor=tuple(processor or ()),
        template=tuple(template_arg or ()),
        images=tuple(images or ()),
        image_count=count,
        prompt=prompt,
        prompt_tokens=prompt_tokens,
        new_tokens=new_tokens or (128 if shape else 64),
        batch=batch,
        interface=interface,
        decoding=decoding,
        methods=split(methods) or (METHODS if count else TEXT_METHODS),
        parameters=tuple(parameters or ()),
        trigger_rates=tuple(map(_percentage, split(trigger_rates))) or (_SHAPE_RATES if shape else ()),
        peers=() if rivals == ("none",) else rivals,
        twins=split(twins),
        backends=split(backends) or ("auto",),
        runners=split(runners) or ("auto",),
        quantize=quantize,
        draft_tokens=0 if shape and draft_tokens is None else draft_tokens,
        instruction_set=instruction_set,
        rounds=rounds,
        warm=warm,
        memory=memory,
    )
    if "llama" in settings.peers and not (find_spec("llama_cpp") and find_spec("gguf")):
        raise InputError(
            "the peer 'llama' needs llama.cpp; in contrafuse's folder, run pip install '.[llama]'"
        )
    if {"generate", "llama"} & set(split(peers)) and "plain" not in settings.methods:
        raise InputError("the peers 'generate' and 'llama' decode only plainly; add plain to --method")
    reserve(output)
    restrict_torch(instruction_set)
    with busy("Starting"):
        from .measure import measure
        from .plot import plot
        from .tables import render

    report = measure(settings, partial(write_json, output))
    print(render(report), flush=True)
    plot(report, output.with_suffix(".png"))
    note(f"wrote {output} and {output.with_suffix('.png')}")


def _percentage(text: str) -> float:
    try:
        if 0 <= (rate := float(text.removesuffix("%"))) <= 100:
            return rate
    except ValueError:
        pass
    raise InputError(f"--trigger-rate: {text!r} is not a percentage from 0 to 100")


@with_groups
def throughput(
    requests: Annotated[Path, Argument(help="JSON lines, a JSON array or CSV, as for contrafuse run.")],
    images: Annotated[Path | None, Option(help="The images' folder. Default: that of the file.")] = None,
    methods: Annotated[Listed, listing("--method", "Default: tpcd, vcd.")] = None,
    parameters: Parameters = None,
    prompt_template: Annotated[str, Option(help="{prompt} stands for a row's question.")] = "{prompt}",
    max_new_tokens: flags.MaxNewTokens = 16,
    baseline_rows: Annotated[int, Option(min=1, help="Time the baseline on this many, evenly spaced.")] = 32,
    rounds: Rounds = 1,
    output: Output = Path("throughput.json"),
    *,
    source: ModelOptions,
) -> None:
    """Time a request file, in its order and shuffled, against the baseline loop."""
    reserve(output)
    with busy("Reading the requests"):
        from .cases import parse
        from .throughput import Plan, measure, read

        chosen = parse(split(methods) or ("tpcd", "vcd"), parameters or ()).values()
        files = [read(requests, images or requests.parent, method, prompt_template) for method in chosen]
        work = prompt_template, source.prompting, max_new_tokens, baseline_rows, rounds
    report = measure(source.load(), files, Plan(public_name(source.model), requests.name, *work))
    print(report)
    write_json(output, report)


def shell(
    image: Annotated[Path, Argument(exists=True, dir_okay=False, help="A photograph.")],
    model: flags.Model = flags.DEFAULT_MODEL,
    methods: Annotated[Listed, listing("--method", "Default: plain, htdc, vcd.")] = None,
    llama_cpp: Annotated[Path | None, Option(help="llama.cpp's folder, with llama-mtmd-cli built.")] = None,
    prompt: Annotated[str, Option(help="The question.")] = PROMPT,
    max_new_tokens: flags.MaxNewTokens = 128,
    rounds: Rounds = 3,
    output: Output = Path("shell.json"),
) -> None:
    """Time `contrafuse ask` on the CPU with default settings and in int8, beside llama.cpp's own command."""
    chosen = split(methods) or ("plain", "htdc", "vcd")
    reserve(output)
    with busy("Starting"):
        from .mtmd import require_built
        from .shell import measure

        for method in chosen:
            flags.parse_method(method)
    if llama_cpp:
        require_built(llama_cpp)
    report = measure(model, (str(image.absolute()), prompt), chosen, max_new_tokens, rounds, llama_cpp)
    print(report)
    write_json(output, report)


def serve(
    images: Annotated[list[Path], Argument(exists=True, dir_okay=False, help="Different JPEG photographs.")],
    model: flags.Model = flags.DEFAULT_MODEL,
    processor: flags.Processor = None,
    clients: Annotated[list[int] | None, Option(min=1, help="May be repeated. Default: 1 and 16.")] = None,
    transformers: Annotated[bool, Option(help="Also time `transformers serve`.")] = True,
    llama_cpp: Annotated[Path | None, Option(help="llama.cpp's folder, with llama-server built.")] = None,
    llama_setup: Annotated[
        tuple[str, str, str], Option(help="Its decoder, tower and flash attention, as `shell` finds them.")
    ] = ("q8_0", "f16", "on"),
    prompt: Annotated[str, Option(help="The question.")] = PROMPT,
    max_new_tokens: flags.MaxNewTokens = 64,
    output: Output = Path("serve.json"),
) -> None:
    """Time `contrafuse serve` beside the engine alone, `transformers serve` and llama.cpp's server."""
    reserve(output)
    with busy("Starting"):
        from .mtmd import Setup, require_built
        from .serving import Plan, measure, photographs_needed

        plan = Plan(model, flags.keywords(processor), prompt, max_new_tokens, clients or (1, 16))
    if len({image.read_bytes() for image in images}) < max(
        needed := photographs_needed(plan.clients), len(images)
    ):
        raise InputError(f"a repeated photograph would come from a cache; give {needed} different ones")
    if llama_cpp:
        require_built(llama_cpp, "build/bin/llama-server")
    report = measure(plan, images, transformers, (llama_cpp, Setup(*llama_setup)) if llama_cpp else None)
    print(report)
    write_json(output, report)


@with_groups
def drafts(
    images: Annotated[list[Path], Argument(exists=True, dir_okay=False, help="Different photographs.")],
    earlier: Annotated[int, Option(min=0, help="The first so many are captioned, and not timed.")] = 20,
    methods: Annotated[Listed, listing("--method", "Default: plain, tpcd, vcd, icd.")] = None,
    parameters: Parameters = None,
    prompt: Annotated[str, Option(help="The question.")] = PROMPT,
    max_new_tokens: flags.MaxNewTokens = 128,
    output: Output = Path("drafts.json"),
    *,
    source: ModelOptions,
) -> None:
    """Time decoding with drafts and without, on photographs that no draft was learnt from."""
    if len({image.read_bytes() for image in images}) < len(images):
        raise InputError("an image was given twice, so its answer would be drafted from itself; drop one")
    if len(images) <= earlier:
        raise InputError(f"--earlier takes all {len(images)} images; lower it, or give more")
    reserve(output)
    with busy("Starting"):
        from .cases import parse
        from .drafts import Plan, measure

        chosen = parse(split(methods) or ("plain", "tpcd", "vcd", "icd"), parameters or ()).values()
        work = prompt, source.prompting, max_new_tokens, earlier, len(images) - earlier
    report = measure(
        source.load(), images, [*chosen], Plan(public_name(source.model), source.quantize, *work)
    )
    print(report)
    write_json(output, report)


def kernels(
    ops: Annotated[
        Listed, listing("--op", "step, norm_project, attend, project_add, norm_gate. Default: all.")
    ] = None,
    tiny: Annotated[bool, Option("--tiny", help="Rehearse on sizes whose figures mean nothing.")] = False,
    output: Output = Path("kernels.json"),
    device: flags.Device = None,
) -> None:
    """Time each fused op beside its torch definition, eager and compiled."""
    reserve(output)
    from ..kernel_report import measure

    print(measure(device, split(ops), tiny, partial(write_json, output)))
