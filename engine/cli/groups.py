"""Options that travel together: declared once as a dataclass, and spread out for typer."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..decoding import GREEDY, Decoding
from . import flags

if TYPE_CHECKING:
    from ..datasets.requests import Requests
    from ..engine import Engine
    from ..methods.registry import AnyMethod


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of each dataclass parameter in its place, and gives the command the instance."""
    own = inspect.signature(command).parameters
    groups = {name: p.annotation for name, p in own.items() if is_dataclass(p.annotation)}
    parameters = [
        shown.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, parameter in own.items()
        for shown in (
            inspect.signature(parameter.annotation).parameters.values() if name in groups else [parameter]
        )
    ]

    @wraps(command)
    def gather(**values: Any) -> None:
        made = {name: _take(group, values) for name, group in groups.items()}
        command(**values, **made)

    gather.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    gather.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gather


def _take(group: Any, values: dict[str, Any]) -> Any:
    return group(**{field.name: values.pop(field.name) for field in fields(group)})


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    model: flags.Model = flags.DEFAULT_MODEL
    revision: flags.Revision = None
    processor: flags.Processor = None
    template_arg: flags.TemplateArg = None
    dtype: flags.Dtype = None
    quantize: flags.Quantize = None
    device: flags.Device = None
    backend: flags.BackendFlag = "auto"
    trust_remote_code: flags.TrustRemoteCode = False

    @property
    def loading(self) -> dict[str, Any]:
        """The keywords of `Engine.from_pretrained`."""
        names = (field.name for field in fields(ModelOptions))
        return {
            name: getattr(self, name) for name in names if name not in ("model", "processor", "template_arg")
        }

    @property
    def prompting(self) -> dict[str, Any]:
        """The options of `Engine.chat` that turn messages into a prompt."""
        return flags.prompt_options(self.processor, self.template_arg)

    def load(self, **settings: Any) -> "Engine":
        return flags.load_engine(self.model, **self.loading, **settings)


@dataclass(frozen=True)
class AnswerOptions:
    method: flags.MethodFlag = "htdc"
    settings: flags.Set = None
    max_new_tokens: flags.MaxNewTokens = 256
    system: flags.System = None

    def resolve(self) -> "AnyMethod":
        return flags.parse_method(self.method, self.settings)


@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    temperature: flags.Temperature = GREEDY.temperature
    top_k: flags.TopK = GREEDY.top_k
    top_p: flags.TopP = GREEDY.top_p
    repetition_penalty: flags.RepetitionPenalty = GREEDY.repetition_penalty

    @property
    def decoding(self) -> Decoding:
        return Decoding(self.temperature, self.top_k, self.top_p, self.repetition_penalty)


@dataclass(frozen=True)
class RowOptions:
    prompt: flags.Prompt = None
    field: flags.Field = None
    images: flags.Images = None
    prompt_template: flags.PromptTemplate = "{prompt}"
    encoding: flags.Encoding = "utf-8"
    allow_urls: flags.AllowUrls = False

    def reader(self, path: Path, method: "AnyMethod", system: str | None, **run: Any) -> "Requests":
        """`run` holds any of the seed, the decoding and the version of the defaults."""
        from ..datasets.columns import Columns
        from ..datasets.requests import Requests

        template = self.prompt_template
        if run.get("defaults_version") != 1:  # A shell makes it hard to type a line break.
            template = re.sub(r"\\(\\?)n", lambda escape: "\\n" if escape[1] else "\n", template)
        return Requests(
            self.images or (path if path.is_dir() else path.parent),
            method,
            system=system,
            template=template,
            allow_urls=self.allow_urls,
            prompt=self.prompt,
            columns=Columns.parse(self.field or ()),
            encoding=self.encoding,
            **run,
        )
