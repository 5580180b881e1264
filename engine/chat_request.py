"""The body of a chat completion request. Each field takes effect, cannot matter, or is refused by name."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from .errors import InputError
from .methods.registry import AnyMethod, named, untuned, with_parameters
from .prompts.messages import IMAGE, text
from .runtime.options import MAX_LOGPROBS

MAX_CHOICES = 8
MAX_METHOD_CHARACTERS = 4096
_MAX_QUERY_COPIES = 8
_PASSED_ON = (
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "logit_bias",
    "response_format",
    "stop",
)

_Short = Annotated[str, Field(max_length=256)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Length = Annotated[int, Field(ge=1, le=2**31)]


class FieldError(InputError):
    """Its second argument is the field's path, if there is one."""

    def __str__(self) -> str:
        return f"{self.args[1] or 'the body'}: {self.args[0]}"


class _Object(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    idle: ClassVar[tuple[str, ...]] = ()
    """Fields that cannot change the answer."""
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {}
    """Fields that we do not support, with the values at which they ask for nothing."""

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {
            name: value
            for name, value in given.items()
            if name not in cls.idle and value not in (None, *cls.neutral.get(name, ()))
        }


class ImageUrl(_Object):
    url: str
    detail: Literal["auto", "low", "high"] = "auto"


class ImagePart(_Object):
    type: Literal["image_url"]
    image_url: ImageUrl

    @field_validator("image_url", mode="before")
    @classmethod
    def _from_text(cls, given: Any) -> Any:
        return {"url": given} if isinstance(given, str) else given


class TextPart(_Object):
    type: Literal["text"]
    text: str


class Message(_Object):
    idle = ("name", "refusal", "annotations", "reasoning_content", "contrafuse", "parsed")
    neutral: ClassVar = {"tool_calls": ([],)}
    role: Literal["system", "developer", "user", "assistant"]
    content: list[Annotated[TextPart | ImagePart, Field(discriminator="type")]]

    @field_validator("content", mode="before")
    @classmethod
    def _from_text(cls, given: Any) -> Any:
        return [{"type": "text", "text": given}] if isinstance(given, str) else given


class StreamOptions(_Object):
    idle = ("include_obfuscation", "continuous_usage_stats")
    include_usage: bool = False


class ChatRequest(_Object):
    idle = (
        *("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"),
        *("prompt_cache_retention", "prediction", "parallel_tool_calls"),
    )
    neutral: ClassVar = {
        "tools": ([],),
        "functions": ([],),
        "tool_choice": ("none", "auto"),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "stop": ("",),
    }

    messages: Annotated[list[Message], Field(min_length=1, max_length=1024)]
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: _Length | None = None
    max_completion_tokens: _Length | None = None
    stop: Annotated[list[Annotated[_Short, Field(min_length=1)]], Field(max_length=16)] = []
    seed: int | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: _Share | None = None
    top_k: Annotated[int, Field(ge=-1, le=2**31)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: Annotated[dict[int, float], Field(max_length=1024)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] = 0
    response_format: dict[str, Any] | None = None
    chat_template_kwargs: Annotated[dict[_Short, bool | int | _Short], Field(max_length=16)] = {}
    method: _Short | None = None
    method_params: dict[str, Any] = {}

    @classmethod
    def of(cls, body: bytes | bytearray | Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(body) if isinstance(body, Mapping) else cls.model_validate_json(body)
        except ValidationError as error:
            faults = error.errors(include_url=False, include_input=False)
            first = next((fault for fault in faults if fault["type"] == "extra_forbidden"), faults[0])
            cause = "contrafuse does not support it" if first["type"] == "extra_forbidden" else first["msg"]
            path = ".".join(map(str, first["loc"]))[:200] or None
            raise FieldError(cause.removeprefix("Value error, ")[:400], path) from None

    def images(self) -> list[ImageUrl]:
        return [part.image_url for m in self.messages for part in m.content if isinstance(part, ImagePart)]

    def conversation(self, images: Iterable[object]) -> list[dict[str, Any]]:
        """Returns the messages in transformers' format, with these in the places of `images()`."""
        sources = iter(images)
        return [
            {
                "role": "system" if message.role == "developer" else message.role,
                "content": [
                    text(part.text) if isinstance(part, TextPart) else {**IMAGE, "image": next(sources)}
                    for part in message.content
                ],
            }
            for message in self.messages
        ]

    def method_from(self, default: AnyMethod, checkpoint: Callable[[], str] | None = None) -> AnyMethod:
        """Only with the model's `checkpoint` can "tuned" be looked up, and so take parameters."""
        method = default if self.method is None else named(self.method)
        method = untuned(method, checkpoint) if checkpoint else method
        return with_parameters(method, self.method_params)  # type: ignore[no-any-return]

    def options(self, sampling: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the options of `Engine.chat` that it sets. `sampling` has defaults for how to sample."""
        own = {name: getattr(self, name) for name in ("temperature", "top_k", "top_p")}
        chosen = {name: max(sampling[name] if value is None else value, 0) for name, value in own.items()}
        options = {
            "max_new_tokens": self.max_completion_tokens or self.max_tokens,
            "logprobs": self.top_logprobs if self.logprobs else None,
            "chat_template_kwargs": self.chat_template_kwargs or None,
            **{name: getattr(self, name) for name in _PASSED_ON},
            **({"do_sample": True, **chosen} if chosen["temperature"] else {"do_sample": False}),
        }
        return {name: value for name, value in options.items() if value is not None}

    @field_validator("stop", mode="before")
    @classmethod
    def _from_text(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    @field_validator("chat_template_kwargs")
    @classmethod
    def _without_a_template(cls, given: dict[str, Any]) -> dict[str, Any]:
        if "chat_template" in given:
            raise ValueError("a client cannot supply a chat_template")
        return given

    @field_validator("method_params")
    @classmethod
    def _small(cls, given: dict[str, Any]) -> dict[str, Any]:
        text = json.dumps(given)
        if len(text) > MAX_METHOD_CHARACTERS or text.count("{query}") > _MAX_QUERY_COPIES:
            raise ValueError(
                f"the limit is {MAX_METHOD_CHARACTERS:,} characters, with {{query}} {_MAX_QUERY_COPIES} times"
            )
        return given

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ; send one")
        return self
