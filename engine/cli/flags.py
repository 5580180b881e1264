"""Options that several commands take, and what they turn into."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from ..errors import InputError
from ..text_files import read_json
from .console import busy

if TYPE_CHECKING:
    from ..engine import Engine
    from ..methods.registry import AnyMethod

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
METHOD_NAMES = (
    "plain, tpcd, tpcd-gated, htdc, vcd, icd, safe, pressure, pai, m3id, blank, blur, devils, dola, deco, "
    "negative, brief, combined, tuned, a method file (.json) or module:Name"
)

Model = Annotated[str, Option(help="A name on the Hugging Face Hub, or a folder.")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit of the model.")]
Dtype = Annotated[
    str | None, Option(help="float32, bfloat16 or float16. Default: what is fast on the device.")
]
Quantize = Annotated[str | None, Option(help="int8 for 8-bit weights, which are faster and nearly as exact.")]
Device = Annotated[str | None, Option(help="Default: cuda if there is one, else cpu.")]
BackendFlag = Annotated[str, Option("--backend", help="auto, triton, native or torch.")]
TrustRemoteCode = Annotated[bool, Option("--trust-remote-code", help="Run code from the model's repository.")]
MethodFlag = Annotated[str, Option("--method", help=f"{METHOD_NAMES}.")]
Set = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="A parameter of the method.")]
Processor = Annotated[
    list[str] | None, Option(metavar="KEY=VALUE", help="An argument of the model's processor.")
]
System = Annotated[str | None, Option(help="A system message.")]
MaxNewTokens = Annotated[int, Option(min=1, help="The longest answer, in tokens.")]
Temperature = Annotated[float, Option(min=0, help="Above 0, sample instead of decoding greedily.")]
TopK = Annotated[int, Option(min=0, help="Sample among this many tokens; 0 keeps all.")]
TopP = Annotated[float, Option(min=0, max=1, help="Sample among the tokens that hold this probability.")]
RepetitionPenalty = Annotated[float, Option(help="Above 1, discourage tokens that have appeared.")]
ResponseFormat = Annotated[
    str | None, Option(metavar="json|FILE", help="Answer with a JSON object, or by the JSON schema in FILE.")
]
TemplateArg = Annotated[
    list[str] | None, Option(metavar="KEY=VALUE", help="For the chat template, as in enable_thinking=false.")
]
Seed = Annotated[int, Option(min=0, help="For sampling.")]
Logprobs = Annotated[
    int | None, Option(min=0, max=20, help="Give each token's log-probability, and this many alternatives.")
]
MaxBatch = Annotated[int, Option(min=1, help="Requests that one engine decodes together.")]
CacheBytes = Annotated[int | None, Option(min=0, help="Memory for KV and for reuse across requests.")]
Images = Annotated[
    Path | None, Option(help="Where relative image paths start. Default: the folder of REQUESTS.")
]
PromptTemplate = Annotated[str, Option(help="{prompt} stands for the question, and {name} for a field.")]
Prompt = Annotated[str | None, Option(help="The question for a folder's images, or rows that have none.")]
Field = Annotated[
    list[str] | None,
    Option(
        metavar="NAME=COLUMN", help="The column that holds the prompt, image, messages, id or candidates."
    ),
]
Encoding = Annotated[str, Option(help="Of a text file without a byte-order mark.")]
AllowUrls = Annotated[bool, Option("--allow-urls", help="Fetch images that rows give as URLs.")]


def parse_method(
    name: str, settings: Iterable[str] | None = None, defaults_version: int | None = None
) -> "AnyMethod":
    from ..methods.defaults import DEFAULTS_VERSION
    from ..methods.registry import parse

    if ":" in name and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # last, so that no local file shadows a library
    return parse(name, settings or (), defaults_version or DEFAULTS_VERSION)


def keywords(pairs: Sequence[str] | None) -> dict[str, Any]:
    from ..methods.registry import literal

    for pair in pairs or ():
        if "=" not in pair:
            raise InputError(f"{pair!r} is not of the form key=value")
    return {key.strip(): literal(value) for key, value in (pair.split("=", 1) for pair in pairs or ())}


def prompt_options(processor: Sequence[str] | None, template: Sequence[str] | None) -> dict[str, Any]:
    """Returns the engine's options for `--processor` and `--template-arg`."""
    return {"processor_kwargs": keywords(processor)} | (
        {"chat_template_kwargs": keywords(template)} if template else {}
    )


def response_format(form: str | None) -> dict[str, Any]:
    """Returns the engine's option for `--response-format`, which is json or the file of a JSON schema."""
    from ..runtime.grammar import schema_of

    if form is None:
        return {}
    asked: dict[str, Any] = {"type": "json_object"}
    if form not in ("json", "json_object"):
        if not Path(form).is_file():
            raise InputError(
                f"--response-format: there is no file {form!r:.200}; give json, or a JSON schema"
            )
        asked = {"type": "json_schema", "json_schema": {"schema": read_json(Path(form))}}
    schema_of(asked)
    return {"response_format": asked}


def conversation(images: Sequence[object], prompt: str, system: str | None = None) -> list[dict[str, Any]]:
    parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": prompt}]
    return [*([{"role": "system", "content": system}] if system else []), {"role": "user", "content": parts}]


def load_engine(model: str, **settings: Any) -> "Engine":
    """`settings` are those of `Engine.from_pretrained`. Nobody can change a command's model."""
    with busy(f"Loading {model}"):
        from transformers.utils import logging

        from ..engine import Engine

        logging.disable_progress_bar()
        return Engine.from_pretrained(model, frozen=True, **settings)
